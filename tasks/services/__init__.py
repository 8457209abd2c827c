"""The workspace's Prefect and MLflow servers: their processes, endpoints and databases."""
