import math
import time

from hypothesis import given
from hypothesis import strategies as st

from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.networks.registry import get_config_class
from tasks.config.search_space import Range
from tasks.execution.scheduler import PerNetworkScheduler
from tasks.execution.searcher import NetworkSearcher
from tasks.runs.result import SELECTION_METRIC, RunResult
from tasks.runs.spec import RunSpec

MAX_TRIALS = 12
SPACE = {"lr": Range(1e-4, 1e-2, log=True), "dilations": ((1,), (2,), (1, 2, 3))}
BASELINE = {"lr": 1e-3, "dilations": (1, 2, 3)}


def create_template(network):
    config = RunConfig(network, get_config_class(network)(), TrainingConfig(epochs=16))
    return RunSpec("search", config, "v")


def create_epoch(epoch, score):
    return {"epoch": epoch, SELECTION_METRIC: score}


def run_search(searcher, compute_score=lambda hyperparameters: 0.5):
    """Complete each trial that `searcher` proposes, and return their requests."""
    requests = []
    while request := searcher.suggest_trial():
        history = [create_epoch(1, compute_score(request.spec.hyperparameters))]
        searcher.record_result(RunResult(request.spec, "completed", history))
        requests.append(request)
    return requests


def list_proposals(space, baseline, last_start_time=math.inf):
    template = create_template("pltransformer" if "dilations" in space else "ea-hfa")
    searcher = NetworkSearcher(template, space, baseline, MAX_TRIALS, last_start_time)
    return [request.spec.hyperparameters for request in run_search(searcher)]


def test_baseline_is_first_even_outside_the_space():
    first, *others = list_proposals({"alpha": Range(0.6, 0.9)}, {"alpha": 0.4})

    assert first == {"alpha": 0.4}
    assert len(others) == MAX_TRIALS - 1
    assert all(0.6 <= values["alpha"] <= 0.9 for values in others)


