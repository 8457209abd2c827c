"""Metrics, statistical tests, calibration, explanations and the promotion gate."""
