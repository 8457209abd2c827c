"""The promotion gate: whether a challenger replaces the incumbent, the model that has an alias."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.batch_audit import BatchAudit, BatchSample, create_batch_masks
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.expected_loss import (
    GainPosterior,
    compute_expected_losses,
    estimate_gain,
)
from plantmodels.evaluation.majority_baseline import compare_with_majority_class
from plantmodels.evaluation.paired_comparison import MetricDelta, PairedComparison
from plantmodels.inference.predictions import Predictions

OUTCOME_FIRST = "first"
OUTCOME_BETTER = "better"
OUTCOME_ADDS_CLASSES = "adds-classes"
OUTCOME_CHANGES_REJECTS = "changes-rejects"
OUTCOME_BETTER_SEVERITY = "better-severity"
OUTCOME_TIED = "tied"
OUTCOME_INSUFFICIENT_EVIDENCE = "too-little-evidence"
OUTCOME_WORSE = "worse"
OUTCOME_SUSPECT_BATCH = "suspect-batch"
OUTCOME_INCOMPARABLE = "incomparable"
OUTCOME_CHANCE_LEVEL = "chance-level"
PROMOTING_OUTCOMES = (
    OUTCOME_FIRST,
    OUTCOME_BETTER,
    OUTCOME_ADDS_CLASSES,
    OUTCOME_CHANGES_REJECTS,
    OUTCOME_BETTER_SEVERITY,
)
INCONCLUSIVE_OUTCOMES = (OUTCOME_TIED, OUTCOME_INSUFFICIENT_EVIDENCE)

# One-sided, for an improvement and, Bonferroni-corrected within each family of tests, for a
# regression. It is below the documented 5%, since a bootstrap over few groups is approximate.
SIGNIFICANCE_LEVEL = 0.04
MIN_GROUPS_PER_DOMAIN = 4  # for a domain to count in the overall accuracy

# A promotion by expected loss may have at most this probability of this drop in a domain.
# It is below the documented 5%, since smoothing shrinks a drop by about a fifth.
SEVERE_DROP = 0.08
MAX_SEVERE_DROP_PROBABILITY = 0.025
EPSILON = 1e-6  # equal accuracies and losses may differ by rounding

# The names of the deltas are stored in the gate's artifacts, tags and events.
OVERALL_DELTA_NAME = "all domains"
DOMAIN_DELTA_PREFIX = "domain"
CLASS_DELTA_PREFIX = "F1 of"
SEVERITY_DELTA_NAME = "severity kappa"
PRE_BATCH_DELTA_PREFIX = "held out before batch"


@dataclass(frozen=True)
class GateDecision:
    """The gate's outcome, with an explanation for users and the metrics that it compared."""

    outcome: str
    reason: str
    deltas: dict[str, MetricDelta] = field(default_factory=dict)
    suspect_batch: str = ""  # set for OUTCOME_SUSPECT_BATCH

    @property
    def should_promote(self) -> bool:
        """Whether the challenger gets the alias."""
        return self.outcome in PROMOTING_OUTCOMES

    @property
    def accuracy_deltas(self) -> dict[str, MetricDelta]:
        """The `deltas` without the per-class F1 scores."""
        return {
            name: delta
            for name, delta in self.deltas.items()
            if not name.startswith(CLASS_DELTA_PREFIX)
        }

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the keys of the gate's artifacts and events."""
        return {
            "outcome": self.outcome,
            "reason": self.reason,
            "changes": {name: delta.to_dict() for name, delta in self.deltas.items()},
            "batch": self.suspect_batch,
        }

    def serialize_accuracy_deltas(self) -> dict[str, dict[str, float]]:
        """Serialize the accuracy deltas, rounded to four decimals, for tags and events."""
        return {
            name: {key: round(value, 4) for key, value in delta.to_dict().items()}
            for name, delta in self.accuracy_deltas.items()
        }


