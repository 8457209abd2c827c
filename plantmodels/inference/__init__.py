"""Saving, loading, running and exporting trained models."""
