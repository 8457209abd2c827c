"""The checks of `plantlab doctor`, and the runner that isolates them from each other."""
