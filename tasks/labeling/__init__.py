"""`plantlab review`: the page on which a person labels the queue and corrects labels."""
