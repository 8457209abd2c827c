"""The dataset of a workspace: transactions, additions, edits and the review queue."""