@dataclass(frozen=True)
class _GateMetrics:
    """The deltas that the rules test.

    All but `overall` cover only the incumbent's classes. The incumbent misclassifies every image
    of a new class, and that gain would mask a regression in the other classes.
    """

    overall: MetricDelta  # accuracy, averaged over the domains that have enough groups
    overall_domains: list[str]
    by_domain: dict[str, MetricDelta]  # accuracy, by delta name
    by_class: dict[str, MetricDelta]  # F1 within each domain, by delta name
    before_batch: dict[str, MetricDelta]  # accuracy on the images older than a batch, by batch
    severity: MetricDelta | None = None  # weighted kappa

    def merge_deltas(self) -> dict[str, MetricDelta]:
        """Return every delta under its stored name."""
        deltas = {OVERALL_DELTA_NAME: self.overall, **self.by_domain, **self.by_class}
        for batch, delta in self.before_batch.items():
            deltas[f"{PRE_BATCH_DELTA_PREFIX} {batch}"] = delta
        if self.severity:
            deltas[SEVERITY_DELTA_NAME] = self.severity
        return deltas


def evaluate_first_model(records: Sequence[ImageRecord], challenger: Predictions) -> GateDecision:
    """Decide on an alias that has no incumbent: `challenger` must beat the majority class."""
    comparison = compare_with_majority_class(records, challenger.diagnoses)
    summary = (
        f"accuracy {comparison.accuracy:.1%} against {comparison.baseline_accuracy:.1%} for always "
        f"predicting '{comparison.majority_class}', on {comparison.group_count} leaves in the gate "
        "split"
    )
    if comparison.compute_p_value() < SIGNIFICANCE_LEVEL:
        return GateDecision(OUTCOME_FIRST, f"the first to hold it, with {summary}")
    if comparison.compute_p_value(accuracy=1.0) >= SIGNIFICANCE_LEVEL:
        return GateDecision(
            OUTCOME_INSUFFICIENT_EVIDENCE,
            f"too little evidence: {summary}, where no model can beat the majority class beyond "
            "noise; add photos of more leaves, of the smaller classes first",
        )
    return GateDecision(
        OUTCOME_CHANCE_LEVEL,
        f"does not beat the majority class beyond noise: {summary}; check the labels, train for "
        "longer, or add photos",
    )


