import math
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from plantmodels.config import TrainingConfig
from plantmodels.training.throughput import Throughput
from tasks.config.loader import load_settings
from tasks.planning.allocation import ResourceAllocation
from tasks.planning.budget import (
    SEARCH_TIME_FRACTION,
    TARGET_UTILIZATION,
    ExecutionPlan,
    FinalistPlan,
    plan_finalists,
    plan_searches,
    schedule_finalists,
    validate_budget,
)
from tasks.planning.estimator import BenchmarkResult, RuntimeEstimator, compute_finish_times
from tasks.planning.time_budget import TimeBudget
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec

IMAGE_COUNTS = {"train": 320_000, "val": 1, "gate": 1, "test": 1}
FULL_RUN_SECONDS = 100
TRAINING = TrainingConfig(epochs=10)
# Only training takes time: 10 s an epoch.
BENCHMARK = BenchmarkResult(Throughput(32_000, math.inf, math.inf), 0, 1, 0)


@pytest.fixture(scope="module")
def settings(params_path):
    """Two networks, each with two finalists and three seeds."""
    loaded = load_settings(params_path)
    return replace(
        loaded,
        sweep=replace(loaded.sweep, finalists=2, seeds=(1, 2, 3), trial_share=1),
        run_configs={
            network: replace(config, training=TRAINING)
            for network, config in loaded.run_configs.items()
        },
    )


def create_estimator(settings, concurrent_runs=1, benchmark=BENCHMARK):
    benchmarks = dict.fromkeys(settings.run_configs, benchmark)
    return RuntimeEstimator(benchmarks, IMAGE_COUNTS, concurrent_runs)


def create_plan(settings, total_seconds):
    budget = TimeBudget(time.time(), total_seconds)
    return ExecutionPlan(ResourceAllocation(1, 1, 0), create_estimator(settings), budget, {})


def create_ranked_trials(settings):
    template = RunSpec("search", settings.run_configs["ea-hfa"], "v")
    specs = [template.create_trial(number, {"lr": number / 1000}) for number in (1, 2, 3)]
    return {"ea-hfa": [RunResult(spec, "pruned") for spec in specs]}


def test_finish_times_follow_the_first_free_worker():
    assert compute_finish_times([5, 3, 3, 1], worker_count=2) == [5, 3, 6, 6]


@given(st.integers(1, 200), st.floats(0.001, 1))
def test_scaled_config_sees_that_fraction_of_the_images(epochs, fraction):
    scaled = TrainingConfig(epochs=epochs).scale_duration(fraction)

    assert scaled.epochs * scaled.passes == pytest.approx(epochs * fraction, rel=0.01)
    assert min(epochs, 3) <= scaled.epochs <= epochs


@given(st.integers(4, 100_000))
def test_small_dataset_gets_the_minimum_step_count(image_count):
    config = TrainingConfig(epochs=3, min_steps=300).enforce_min_steps(image_count)

    assert config.epochs * config.count_steps_per_epoch(image_count) >= 300
    assert config.passes == 1 or (config.passes - 1) * image_count * 3 < 300 * config.batch_size


@given(st.integers(1, 30), st.integers(1, 70), st.floats(10, 1e5))
def test_searches_end_in_order_and_within_their_time(settings, trials, concurrent_runs, seconds):
    settings = replace(settings, sweep=replace(settings.sweep, trials=trials))
    estimator = create_estimator(settings, concurrent_runs)

    first, second = plan_searches(settings, estimator, TimeBudget(time.time(), seconds)).values()

    search_seconds = SEARCH_TIME_FRACTION * seconds
    is_concurrent = concurrent_runs >= 2 * trials
    expected_first_end = search_seconds if is_concurrent else search_seconds / 2
    assert first.end_seconds == pytest.approx(expected_first_end, abs=0.5)
    assert second.end_seconds == pytest.approx(search_seconds, abs=0.5)
    first_seconds = 10 * first.epochs * first.passes
    assert first_seconds <= first.end_seconds
    assert 10 * second.epochs * second.passes >= 0.97 * first_seconds  # it has the first's slack


@pytest.mark.parametrize(
    ("seconds", "finalist_count", "seed_count", "fraction"),
    [(math.inf, 2, 3, 1), (500, 2, 3, 0.83), (410, 2, 2, 1), (250, 1, 2, 1), (100, 1, 2, 0.5)],
)
def test_short_budget_drops_seeds_then_finalists_then_length(
    settings, seconds, finalist_count, seed_count, fraction
):
    plan = create_plan(settings, seconds / TARGET_UTILIZATION)

    actual = plan_finalists(settings, plan, create_ranked_trials(settings))

    expected_fractions = {"ea-hfa": pytest.approx(fraction, abs=0.03)}
    assert actual == FinalistPlan(finalist_count, seed_count, expected_fractions)


def test_finalist_deadlines_divide_the_budget_by_remaining_work(settings):
    plan = create_plan(settings, 10 * FULL_RUN_SECONDS)
    finalist_plan = FinalistPlan(1, 3, {"ea-hfa": 1})
    remaining_fractions = {1: 0, 2: 0.25, 3: 1}  # by seed

    specs = schedule_finalists(
        settings,
        plan,
        finalist_plan,
        create_ranked_trials(settings),
        lambda spec: remaining_fractions[spec.config.training.seed],
    )

    deadlines = [spec.deadline - plan.budget.start_time for spec in specs]
    assert deadlines == pytest.approx([0, 200, 1000], abs=1)


def test_budget_is_rejected_if_starting_the_workers_exceeds_it(settings):
    estimator = create_estimator(settings, benchmark=replace(BENCHMARK, startup_seconds=10))

    validate_budget(settings, estimator, TimeBudget(time.time(), 180))
    with pytest.raises(PlantlabError, match=r"60 s .* give 2m or more"):
        validate_budget(settings, estimator, TimeBudget(time.time(), 60))


def test_head_only_trials_are_estimated_apart_from_finalists(settings):
    benchmark = replace(BENCHMARK, head_throughput=Throughput(320_000, math.inf, math.inf))
    estimator = create_estimator(settings, benchmark=BenchmarkResult.from_dict(benchmark.to_dict()))
    spec = RunSpec("search", settings.run_configs["ea-hfa"], "v", is_head_only=True)
    trial = RunResult(spec, "completed", [{"photos_per_second": 320_000, "val_seconds": 1}])

    assert estimator.estimate_trial_seconds("ea-hfa", TRAINING) == FULL_RUN_SECONDS / 10
    assert estimator.estimate_run_seconds("ea-hfa", TRAINING, trial) == FULL_RUN_SECONDS


def test_trial_on_smaller_images_does_not_set_the_speed_of_its_finalist(settings):
    config = settings.run_configs["ea-hfa"].apply_overrides(start_size=0.5)
    history = [{"photos_per_second": 320_000, "val_seconds": 1}]
    trial = RunResult(RunSpec("search", config, "v"), "completed", history)

    seconds = create_estimator(settings).estimate_run_seconds("ea-hfa", TRAINING, trial)

    assert seconds == FULL_RUN_SECONDS


def test_sharing_a_gpu_divides_the_rates_but_not_the_warm_up():
    throughput = Throughput(800, 400, 200, warm_up=12)

    shared = BenchmarkResult(throughput, 0, 1, 0.1, throughput).share_device(4)

    assert shared.throughput == shared.head_throughput == Throughput(200, 100, 50, warm_up=12)
