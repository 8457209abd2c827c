"""Interrupted and concurrent promotions, against a real registry."""

import itertools
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.evaluation.config import GateConfig
from plantmodels.inference.predictions import Predictions
from tasks.common.workspace import Workspace
from tasks.pipeline import promotion
from tasks.pipeline.promotion import challenge_alias
from tasks.pipeline.registration import RegisteredCandidate
from tasks.registry import aliases, promotion_lock
from tasks.registry.model_registry import ModelRegistry
from tasks.tracking.tracker import ExperimentTracker
from tests.support.mlflow_workspace import create_mlflow_workspace

CLASSES = ["healthy", "rust"]
GATE_RECORDS = [
    ImageRecord(str(index), "", "", CLASSES[index % 2], "lab", group=str(index), split="gate")
    for index in range(200)
]
ERROR_COUNT_BY_VERSION = {"1": 90, "2": 50, "3": 0}


class InterceptingClient:
    """An MLflow client that calls `before_write(method_name)` before each write."""

    def __init__(self, client, before_write):
        self.client = client
        self.before_write = before_write

    def __getattr__(self, method_name):
        if method_name.startswith(("set_", "delete_")):
            self.before_write(method_name)
        return getattr(self.client, method_name)


@pytest.fixture(scope="module")
def tracker(workspace_factory, tmp_path_factory):
    workspace = create_mlflow_workspace(workspace_factory, tmp_path_factory.mktemp("workspace"))
    return ExperimentTracker(workspace, "test")


@pytest.fixture
def registry(tracker):
    return create_registry(tracker)


@pytest.fixture(autouse=True)
def short_heartbeat_interval(monkeypatch):
    monkeypatch.setattr(promotion_lock, "HEARTBEAT_INTERVAL_SECONDS", 0.05)


def create_registry(tracker):
    """Return a registry with three versions, of which the worst is the champion."""
    registry = ModelRegistry(tracker.client, uuid.uuid4().hex)
    tracker.client.create_registered_model(registry.name)
    for _ in ERROR_COUNT_BY_VERSION:
        tracker.client.create_model_version(registry.name, "unused", tags={"dataset_version": "v"})
    aliases.move_alias(registry, "champion", "1", aliases.TRIGGER_GATE, "")
    return registry


def intercept_writes(registry, before_write):
    return ModelRegistry(InterceptingClient(registry.client, before_write), registry.name)


def create_exit_hook(allowed_write_count):
    """Return a `before_write` hook that makes each write after the allowed ones exit."""
    write_indices = itertools.count()

    def exit_before_write(method_name):
        is_heartbeat = threading.current_thread() is not threading.main_thread()
        if not is_heartbeat and next(write_indices) >= allowed_write_count:
            raise SystemExit

    return exit_before_write


def create_predictions(version):
    class_indices = np.arange(len(GATE_RECORDS)) % 2
    class_indices[: ERROR_COUNT_BY_VERSION[version]] ^= 1
    return Predictions(CLASSES, np.eye(2)[class_indices], np.zeros(len(GATE_RECORDS)))


def create_gate_inputs(tracker, registry, workspace_root, version, added_records=()):
    """Return a session, the challenger `version`, and the gate predictions of every version.

    `added_records` is a batch since the incumbent's training, which predicts CLASSES alternately.
    """
    batches = {"new": {record.sha256 for record in added_records}} if added_records else {}

    def evaluate_models(evaluator, dataset_versions):
        (records,) = evaluator.args
        class_indices = [int(record.sha256) % 2 for record in records]
        predictions = Predictions(CLASSES, np.eye(2)[class_indices], np.zeros(len(records)))
        return dict.fromkeys(dataset_versions, predictions)

    session = SimpleNamespace(
        workspace=Workspace.create(workspace_root),
        registry=registry,
        tracker=tracker,
        run_logger=SimpleNamespace(tags={}),
        state_store=SimpleNamespace(metadata={}),
        manifest=Manifest([*GATE_RECORDS, *added_records]),
        executor=SimpleNamespace(evaluate_models=evaluate_models),
        settings=SimpleNamespace(gate=GateConfig()),
        dataset_store=SimpleNamespace(
            list_added_hashes=lambda dataset_version: batches,
            load_manifest=lambda dataset_version: Manifest(GATE_RECORDS),
        ),
    )
    predictions = {number: create_predictions(number) for number in ERROR_COUNT_BY_VERSION}
    spec = SimpleNamespace(config=SimpleNamespace(network="pltransformer"))
    run = SimpleNamespace(mlflow_run_id=tracker.create_run("run", {}), spec=spec)
    return session, RegisteredCandidate(version, run, predictions[version]), predictions


def challenge_champion(tracker, registry, workspace_root, version, added_records=()):
    """Run the gate for `version` under the promotion lock, and return its decision."""
    session, challenger, predictions = create_gate_inputs(
        tracker, registry, workspace_root, version, added_records
    )
    with promotion_lock.acquire_promotion_lock(session.workspace, registry):
        return challenge_alias(session, "champion", challenger, predictions, {})


