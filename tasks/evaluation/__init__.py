"""`plantlab evaluate`: score registered models on images that are not added to the dataset."""