def evaluate_challenger(
    records: Sequence[ImageRecord],
    challenger: Predictions,
    incumbent: Predictions,
    config: GateConfig,
    batches: Mapping[str, set[str]],
    accepted_batches: Container[str] = (),
    *,
    batch_sample: BatchSample | None = None,
    require_significance: bool = False,
    changes_reject_examples: bool = False,
) -> GateDecision:
    """Decide whether `challenger` replaces `incumbent`.

    A significant gain promotes it. If it was trained on new `batches`, so does a lower expected
    loss than that of keeping `incumbent`. A regression or a mislabeled batch overrules both.

    Args:
        records: The gate split.
        challenger: The new model's predictions on `records`.
        incumbent: The current model's predictions on `records`.
        config: The tolerances for regressions.
        batches: The image hashes of each batch added since the incumbent's training, oldest first.
        accepted_batches: The batches whose labels a user has confirmed.
        batch_sample: More images of `batches`, for the tests of their labels.
        require_significance: Do not decide by expected loss, since the challenger's train split is
            no larger than the incumbent's in spite of `batches`.
        changes_reject_examples: The models were calibrated with different reject examples.
    """
    comparison = PairedComparison(records, challenger.diagnoses, incumbent.diagnoses)
    known_classes = set(incumbent.classes)
    is_known_class = np.array([known_classes.issuperset(record.labels) for record in records])
    batch_masks = create_batch_masks(records, batches)
    metrics = _compute_gate_metrics(comparison, is_known_class, batch_masks)
    if metrics is None:
        return GateDecision(
            OUTCOME_INSUFFICIENT_EVIDENCE,
            f"too little evidence: no domain has {MIN_GROUPS_PER_DOMAIN} different leaves in the "
            "gate split; add photos",
        )
    grades = challenger.severity_grades or incumbent.severity_grades
    metrics = replace(metrics, severity=comparison.compare_severity(grades))

    added_classes = sorted(set(challenger.classes) - set(incumbent.classes))
    recognizes_new_class = comparison.is_challenger_correct[~is_known_class].any()
    has_more_data = any(batches.values()) and not require_significance
    audited_batches = {batch: batches[batch] for batch in batches if batch not in accepted_batches}
    audit = BatchAudit(records, incumbent, audited_batches, batch_sample)
    label_findings = audit.find_permuted_batches()
    if has_more_data and not label_findings:
        label_findings = audit.find_contradicted_batches(challenger)

    # The first rule that applies decides.
    decision = (
        _check_batch_labels(label_findings)
        or _check_pre_batch_regression(comparison, metrics, batch_masks, config)
        or _check_regression(metrics, config)
        or _check_improvement(metrics, added_classes if recognizes_new_class else [], config)
    )
    unconfirmed_batches = audit.list_unconfirmed_batches()
    if decision.outcome in INCONCLUSIVE_OUTCOMES and has_more_data:
        posteriors = {
            domain: estimate_gain(records, challenger, incumbent, domain)
            for domain in metrics.overall_domains
        }
        is_added = np.any(list(batch_masks.values()), axis=0)
        changed_domains = set(comparison.domains[is_added].tolist())
        decision = _check_expected_loss(metrics, posteriors, config)
        if decision.should_promote:
            decision = (
                _check_severe_drop(metrics, posteriors, changed_domains, config)
                or _check_unconfirmed_batches(metrics, unconfirmed_batches)
                or decision
            )
    other_gain = _find_other_gain(metrics, changes_reject_examples)
    if decision.outcome in INCONCLUSIVE_OUTCOMES and other_gain:
        decision = _check_unconfirmed_batches(metrics, unconfirmed_batches) or (
            decision if _has_domain_drop(metrics, config) else other_gain
        )
    return replace(decision, deltas=metrics.merge_deltas())


def _compute_gate_metrics(
    comparison: PairedComparison, is_known_class: np.ndarray, batch_masks: Mapping[str, np.ndarray]
) -> _GateMetrics | None:
    """Compute every delta, or return None if no domain has `MIN_GROUPS_PER_DOMAIN` groups."""
    domain_masks = {
        domain: comparison.domains == domain for domain in np.unique(comparison.domains).tolist()
    }
    large_domain_masks = {
        domain: mask
        for domain, mask in domain_masks.items()
        if comparison.count_groups(mask) >= MIN_GROUPS_PER_DOMAIN
    }
    if not large_domain_masks:
        return None

    by_domain = {}
    by_class = {}
    for domain, domain_mask in domain_masks.items():
        mask = domain_mask & is_known_class
        if not mask.any():
            continue
        by_domain[f"{DOMAIN_DELTA_PREFIX} {domain}"] = comparison.compare_accuracy(mask)
        for label, is_target in comparison.is_target.items():
            if is_target[mask].any():
                name = f"{CLASS_DELTA_PREFIX} {label} in {domain}"
                by_class[name] = comparison.compare_f1(mask, label)
    return _GateMetrics(
        overall=comparison.compare_accuracy(np.any(list(large_domain_masks.values()), axis=0)),
        overall_domains=list(large_domain_masks),
        by_domain=by_domain,
        by_class=by_class,
        before_batch=_compare_before_batches(comparison, is_known_class, batch_masks),
    )


def _compare_before_batches(
    comparison: PairedComparison, is_known_class: np.ndarray, batch_masks: Mapping[str, np.ndarray]
) -> dict[str, MetricDelta]:
    """Return, for each batch, the accuracy delta on the gate images that were added before it.

    A mislabeled batch also adds wrong labels to the gate split, but cannot change the older ones.
    """
    deltas = {}
    is_older = is_known_class.copy()
    for batch in reversed(list(batch_masks)):
        is_older &= ~batch_masks[batch]
        if is_older.any():
            deltas[batch] = comparison.compare_accuracy(is_older)
    return dict(reversed(deltas.items()))


