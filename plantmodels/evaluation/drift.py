"""Detecting data drift from the out-of-distribution (OOD) rate of new images."""

import numpy as np
from scipy.stats import binomtest

from plantmodels.evaluation.ood_fitting import IN_DISTRIBUTION_FRACTION
from plantmodels.inference.predictions import STATUS_UNFAMILIAR

SIGNIFICANCE_LEVEL = 0.01
NOMINAL_OOD_RATE = 1 - IN_DISTRIBUTION_FRACTION
# Twice the nominal rate, since the OOD threshold is itself estimated from few leaves.
NULL_HYPOTHESIS_OOD_RATE = 2 * NOMINAL_OOD_RATE


def describe_drift(statuses: list[str], confidences: list[float]) -> str:
    """Test the champion's `statuses` on one or more new images for drift, and return a summary."""
    image_count = len(statuses)
    ood_count = statuses.count(STATUS_UNFAMILIAR)
    p_value = binomtest(ood_count, image_count, NULL_HYPOTHESIS_OOD_RATE, "greater").pvalue
    has_drifted = p_value < SIGNIFICANCE_LEVEL
    conclusion = "The new photos have drifted" if has_drifted else "No drift is seen"
    return (
        f"{conclusion}: {ood_count / image_count:.0%} of {image_count} are unfamiliar to the "
        f"champion, against {NOMINAL_OOD_RATE:.0%} of its validation photos. "
        f"Its mean confidence is {np.mean(confidences):.0%}."
    )
