"""Persistence: the artifact store, the S3 client, and the dataset in DVC."""
