"""The tasks of a study: create its splits and runs, estimate them, and train uncached ones."""

import logging
from dataclasses import dataclass, replace

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.column_lookup import resolve_column_name
from plantmodels.data.manifest import Manifest
from plantmodels.data.splitting.overlays import apply_overlay, format_leave_out_name
from plantmodels.data.store import DatasetStore
from plantmodels.evaluation.results import MAX_COLUMN_VALUES
from plantmodels.networks.ea_hfa.auto_transformer import select_transformer
from tasks.common.formatting import format_duration
from tasks.common.progress import set_remaining_seconds
from tasks.common.provenance import compute_training_code_hash
from tasks.common.workspace import Workspace
from tasks.config.studies import LEAVE_OUT_OVERLAY, Study, StudyRun
from tasks.pipeline.decorators import pipeline_task
from tasks.pipeline.planning import fit_allocation_to_memory
from tasks.pipeline.session import FlowSession
from tasks.planning.allocation import ResourceAllocation, allocate_resources
from tasks.planning.estimator import RuntimeEstimator
from tasks.runs.result import RunResult
from tasks.runs.run_cache import load_cached_result
from tasks.runs.spec import RunSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyPlan:
    """The runs that a study still has to train, longest first, and their resources."""

    specs: list[RunSpec]
    allocation: ResourceAllocation


def expand_left_out_values(workspace: Workspace, study: Study, dataset_version: str) -> Study:
    """Return `study` with one run for each value of its `leave_out` column, if it has one."""
    if not study.definition.leave_out:
        return study
    manifest = DatasetStore(workspace.dataset_directory).load_manifest(dataset_version)
    column = resolve_column_name(study.definition.leave_out, manifest.records)
    values = sorted({record.get_column(column) for record in manifest.records} - {""})
    if not 2 <= len(values) <= MAX_COLUMN_VALUES:
        raise PlantlabError(
            f"The column {column} has {len(values)} values, and leaving each out needs 2 to "
            f"{MAX_COLUMN_VALUES}; name another with --by."
        )
    notes = [study.definition.note]
    trained_values = {record.get_column(column) for record in manifest.get_split("train")}
    if untrained_values := [value for value in values if value not in trained_values]:
        notes.append(f"No run is trained on {column} {', '.join(untrained_values)}.")
    for value in list(values):
        counts = apply_overlay(manifest, format_leave_out_name(column, value)).count_by_split()
        if not (counts["train"] and counts["val"]):
            values.remove(value)
            notes.append(f"Without {column} {value}, too few photos remain, so it has no run.")
    if not values:
        raise PlantlabError(f"{' '.join(notes[1:])} Name another column with --by.")

    def expand_runs(runs: list[StudyRun]) -> list[StudyRun]:
        if runs[0].overlay != LEAVE_OUT_OVERLAY:
            return runs
        return [
            StudyRun(f"{column} {value}", runs[0].config, format_leave_out_name(column, value))
            for value in values
        ]

    runs_by_variant = {name: expand_runs(runs) for name, runs in study.runs_by_variant.items()}
    definition = replace(study.definition, note=" ".join(notes).strip())
    return replace(study, definition=definition, runs_by_variant=runs_by_variant)


@pipeline_task
def create_study_splits(
    workspace: Workspace, study: Study, dataset_version: str
) -> dict[str, Manifest]:
    """Return each split of the dataset that `study` uses, by overlay name."""
    manifest = DatasetStore(workspace.dataset_directory).load_manifest(dataset_version)
    overlay_names = dict.fromkeys(
        run.overlay for runs in study.runs_by_variant.values() for run in runs
    )
    manifests = {
        name: apply_overlay(manifest, name) if name else manifest for name in overlay_names
    }
    for overlay_manifest in manifests.values():
        overlay_manifest.validate_trainable()
    return manifests