def _check_batch_labels(findings: Mapping[str, str]) -> GateDecision | None:
    """Reject if there are `findings` about a batch's labels, and name the oldest such batch."""
    if not findings:
        return None
    batch = next(iter(findings))
    reason = f"batch {batch} looks mislabelled: {findings[batch]}"
    return GateDecision(OUTCOME_SUSPECT_BATCH, reason, suspect_batch=batch)


def _check_pre_batch_regression(
    comparison: PairedComparison,
    metrics: _GateMetrics,
    batch_masks: Mapping[str, np.ndarray],
    config: GateConfig,
) -> GateDecision | None:
    """Reject if accuracy regressed on the images that were added before some batch."""
    batches = _find_regressions(metrics.before_batch, config.earlier_tolerance)
    if not batches:
        return None
    # Wrong labels appear as a batch that the challenger has fitted at the cost of older images.
    net_wins = {batch: comparison.count_net_wins(batch_masks[batch]) for batch in batches}
    batch = max(net_wins, key=net_wins.__getitem__)
    delta = metrics.before_batch[batch]
    if net_wins[batch] > 0:
        reason = (
            f"better on batch {batch}, but worse on the photos held out before it ({delta}), so "
            "check that batch's labels"
        )
        return GateDecision(OUTCOME_SUSPECT_BATCH, reason, suspect_batch=batch)
    return GateDecision(OUTCOME_WORSE, f"worse on the gate split's earlier photos: {delta}")


def _check_regression(metrics: _GateMetrics, config: GateConfig) -> GateDecision | None:
    """Reject if the overall accuracy, a domain's, a class's F1 or the severity regressed."""
    if metrics.overall.gain < -metrics.overall.compute_margin(SIGNIFICANCE_LEVEL):
        return GateDecision(OUTCOME_WORSE, f"worse on the gate split: {_format_summary(metrics)}")
    for deltas, tolerance in (
        (metrics.by_domain, config.domain_tolerance),
        (metrics.by_class, config.class_tolerance),
        (
            {SEVERITY_DELTA_NAME: metrics.severity} if metrics.severity else {},
            config.class_tolerance,
        ),
    ):
        regressions = _find_regressions(deltas, tolerance)
        if regressions:
            name = regressions[0]
            return GateDecision(OUTCOME_WORSE, f"worse on the gate split: {name}, {deltas[name]}")
    return None


def _check_improvement(
    metrics: _GateMetrics, added_classes: list[str], config: GateConfig
) -> GateDecision:
    """Decide on a challenger without regressions: it must improve accuracy or add classes."""
    summary = _format_summary(metrics)
    gain = metrics.overall.gain
    margin = metrics.overall.compute_margin(SIGNIFICANCE_LEVEL)
    if gain > margin:
        return GateDecision(OUTCOME_BETTER, f"better on the gate split: {summary}")
    if added_classes and gain >= 0:
        reason = f"adds {', '.join(added_classes)}, and is no worse: {summary}"
        return GateDecision(OUTCOME_ADDS_CLASSES, reason)
    if gain > config.domain_tolerance:
        reason = (
            f"too little evidence: {summary}, where noise alone could give {margin:.1%}; more "
            "held-out leaves will settle it"
        )
        return GateDecision(OUTCOME_INSUFFICIENT_EVIDENCE, reason)
    return GateDecision(OUTCOME_TIED, f"tied on the gate split: {summary}")