def list_claims(registry):
    tags = registry.get_model_tags()
    return [key for key in tags if key.startswith(promotion_lock.CLAIM_TAG_PREFIX)]


def test_missing_champion_does_not_resolve(registry):
    registry.set_alias("champion", None)

    with pytest.raises(PlantlabError, match="No version is champion; run"):
        registry.resolve_version("champion")


def test_chance_level_model_does_not_become_the_first_champion(tracker, registry, tmp_path):
    registry.set_alias("champion", None)

    decision = challenge_champion(tracker, registry, tmp_path, "1")

    assert decision.outcome == "chance-level"
    assert registry.get_aliases() == {}
    assert registry.resolve_version("1") == "1"
    with pytest.raises(PlantlabError, match=r"55\.0% against 50\.0%.*plantlab promote 1"):
        registry.resolve_version("champion")


def test_model_above_the_majority_class_becomes_the_first_champion(tracker, registry, tmp_path):
    registry.set_alias("champion", None)

    decision = challenge_champion(tracker, registry, tmp_path, "2")

    assert decision.outcome == "first"
    assert registry.get_aliases() == {"champion": "2"}


@pytest.mark.parametrize(
    ("split", "class_offset", "expected_outcome"),
    [("train", 0, "better"), ("test", 0, "tied"), ("train", 1, "suspect-batch")],
)
def test_small_gain_promotes_only_with_new_correctly_labeled_training_images(
    tracker, registry, tmp_path, monkeypatch, split, class_offset, expected_outcome
):
    monkeypatch.setitem(ERROR_COUNT_BY_VERSION, "2", ERROR_COUNT_BY_VERSION["1"] - 1)
    monkeypatch.setattr(promotion, "stage_registered_model", lambda session, version: version)
    added_records = [
        replace(
            GATE_RECORDS[(index + class_offset) % 2],
            sha256=str(index),
            group=str(index),
            split=split,
        )
        for index in range(1000, 1040)
    ]

    decision = challenge_champion(tracker, registry, tmp_path, "2", added_records)

    assert decision.outcome == expected_outcome


@pytest.mark.parametrize("first_version", ["2", "3"])
def test_better_of_two_concurrent_challengers_becomes_champion(
    tracker, registry, tmp_path, first_version
):
    barrier = threading.Barrier(2)

    def run_challenge(version):
        # Without the lock, both would beat version 1, and the worse would move the alias last.
        def delay_worse_challenger(method_name):
            if version == "2" and method_name == "set_registered_model_alias":
                time.sleep(0.6)

        barrier.wait()
        if version != first_version:
            time.sleep(0.1)
        delayed_registry = intercept_writes(registry, delay_worse_challenger)
        challenge_champion(tracker, delayed_registry, tmp_path / version, version)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_challenge, ["2", "3"]))

    assert registry.get_aliases()["champion"] == "3"
    assert list_claims(registry) == []


def test_promotion_interrupted_at_any_write_is_completed_by_a_retry(tracker, tmp_path):
    for allowed_write_count in itertools.count():
        registry = create_registry(tracker)
        failing_registry = intercept_writes(registry, create_exit_hook(allowed_write_count))
        try:
            challenge_champion(tracker, failing_registry, tmp_path, "2")
            break
        except SystemExit:
            assert registry.get_aliases()["champion"] in ("1", "2")

        assert challenge_champion(tracker, registry, tmp_path, "2").outcome == "better"
        assert registry.get_aliases() == {"champion": "2", "previous": "1"}
        history = aliases.read_alias_history(registry)
        changes = [(change.version, change.replaced_version) for change in history]
        assert changes == [("1", ""), ("2", "1")]
    assert allowed_write_count > 6


def test_claim_of_a_dead_machine_expires(tracker, registry, tmp_path, monkeypatch):
    monkeypatch.setattr(promotion_lock, "MAX_UNCHANGED_POLLS", 3)
    registry.set_model_tag(f"{promotion_lock.CLAIM_TAG_PREFIX}dead-machine", "last heartbeat")

    decision = challenge_champion(tracker, registry, tmp_path, "2")

    assert decision.should_promote
    assert list_claims(registry) == []


def test_retried_gate_emits_its_event_once(tracker, registry, tmp_path, monkeypatch):
    def fail_after_champion_verdict(method_name):
        has_verdict = "verdict_champion" in registry.get_version("3").tags
        if has_verdict and method_name == "set_model_version_tag":
            raise ConnectionError

    def run_gate(active_registry):
        session, challenger, predictions = create_gate_inputs(
            tracker, active_registry, tmp_path, "3"
        )
        promotion.run_promotion_gate.fn(session, [challenger], predictions)

    event_names = []
    monkeypatch.setattr(promotion, "emit_event", lambda name, *_: event_names.append(name))

    with pytest.raises(ConnectionError):
        run_gate(intercept_writes(registry, fail_after_champion_verdict))
    run_gate(registry)

    assert event_names == ["gate.better"]
