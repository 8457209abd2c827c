"""Dataset quality checks: leakage, background bias and label errors."""
