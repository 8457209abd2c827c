"""`plantlab export --format web`: a static site that diagnoses offline, in the browser."""
