"""Datasets: ingestion, versioned storage, splitting, caching and augmentation."""
