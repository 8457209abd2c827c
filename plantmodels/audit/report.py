"""The audit of a dataset version, as one self-contained HTML page."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.resources import files

from plantmodels.audit.leakage import measure_supplied_split_leakage
from plantmodels.audit.probes import (
    LabelProbeResult,
    can_fit_probes,
    find_suspect_labels,
    measure_background_bias,
)
from plantmodels.common.errors import PlantlabError
from plantmodels.common.html import encode_image_uri, render_template
from plantmodels.common.iterables import group_by
from plantmodels.data.cache import PixelCache
from plantmodels.data.deduplication.groups import count_unordered_images
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC
from plantmodels.data.manifest import SPLITS, ImageRecord, Manifest
from plantmodels.data.thumbnails import create_thumbnail

DISPLAY_LIMITS = {"clusters": 24, "cluster_images": 6, "suspects": 48, "files": 200, "reasons": 50}


@dataclass(frozen=True)
class DatasetReport:
    """The page, and its headline numbers by MLflow metric key."""

    html: str
    metrics: dict[str, float]


@dataclass(frozen=True)
class _CountRow:
    name: str
    image_count: int
    group_count: int
    split_counts: Counter[str]


def generate_dataset_report(manifest: Manifest, cache: PixelCache) -> DatasetReport:
    """Audit `manifest` for split sizes, leakage, background bias, label errors and duplicates."""
    records = manifest.records
    records_by_domain = _group_records(records, lambda record: record.domain)
    probed_domains = {
        domain: domain_records
        for domain, domain_records in records_by_domain.items()
        if can_fit_probes(domain_records)
    }
    background_results = {
        domain: measure_background_bias(domain_records, cache)
        for domain, domain_records in probed_domains.items()
    }
    label_results, label_check_skip_reason = _check_labels(probed_domains, cache)
    suspects = [suspect for result in label_results.values() for suspect in result.suspects]
    suspects.sort(key=lambda suspect: -suspect.confidence)
    clusters = _find_duplicate_clusters(records)
    rejected_files = cache.store.list_rejected_files()
    files_by_reason = group_by(rejected_files, lambda file: file.reason)
    signatures = cache.load_features(records, SIGNATURE_SPEC)

    metrics: dict[str, float] = {
        "photos": len(records),
        "groups": len({record.group for record in records}),
        "files_with_copies": sum(map(_count_files, clusters)),
        "files_set_aside": len(rejected_files),
        "photos_without_order": count_unordered_images(records, signatures),
    }
    if label_results:
        metrics["likely_wrong_labels"] = len(suspects)
    for domain, result in background_results.items():
        metrics[f"background_accuracy/{domain}"] = result.accuracy

    def encode_thumbnail(record: ImageRecord) -> str:
        return encode_image_uri(create_thumbnail(cache.store.read_image(record)))

    html = render_template(
        files(__package__) / "report.html",
        manifest=manifest,
        metrics=metrics,
        splits=list(dict.fromkeys([*SPLITS, *manifest.count_by_split()])),
        count_tables={
            domain: _build_count_table(domain_records)
            for domain, domain_records in records_by_domain.items()
        },
        supplied_leakage=measure_supplied_split_leakage(records),
        background_results=background_results,
        label_results=label_results,
        label_check_skip_reason=label_check_skip_reason,
        suspects=suspects,
        conflicting_clusters=[cluster for cluster in clusters if _has_label_conflict(cluster)],
        duplicate_clusters=[cluster for cluster in clusters if not _has_label_conflict(cluster)],
        rejected_files_by_reason=sorted(files_by_reason.items(), key=lambda item: -len(item[1])),
        encode_thumbnail=encode_thumbnail,
        limits=DISPLAY_LIMITS,
    )
    return DatasetReport(html, metrics)


def _check_labels(
    records_by_domain: Mapping[str, list[ImageRecord]], cache: PixelCache
) -> tuple[dict[str, LabelProbeResult], str]:
    """Return the label probe's result for each domain, or else the reason that there is none."""
    if not records_by_domain:
        return {}, "There are too few photos to check the labels."
    try:
        results = {
            domain: find_suspect_labels(records, cache)
            for domain, records in records_by_domain.items()
        }
    except PlantlabError as error:  # the rest of the page needs no pretrained weights
        cause = str(error).partition(";")[0]
        return {}, f"The labels were not checked. {cause}."
    return results, ""


def _group_records(
    records: list[ImageRecord], key: Callable[[ImageRecord], str]
) -> dict[str, list[ImageRecord]]:
    """Return `records` by `key`, with the keys sorted."""
    return dict(sorted(group_by(records, key).items()))


def _find_duplicate_clusters(records: list[ImageRecord]) -> list[list[ImageRecord]]:
    """Return the duplicate clusters that have more than one source file, largest first."""
    clusters_by_id = _group_records(records, lambda record: record.duplicate_cluster_id)
    clusters = [
        cluster
        for cluster_id, cluster in clusters_by_id.items()
        if cluster_id and _count_files(cluster) > 1
    ]
    return sorted(clusters, key=_count_files, reverse=True)


def _count_files(cluster: list[ImageRecord]) -> int:
    return sum(1 + len(record.duplicate_paths) for record in cluster)


def _has_label_conflict(cluster: list[ImageRecord]) -> bool:
    return len({frozenset(record.labels) for record in cluster}) > 1


def _build_count_table(records: list[ImageRecord]) -> list[_CountRow]:
    """Return one row per class, and one for the total. An image counts in each of its classes."""
    records_by_class: dict[str, list[ImageRecord]] = {}
    for record in records:
        for label in record.labels:
            records_by_class.setdefault(label, []).append(record)
    return [
        _CountRow(
            name=name,
            image_count=len(row_records),
            group_count=len({record.group for record in row_records}),
            split_counts=Counter(record.split for record in row_records),
        )
        for name, row_records in [*sorted(records_by_class.items()), ("All", records)]
    ]
