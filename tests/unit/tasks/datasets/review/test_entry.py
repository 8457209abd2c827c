"""The order of the review queue."""

from tasks.datasets.review.entry import ReviewEntry, sort_by_priority


def test_low_margins_come_first_and_predicted_classes_alternate():
    predictions = [("rust", 0.9), ("rust", 0.1), ("rust", 0.2), ("scab", 0.5)]
    entries = {
        str(margin): ReviewEntry("a.jpg", predicted_label=label, margin=margin)
        for label, margin in predictions
    }
    assert sort_by_priority(entries) == ["0.1", "0.5", "0.2", "0.9"]


def test_ranked_entries_precede_the_others():
    entries = {str(rank): ReviewEntry("a.jpg", margin=rank, rank=rank) for rank in (0, 2, 1)}
    assert sort_by_priority(entries) == ["1", "2", "0"]