def create_study_specs(study: Study, manifests: dict[str, Manifest]) -> dict[str, list[RunSpec]]:
    """Return the runs of `study` by variant, given the output of `create_study_splits`."""
    specs_by_variant: dict[str, list[RunSpec]] = {}
    for variant, runs in study.runs_by_variant.items():
        specs_by_variant[variant] = []
        for run in runs:
            manifest = manifests[run.overlay]
            config = select_transformer(run.config, len(manifest.records))
            training = config.training.enforce_min_steps(manifest.count_by_split()["train"])
            spec = RunSpec(
                "study",
                replace(config, training=training),
                manifest.id,
                label=f"{variant}, {run.name}",
                code_hash=compute_training_code_hash(),
            )
            specs_by_variant[variant].append(spec)
    return specs_by_variant


@pipeline_task
def plan_study(session: FlowSession, specs_by_variant: dict[str, list[RunSpec]]) -> StudyPlan:
    """Find the runs that are not cached, and log how long they will take."""
    unique_runs: dict[str, tuple[str, RunSpec]] = {}  # variants may have runs in common
    for variant, specs in specs_by_variant.items():
        for spec in specs:
            unique_runs.setdefault(spec.run_key, (variant, spec))
    pending_runs = [
        (variant, spec)
        for variant, spec in unique_runs.values()
        if not load_cached_result(session.artifact_store, spec)
    ]
    cached_count = len(unique_runs) - len(pending_runs)
    logger.info("%d runs, of which %d are already done.", len(unique_runs), cached_count)

    executor = session.executor
    settings = session.settings
    run_count = len(pending_runs) or len(unique_runs)
    allocation = allocate_resources(
        executor.list_nodes(), settings.sweep, run_count, settings.min_batch_size
    )
    if not pending_runs:
        return StudyPlan([], allocation)
    executor.set_allocation(allocation)
    sample_specs = dict(pending_runs)  # one run of each variant
    results = executor.benchmark_runs(list(sample_specs.values()))
    benchmarks = dict(zip(sample_specs, results, strict=True))
    allocation, benchmarks = fit_allocation_to_memory(session, benchmarks, run_count)
    estimator = RuntimeEstimator(
        benchmarks, session.manifest.count_by_split(), allocation.concurrent_runs
    )

    seconds_by_key = {
        spec.run_key: _estimate_run_seconds(session, estimator, variant, spec)
        for variant, spec in pending_runs
    }
    for variant, runs in group_by(pending_runs, lambda run: run[0]).items():
        longest = format_duration(max(seconds_by_key[spec.run_key] for _, spec in runs))
        logger.info("%s: %d to train, of %s each.", variant, len(runs), longest)
    training_seconds = estimator.estimate_makespan(sorted(seconds_by_key.values(), reverse=True))
    total_seconds = training_seconds + estimator.fixed_finalization_seconds
    set_remaining_seconds(total_seconds)
    total = format_duration(total_seconds)
    logger.info("Running %s. The study will take about %s.", allocation, total)
    specs = [spec for _, spec in pending_runs]
    return StudyPlan(sorted(specs, key=lambda spec: -seconds_by_key[spec.run_key]), allocation)


@pipeline_task
def train_variants(
    session: FlowSession, specs_by_variant: dict[str, list[RunSpec]], plan: StudyPlan
) -> dict[str, list[RunResult]]:
    """Train the runs of `plan`, and return all of the study's runs by variant."""
    session.executor.set_allocation(plan.allocation)
    errors = {run.spec.run_key: run.error for run in session.executor.train_runs(plan.specs)}
    session.run_logger.flush()

    def load_result(spec: RunSpec) -> RunResult:
        run = load_cached_result(session.artifact_store, spec)
        if run is None:
            error = errors.get(spec.run_key) or "Its stored run has been deleted."
            return RunResult(spec, status="failed", error=error)
        return replace(run, mlflow_run_id=session.tracker.find_finished_run_id(spec.run_key))

    return {variant: list(map(load_result, specs)) for variant, specs in specs_by_variant.items()}


def _estimate_run_seconds(
    session: FlowSession, estimator: RuntimeEstimator, variant: str, spec: RunSpec
) -> float:
    """Estimate training and testing `spec`, whose overlay has split sizes of its own."""
    image_counts = session.run_logger.get_manifest(spec).count_by_split()
    estimator = replace(estimator, image_counts=image_counts)
    training_seconds = estimator.estimate_run_seconds(variant, spec.config.training)
    return training_seconds + estimator.estimate_test_seconds(variant)
