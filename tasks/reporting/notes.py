"""The notes at the top of a report: its data, its hardware, and caveats about its scores."""

from plantmodels.audit.leakage import measure_test_leakage
from plantmodels.data.manifest import Manifest
from plantmodels.data.synthetic import get_synthetic_data_warnings
from tasks.common.formatting import get_last_traceback_line
from tasks.config.studies import Study
from tasks.reporting.contents import VariantSummary
from tasks.reporting.published import PAPER_DATASETS
from tasks.runs.ranking import Finalist
from tasks.runs.result import RunResult


def describe_runs(
    variants: list[VariantSummary], runs: list[RunResult], tags: dict[str, str]
) -> list[str]:
    """Return notes on the data, splits and hardware of `variants`, and on the failed `runs`.

    `tags` are the parent run's, with `preset` and `code_version`.
    """
    manifests = [variant.results[0].manifest for variant in variants]
    first_manifest = manifests[0]
    dataset_version = first_manifest.id.partition("+")[0]  # without the overlay
    notes = [
        f"Dataset version {dataset_version}: {len(first_manifest.records):,} photos of "
        f"{len(first_manifest.classes)} classes. Preset {tags['preset']}; "
        f"plantlab {tags['code_version']}."
    ]
    distinct_manifests = {manifest.id: manifest for manifest in manifests}.values()
    notes += [_describe_split(manifest) for manifest in distinct_manifests]
    for split, split_title in (("val", "validation"), ("test", "test")):
        image_sets = {
            tuple(record.sha256 for record in manifest.get_split(split))
            for manifest in distinct_manifests
        }
        if len(image_sets) > 1:
            notes.append(f"The variants' {split_title} scores are on different photos.")
    notes += _describe_hardware(variants)
    if any(variant.has_left_out_values for variant in variants):
        notes.append("The other left-out runs are alike. Results pool the test photos of them all.")
    elif any(variant.has_folds for variant in variants):
        notes.append("The other folds are alike. They share photos, so their spread is too small.")
    elif any(len(variant.results) < 2 for variant in variants):
        notes.append("With one seed, a difference cannot be told from the luck of a run.")
    notes += get_synthetic_data_warnings(first_manifest.classes)
    notes += [
        f"{run.spec.name} failed, and is left out: {get_last_traceback_line(run.error)}"
        for run in runs
        if run.status == "failed"
    ]
    return notes


def describe_sweep(ranked: list[Finalist]) -> list[str]:
    """Return notes on tied finalists and on failed seeds."""
    notes = []
    tied_names = [finalist.name for finalist in ranked if finalist.standing == "tie"]
    if len(tied_names) > 1:
        notes.append(
            f"A tie: on validation, {', '.join(tied_names[:-1])} and {tied_names[-1]} differ by no "
            "more than noise. The first goes forward, but that is no evidence for its setting."
        )
    notes += [
        f"{finalist.name} failed with {finalist.failed_seed_count} of its seeds."
        for finalist in ranked
        if finalist.failed_seed_count
    ]
    return notes


def describe_study(study: Study, published: dict[str, str | float]) -> list[str]:
    """Return the study's note, and why its published accuracies are omitted if they are.

    `published` holds the published accuracies that apply to the dataset, by variant.
    """
    definition = study.definition
    notes = [definition.note] if definition.note else []
    if definition.published and not published:
        dataset_titles = " and ".join(
            PAPER_DATASETS[name].title for name in definition.published if name in PAPER_DATASETS
        )
        notes.append(
            f"The published figures are for {dataset_titles or 'other photos'}, and are not shown."
        )
    return notes


def _describe_split(manifest: Manifest) -> str:
    split_title = "plantlab's split by leaf"
    if manifest.overlay_name:
        split_title = f"The {manifest.overlay_name} split"
    counts = manifest.count_by_split()
    description = (
        f"{split_title} has {counts['train']:,} training, {counts['val']:,} validation and "
        f"{counts['test']:,} test photos."
    )
    leakage = measure_test_leakage(manifest)
    if leakage.grouped_count:
        description += f" It leaks, so its scores may be too high: {leakage}."
    return description


def _describe_hardware(variants: list[VariantSummary]) -> list[str]:
    environments = {result.run.trained_with for variant in variants for result in variant.results}
    environments.discard("")
    if not environments:
        return []
    caveat = ", which may account for small differences" if len(environments) > 1 else ""
    return [f"Trained with {'; and with '.join(sorted(environments))}{caveat}."]
