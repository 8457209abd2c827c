"""The review queue: images that have no label, or whose class is not declared."""
