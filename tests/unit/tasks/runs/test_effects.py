import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_ind
from scipy.stats.qmc import LatinHypercube

from tasks.config.search_space import Range
from tasks.runs.effects import SIGNIFICANCE_LEVEL, estimate_effects, extrapolate_scores
from tasks.runs.result import SELECTION_METRIC, RunResult
from tasks.runs.spec import RunSpec

K_CHOICES = ((8, 4), (16, 8), (32, 16))
SPACE = {"lr": Range(1e-4, 1e-2, log=True), "alpha": Range(0.0, 1.0), "k": K_CHOICES}
NOISE = 0.01


def create_trial(hyperparameters, *scores, status="completed"):
    spec = RunSpec("search", None, "v", hyperparameters=hyperparameters)
    return RunResult(spec, status, [{SELECTION_METRIC: score} for score in scores])


def create_trials(compute_effect=lambda **_: 0, trial_count=16, seed=0):
    rng = np.random.default_rng(seed)
    trials = []
    for lr, alpha, k in LatinHypercube(3, seed=seed).random(trial_count).tolist():
        values = {"lr": 1e-4 * 100**lr, "alpha": alpha, "k": K_CHOICES[int(3 * k)]}
        trials.append(create_trial(values, rng.normal(0.7, NOISE) + compute_effect(**values)))
    return trials


def estimate_by_name(trials, space=SPACE):
    return {effect.name: effect for effect in estimate_effects(trials, space)}


def compute_lr_peak(lr, **_):
    return -0.2 * (math.log10(lr) + 3) ** 2


def test_two_choices_get_the_interval_of_a_t_test():
    scores = np.random.default_rng(0).normal([[0.7], [0.75]], NOISE, (2, 6))
    trials = [create_trial({"pan": pan}, score) for pan in (False, True) for score in scores[+pan]]

    (effect,) = estimate_effects(trials, {"pan": (False, True)})

    expected = ttest_ind(scores[1], scores[0]).confidence_interval(1 - SIGNIFICANCE_LEVEL)
    contrast = effect.contrast
    assert (effect.verdict, contrast.better_value) == ("important", True)
    assert contrast.difference - contrast.margin == pytest.approx(expected.low)
    assert contrast.difference + contrast.margin == pytest.approx(expected.high)


def test_peak_inside_a_log_range_is_found():
    effect = estimate_by_name(create_trials(compute_lr_peak))["lr"]

    assert effect.verdict == "important"
    assert effect.contrast.better_value == pytest.approx(1e-3, rel=0.2)
    assert effect.importance > 0.9


def test_large_effect_does_not_hide_a_smaller_one():
    trials = create_trials(
        lambda lr, alpha, k: compute_lr_peak(lr) + 0.04 * (k == K_CHOICES[1]), trial_count=24
    )

    effects = estimate_by_name(trials)

    assert (effects["k"].verdict, effects["k"].contrast.better_value) == ("important", K_CHOICES[1])
    assert effects["alpha"].verdict == "no_difference"


def test_noise_is_seldom_called_important():
    searches = (create_trials(seed=seed) for seed in range(100))
    verdicts = [effect.verdict for trials in searches for effect in estimate_effects(trials, SPACE)]
    assert verdicts.count("important") <= 0.05 * len(verdicts)


def test_pruned_trial_gets_the_mean_gain_of_its_missing_epochs():
    trials = [
        create_trial({}, 0.5, 0.6, 0.9),
        create_trial({}, 0.5, 0.8, status="pruned"),
        create_trial({}, 0.4, status="pruned"),
    ]
    assert extrapolate_scores(trials) == pytest.approx([0.9, 1.1, 0.9])


def test_failed_trials_and_a_baseline_outside_a_range_are_left_out():
    trials = create_trials(compute_lr_peak)
    values = trials[0].spec.hyperparameters
    other_trials = [
        replace(trials[0], status="failed"),
        create_trial(values | {"alpha": None}, 0.1),
        create_trial(values | {"lr": 0.0}, 0.1),
    ]
    assert estimate_effects(other_trials + trials, SPACE) == estimate_effects(trials, SPACE)


@pytest.mark.parametrize("trial_count", [0, 1, 2, 4])
def test_few_trials_give_no_verdict(trial_count):
    effects = estimate_effects(create_trials(compute_lr_peak)[:trial_count], SPACE)
    assert [effect.verdict for effect in effects] == ["too_few_trials"] * len(SPACE)


def test_equal_scores_show_no_difference():
    trials = [create_trial(trial.spec.hyperparameters, 1.0) for trial in create_trials()]
    assert {effect.verdict for effect in estimate_effects(trials, SPACE)} == {"no_difference"}


def test_hyperparameters_that_always_change_together_give_no_verdict():
    rng = np.random.default_rng(0)
    space = {"width": (16, 32), "beta": (1.0, 2.0)}
    trials = [
        create_trial({"width": 16 * level, "beta": float(level)}, rng.normal(0.3 * level, NOISE))
        for level in (1, 2) * 6
    ]
    assert {effect.verdict for effect in estimate_effects(trials, space)} == {"too_few_trials"}


@given(
    st.lists(
        st.tuples(
            st.integers(1, 6),
            st.sampled_from([None, 8, 16]),
            st.lists(st.sampled_from([0.0, 0.5, 0.51, 1.0]), min_size=1, max_size=3),
        ),
        max_size=12,
    )
)
def test_verdict_agrees_with_the_interval(rows):
    space = {"epochs": Range(1, 6, log=True), "micro_batch": (None, 8, 16), "seed": (1,)}
    trials = [
        create_trial({"epochs": epochs, "micro_batch": micro_batch, "seed": 1}, *scores)
        for epochs, micro_batch, scores in rows
    ]

    effects = estimate_effects(trials, space)

    assert [effect.name for effect in effects] == ["epochs", "micro_batch"]
    for effect in effects:
        contrast = effect.contrast
        excludes_zero = contrast is not None and contrast.difference > contrast.margin
        assert excludes_zero == (effect.verdict == "important")
        assert contrast is None or 0 <= effect.importance <= 1