def _check_expected_loss(
    metrics: _GateMetrics, posteriors: Mapping[str, GainPosterior], config: GateConfig
) -> GateDecision:
    """Choose the action with the lower expected loss, for a challenger that has more data."""
    summary = _format_summary(metrics)
    # The posteriors are of a smoothed accuracy, whose bias must not hide a measured drop.
    if metrics.overall.gain < -config.domain_tolerance - EPSILON:
        reason = (
            f"no gain on the gate split: {summary}; the drop is within noise, but exceeds "
            f"gate.domain_tolerance ({config.domain_tolerance:g})"
        )
        return GateDecision(OUTCOME_TIED, reason)
    losses = compute_expected_losses(list(posteriors.values()), config.domain_tolerance)
    changes = ", ".join(f"{100 * gain.mean:+.1f} in {name}" for name, gain in posteriors.items())
    evidence = f"with partial credit for near-ties, the change in points is {changes}, so {losses}"
    if losses.promoting >= losses.keeping - EPSILON:
        return GateDecision(OUTCOME_TIED, f"tied on the gate split: {summary}; {evidence}")
    reason = f"probably better, and trained on more photos: {summary} (within noise); {evidence}"
    return GateDecision(OUTCOME_BETTER, reason)


def _check_severe_drop(
    metrics: _GateMetrics,
    posteriors: Mapping[str, GainPosterior],
    changed_domains: set[str],
    config: GateConfig,
) -> GateDecision | None:
    """Reject if the gate split is too small to rule out a severe drop in some domain."""
    drop = max(SEVERE_DROP, config.domain_tolerance)
    for domain, posterior in posteriors.items():
        # A small domain that never grows would otherwise block every promotion.
        if changed_domains and domain not in changed_domains and posterior.mean >= 0:
            continue
        probability = posterior.compute_drop_probability(drop)
        if probability > MAX_SEVERE_DROP_PROBABILITY:
            reason = (
                f"too little evidence: {_format_summary(metrics)}; the probability that it is "
                f"{100 * drop:g} or more points worse in {domain} is {probability:.1%}, and the "
                f"limit is {MAX_SEVERE_DROP_PROBABILITY:.1%}; more held-out leaves will settle it"
            )
            return GateDecision(OUTCOME_INSUFFICIENT_EVIDENCE, reason)
    return None


def _check_unconfirmed_batches(metrics: _GateMetrics, batches: list[str]) -> GateDecision | None:
    """Reject a challenger without a significant gain if there are unconfirmed `batches`."""
    if not batches:
        return None
    reason = (
        f"too little evidence: {_format_summary(metrics)} (within noise), and the current model "
        f"does not confirm the labels of batch {batches[0]}; check them, and if they are right, "
        "run `plantlab retrain --accept --force`"
    )
    return GateDecision(OUTCOME_INSUFFICIENT_EVIDENCE, reason)


def _find_other_gain(metrics: _GateMetrics, changes_reject_examples: bool) -> GateDecision | None:
    """Return a promotion for a gain that changes no label: in severity, or new reject examples."""
    summary = _format_summary(metrics)
    severity = metrics.severity
    if severity and severity.gain > severity.compute_margin(SIGNIFICANCE_LEVEL):
        reason = f"better at severity (weighted kappa {severity}), and no worse: {summary}"
        return GateDecision(OUTCOME_BETTER_SEVERITY, reason)
    if changes_reject_examples:
        reason = f"uses the current reject examples, and is no worse: {summary}"
        return GateDecision(OUTCOME_CHANGES_REJECTS, reason)
    return None


def _has_domain_drop(metrics: _GateMetrics, config: GateConfig) -> bool:
    """Return whether a domain's accuracy is lower by more than the tolerance, if only by noise."""
    return any(
        delta.gain < -config.domain_tolerance - EPSILON for delta in metrics.by_domain.values()
    )


def _find_regressions(deltas: Mapping[str, MetricDelta], tolerance: float) -> list[str]:
    """Return the keys of the `deltas` that are significantly below `-tolerance`."""
    return [
        name
        for name, delta in deltas.items()
        if delta.gain + delta.compute_margin(SIGNIFICANCE_LEVEL / len(deltas)) < -tolerance
    ]


def _format_summary(metrics: _GateMetrics) -> str:
    if len(metrics.overall_domains) > 1:
        return f"accuracy {metrics.overall}, with domains weighed equally"
    return f"accuracy {metrics.overall}"
