"""What the page of `plantlab serve` and that of a web export share."""
