"""Retraining polls: scan the inbox, screen its labels, and decide whether to train."""
