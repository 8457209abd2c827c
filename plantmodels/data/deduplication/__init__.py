"""Detection of duplicates, near-duplicates and bursts, which must share a split."""
