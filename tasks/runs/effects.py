"""Estimate what each searched hyperparameter did to the validation score of a network's trials.

The scores are regressed on one hyperparameter at a time, together with any other that clearly
matters. A regression on all of them would leave a short search almost no degrees of freedom.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import linalg, stats

from tasks.config.search_space import Domain, Range, SearchSpace, is_within_space
from tasks.runs.result import SELECTION_METRIC, RunResult

# For all pairs of one hyperparameter's values together. It is below 5%, since TPE's samples are
# not independent.
SIGNIFICANCE_LEVEL = 0.04
COVARIATE_SIGNIFICANCE_LEVEL = 0.002  # a laxer selection fits noise, and narrows the intervals
MIN_DEGREES_OF_FREEDOM = 4
# An interval is evidence that an effect is absent only if its margin is within one of these.
MAX_MARGIN = 0.01
MAX_MARGIN_IN_DEVIATIONS = 3.0  # of the residuals
MIN_RESIDUAL_VARIANCE = 1e-10  # all trials can have one score, such as 100%

Verdict = Literal["important", "no_difference", "too_few_trials"]


@dataclass(frozen=True)
class Contrast:
    """How much higher the score is with `better_value` than with `worse_value`."""

    better_value: Any
    worse_value: Any
    difference: float
    margin: float  # half the width of the confidence interval


@dataclass(frozen=True)
class HyperparameterEffect:
    """What the trials show about one hyperparameter."""

    name: str
    values: Sequence[Any]  # the choices that were tried, or the ends and the middle of the range
    verdict: Verdict
    contrast: Contrast | None = None  # the most significant one, or else the largest possible
    importance: float = math.nan  # the fraction of the scores' variance that only it explains


class _Encoding(NamedTuple):
    """The regressors of one hyperparameter, for N trials and for its V compared values."""

    trial_rows: np.ndarray  # (N, regressors)
    values: list[Any]
    value_rows: np.ndarray  # (V, regressors)


class _Fit(NamedTuple):
    coefficients: np.ndarray
    covariance: np.ndarray  # of the coefficients
    residual_sum: float  # of squares
    degrees_of_freedom: int

    @property
    def residual_variance(self) -> float:
        return self.residual_sum / max(self.degrees_of_freedom, 1)


def estimate_effects(trials: Sequence[RunResult], space: SearchSpace) -> list[HyperparameterEffect]:
    """Return the effect of each hyperparameter that `space` varies, from one network's `trials`.

    Failed trials are left out, and so is a baseline that lies outside one of the ranges.
    """
    space = {name: domain for name, domain in space.items() if _is_varied(domain)}
    trials = [trial for trial in trials if _is_usable(trial, space)]
    if not trials:
        return [HyperparameterEffect(name, (), "too_few_trials") for name in space]
    scores = extrapolate_scores(trials)
    encodings = {
        name: _encode_values([trial.spec.hyperparameters[name] for trial in trials], domain)
        for name, domain in space.items()
    }
    effects = []
    for name, encoding in encodings.items():
        others = {key: other.trial_rows for key, other in encodings.items() if key != name}
        # The second selection finds those whose effect this hyperparameter could be mistaken for.
        covariate_names = _select_covariates(scores, [encoding.trial_rows], others)
        covariate_names |= _select_covariates(scores, [], others)
        covariates = [others[key] for key in sorted(covariate_names)]
        effects.append(_estimate_effect(name, encoding, covariates, scores))
    return effects


def extrapolate_scores(trials: Sequence[RunResult]) -> np.ndarray:
    """Return each trial's last score, plus the mean gain of the epochs that it did not reach.

    Without this, a trial that was pruned or shortened would look worse than it is.
    """
    curves = np.full((len(trials), max(len(trial.history) for trial in trials)), np.nan)
    for curve, trial in zip(curves, trials, strict=True):
        curve[: len(trial.history)] = [epoch[SELECTION_METRIC] for epoch in trial.history]
    gains = np.diff(curves)
    gains = np.where(np.isnan(gains), np.nanmean(gains, axis=0), gains)
    return curves[:, 0] + gains.sum(axis=1)


def _is_varied(domain: Domain) -> bool:
    return isinstance(domain, Range) or len(set(domain)) > 1


def _is_usable(trial: RunResult, space: SearchSpace) -> bool:
    ranges: SearchSpace = {name: item for name, item in space.items() if isinstance(item, Range)}
    has_scores = trial.status != "failed" and bool(trial.history)
    return has_scores and is_within_space(trial.spec.hyperparameters, ranges)


def _encode_values(trial_values: list[Any], domain: Domain) -> _Encoding:
    """Encode a range as a quadratic, which can have a peak, and choices as indicators."""
    values = list(dict.fromkeys(trial_values))
    if not isinstance(domain, Range) or len(values) <= 3:
        values = sorted(values, key=_get_sort_key)
        indicators = np.eye(len(values))[:, 1:]
        return _Encoding(indicators[list(map(values.index, trial_values))], values, indicators)
    low, high = min(values), max(values)
    middle = math.sqrt(low * high) if domain.log else (low + high) / 2
    values = [low, round(middle) if isinstance(domain.low, int) else float(f"{middle:.3g}"), high]
    coordinates = np.array([*trial_values, *values], float)
    if domain.log:
        coordinates = np.log(coordinates)
    coordinates = stats.zscore(coordinates)
    rows = np.column_stack([coordinates, coordinates**2])
    return _Encoding(rows[: len(trial_values)], values, rows[len(trial_values) :])


def _get_sort_key(value: Any) -> tuple[str, Any]:
    return ("number" if isinstance(value, int | float) else type(value).__name__), value


def _select_covariates(
    scores: np.ndarray, regressors: list[np.ndarray], candidates: dict[str, np.ndarray]
) -> set[str]:
    """Return the names of the `candidates` that forward selection adds to `regressors`."""
    remaining = dict(candidates)
    while remaining:
        fit = _fit_regression(scores, regressors)
        p_value, name = min(
            (_compute_p_value(fit, _fit_regression(scores, [*regressors, candidate])), name)
            for name, candidate in remaining.items()
        )
        if p_value > COVARIATE_SIGNIFICANCE_LEVEL:
            break
        regressors = [*regressors, remaining.pop(name)]
    return candidates.keys() - remaining.keys()


def _estimate_effect(
    name: str, encoding: _Encoding, covariates: list[np.ndarray], scores: np.ndarray
) -> HyperparameterEffect:
    fit = _fit_regression(scores, [encoding.trial_rows, *covariates])
    reduced_fit = _fit_regression(scores, covariates)
    regressor_count = encoding.trial_rows.shape[1]
    # A covariate that changed with this hyperparameter in every trial makes it unidentifiable.
    is_identified = reduced_fit.degrees_of_freedom - fit.degrees_of_freedom == regressor_count > 0
    if not is_identified or fit.degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        return HyperparameterEffect(name, encoding.values, "too_few_trials")

    contrasts = _compute_contrasts(encoding, fit)
    contrast = max(contrasts, key=lambda item: item.difference / item.margin)
    verdict: Verdict = "important"
    if contrast.difference <= contrast.margin:
        contrast = max(contrasts, key=lambda item: item.difference + item.margin)
        max_margin = max(MAX_MARGIN, MAX_MARGIN_IN_DEVIATIONS * math.sqrt(fit.residual_variance))
        verdict = "no_difference" if contrast.margin <= max_margin else "too_few_trials"
    # As in omega squared, the sum that noise alone would explain is subtracted.
    explained_sum = reduced_fit.residual_sum - fit.residual_sum
    explained_sum -= regressor_count * fit.residual_variance
    importance = max(0.0, explained_sum) / _fit_regression(scores, []).residual_sum
    return HyperparameterEffect(name, encoding.values, verdict, contrast, importance)


def _compute_contrasts(encoding: _Encoding, fit: _Fit) -> list[Contrast]:
    """Compare each pair of values, with intervals that hold together by Bonferroni's correction."""
    pairs = list(combinations(range(len(encoding.values)), 2))
    critical_value = stats.t.isf(SIGNIFICANCE_LEVEL / 2 / len(pairs), fit.degrees_of_freedom)
    count = encoding.value_rows.shape[1]
    predictions = encoding.value_rows @ fit.coefficients[:count]
    contrasts = []
    for pair in pairs:
        worse, better = sorted(pair, key=predictions.__getitem__)
        weights = encoding.value_rows[better] - encoding.value_rows[worse]
        margin = critical_value * math.sqrt(weights @ fit.covariance[:count, :count] @ weights)
        if margin > 0:  # a range's rounded middle can equal one of its ends
            difference = predictions[better] - predictions[worse]
            values = encoding.values[better], encoding.values[worse]
            contrasts.append(Contrast(*values, float(difference), float(margin)))
    return contrasts


def _fit_regression(scores: np.ndarray, regressors: list[np.ndarray]) -> _Fit:
    """Fit ordinary least squares. The last coefficient is the intercept."""
    design = np.column_stack([*regressors, np.ones(len(scores))])
    inverse, rank = linalg.pinv(design, return_rank=True)
    coefficients = inverse @ scores
    residuals = scores - design @ coefficients
    degrees_of_freedom = len(scores) - rank
    residual_sum = max(residuals @ residuals, MIN_RESIDUAL_VARIANCE * max(degrees_of_freedom, 1))
    covariance = inverse @ inverse.T * residual_sum / max(degrees_of_freedom, 1)
    return _Fit(coefficients, covariance, float(residual_sum), degrees_of_freedom)


def _compute_p_value(reduced_fit: _Fit, fit: _Fit) -> float:
    """Return the p-value of the F-test that `fit` explains no more than `reduced_fit`."""
    added_count = reduced_fit.degrees_of_freedom - fit.degrees_of_freedom
    if added_count == 0 or fit.degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        return 1.0
    statistic = (reduced_fit.residual_sum - fit.residual_sum) / added_count / fit.residual_variance
    return float(stats.f.sf(statistic, added_count, fit.degrees_of_freedom))
