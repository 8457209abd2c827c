"""The HTTP inference server of `plantlab serve`."""