def test_startup_trials_cover_the_space_evenly():
    space = {"t_start": Range(1.0, 512.0, log=True), "beta": (1.0, 2.0, 3.0)}

    startup_trials = list_proposals(space, {"t_start": 10, "beta": 1})[1:10]

    assert sorted(int(math.log2(values["t_start"])) for values in startup_trials) == [*range(9)]
    assert sorted(values["beta"] for values in startup_trials) == [1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_later_trials_concentrate_near_the_best_score():
    space = {"alpha": Range(0.0, 1.0)}
    searcher = NetworkSearcher(create_template("ea-hfa"), space, {"alpha": 0.4}, max_trials=30)

    requests = run_search(searcher, lambda values: 1 - abs(values["alpha"] - 0.9))

    distances = sorted(abs(r.spec.hyperparameters["alpha"] - 0.9) for r in requests[23:])
    assert distances[len(distances) // 2] < 0.2  # uniform samples have a median of 0.4


def test_no_configuration_is_proposed_twice():
    proposals = list_proposals({"dilations": ((1,), (2,), (1, 2, 3))}, {"dilations": (1, 2, 3)})

    assert sorted(values["dilations"] for values in proposals) == [(1,), (1, 2, 3), (2,)]
    assert list_proposals({}, {}) == [{}]


def test_invalid_sample_is_replaced():
    proposals = list_proposals({"width": Range(32, 256)}, {"width": 32})

    assert len(proposals) > 5
    assert {values["width"] % 4 for values in proposals} == {0}


def test_only_the_baseline_starts_after_the_last_start_time():
    proposals = list_proposals({"alpha": Range(0.0, 1.0)}, {"alpha": 0.4}, time.time() - 1)

    assert proposals == [{"alpha": 0.4}]


@given(st.integers(0, MAX_TRIALS - 1), st.sets(st.integers(1, MAX_TRIALS), max_size=3))
def test_resumed_search_continues_with_the_same_trials(started_count, unfinished_numbers):
    template = create_template("pltransformer")
    requests = run_search(NetworkSearcher(template, SPACE, BASELINE, MAX_TRIALS))
    expected_specs = [request.spec for request in requests]
    previous_trials = [
        RunResult(
            spec,
            "running" if spec.trial_number in unfinished_numbers else "completed",
            [create_epoch(1, 0.5)],
        )
        for spec in expected_specs[:started_count]
    ]

    resumed_requests = run_search(
        NetworkSearcher(template, SPACE, BASELINE, MAX_TRIALS, previous_trials=previous_trials)
    )

    specs = [run.spec for run in previous_trials if run.has_ended]
    specs += [request.spec for request in resumed_requests]
    specs.sort(key=lambda spec: spec.trial_number)
    assert [spec.trial_number for spec in specs] == [*range(1, MAX_TRIALS + 1)]
    assert len({spec.run_key for spec in specs}) == MAX_TRIALS
    identical_count = max(started_count, 9)  # the start-up trials do not depend on results
    assert specs[:identical_count] == expected_specs[:identical_count]
    restarted_specs = [request.spec for request in resumed_requests if request.is_restart]
    assert restarted_specs == [run.spec for run in previous_trials if not run.has_ended]


def create_scheduler(previous_scores):
    """Return a scheduler whose PLTransformer trials had `previous_scores` at the first rung."""
    template = create_template("pltransformer")
    previous_trials = [
        RunResult(
            template.create_trial(number, BASELINE | {"lr": number / 1000}),
            history=[create_epoch(2, score)],
        )
        for number, score in previous_scores.items()
    ]
    return PerNetworkScheduler(
        [
            NetworkSearcher(template, SPACE, BASELINE, MAX_TRIALS, previous_trials=previous_trials),
            NetworkSearcher(create_template("ea-hfa"), {}, {}, MAX_TRIALS),
        ]
    )


def should_stop(scheduler, trial_number, epoch, score, network="pltransformer"):
    spec = create_template(network).create_trial(trial_number, {})
    return scheduler.should_stop(spec, create_epoch(epoch, score))


def test_scheduler_restores_its_rungs_from_previous_trials():
    assert not should_stop(create_scheduler({}), 4, epoch=2, score=0.3)
    scheduler = create_scheduler({2: 0.8, 3: 0.9})

    assert should_stop(scheduler, 4, epoch=2, score=0.3)
    assert not should_stop(scheduler, 2, epoch=3, score=0.1)  # it has passed that rung


def test_scheduler_prunes_neither_the_baseline_nor_across_networks():
    scheduler = create_scheduler({2: 0.8, 3: 0.9})

    assert not should_stop(scheduler, 1, epoch=2, score=0.1)
    assert not should_stop(scheduler, 4, epoch=2, score=0.1, network="ea-hfa")


def test_inherited_hyperparameters_follow_the_baseline_if_they_are_in_the_space():
    valid = {"lr": 0.005, "dilations": (2,)}
    outdated = [{"lr": 0.5, "dilations": (2,)}, {"lr": 0.005, "dilations": (4,)}, {"lr": 0.005}]
    searcher = NetworkSearcher(
        create_template("pltransformer"),
        SPACE,
        BASELINE,
        max_trials=4,
        initial_hyperparameters=[BASELINE, *outdated, valid],
    )

    proposals = [request.spec.hyperparameters for request in run_search(searcher)]

    assert proposals[:2] == [BASELINE, valid]
    assert not any(values in outdated for values in proposals)


def test_extension_continues_the_latin_hypercube_of_a_search_that_was_cut_short():
    template = create_template("pltransformer")
    requests = run_search(NetworkSearcher(template, SPACE, BASELINE, MAX_TRIALS))
    history = [create_epoch(1, 0.5)]
    previous_trials = [RunResult(request.spec, "completed", history) for request in requests[:3]]

    searcher = NetworkSearcher(
        template,
        SPACE,
        BASELINE,
        max_trials=7,
        previous_trials=previous_trials,
        planned_trial_count=MAX_TRIALS,
    )

    assert run_search(searcher) == requests[3:7]


def test_exhausted_space_has_no_next_trial():
    space = {"dilations": ((1,), (2,))}
    searcher = NetworkSearcher(create_template("pltransformer"), space, {"dilations": (1,)}, 5)

    assert searcher.has_next_trial()
    assert [request.spec.trial_number for request in run_search(searcher)] == [1, 2]
    assert not searcher.has_next_trial()
