"""Convert JSON and JSON Lines annotations into rows, the first of which is the header."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.public_datasets import AI_CHALLENGER_CLASS_MAP
from plantmodels.data.sources import is_image_path

Record = dict[str, Any]
NON_WHITESPACE_PATTERN = re.compile(r"\S")


def parse_json_text(file_name: str, text: str) -> list[list[Any]]:
    """Return a header of keys and one row per record. Nested keys are joined by dots."""
    documents = list(_decode_documents(text))
    records = _extract_records(documents[0]) if len(documents) == 1 else documents
    if not records or not all(isinstance(record, dict) for record in records):
        raise PlantlabError(
            f"{file_name} must contain one object per image, such as "
            '[{"file": "a.jpg", "label": "rust"}]; convert it to that or to CSV.'
        )
    if all(map(_is_label_studio_task, records)):
        records = _convert_label_studio_tasks(file_name, records)
    elif all(map(_is_create_ml_record, records)):
        records = [
            {"image": record["image"], "label": box["label"], "bbox": None}
            for record in records
            for box in record["annotations"] or [{"label": None}]
        ]
    elif all(record.keys() == {"disease_class", "image_id"} for record in records):
        records = [
            {
                "image": record["image_id"],
                "label": AI_CHALLENGER_CLASS_MAP.get(str(record["disease_class"])),
            }
            for record in records
        ]
    records = [dict(_flatten_record(record)) for record in records]
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [keys, *([record.get(key) for key in keys] for record in records)]


def _decode_documents(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    offset = 0
    while match := NON_WHITESPACE_PATTERN.search(text, offset):
        document, offset = decoder.raw_decode(text, match.start())
        yield document


def _extract_records(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    if {"images", "annotations", "categories"} <= document.keys():
        return _convert_coco_document(document)
    if document and all(map(is_image_path, document)):
        return [
            {"file": path, **(value if isinstance(value, dict) else {"label": value})}
            for path, value in document.items()
        ]
    if any(isinstance(value, str) and is_image_path(value) for value in document.values()):
        return [document]  # JSON Lines with one line
    record_lists = [value for value in document.values() if _is_record_list(value)]
    return record_lists[0] if len(record_lists) == 1 else []


def _is_record_list(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _flatten_record(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        # Label Studio's JSON-MIN writes several choices as {"choices": [...]}.
        if isinstance(value, dict) and value.keys() != {"choices"}:
            yield from _flatten_record(value, f"{prefix}{key}.")
        elif isinstance(value, dict | list):
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)
        else:
            yield f"{prefix}{key}", value


def _convert_coco_document(document: Record) -> list[Record]:
    """Return one record per annotation, as a CSV of boxes has one row per box."""
    try:
        file_names = {image["id"]: image["file_name"] for image in document["images"]}
        labels = {category["id"]: category["name"] for category in document["categories"]}
        return [
            {
                "file": file_names[item["image_id"]],
                "label": labels[item["category_id"]],
                "bbox": None,
            }
            for item in document["annotations"]
        ]
    except (KeyError, TypeError) as error:
        raise ValueError(f"a COCO entry is missing or malformed: {error}") from error


def _is_create_ml_record(record: Record) -> bool:
    boxes = record.get("annotations")
    return (
        record.keys() == {"image", "annotations"}
        and isinstance(boxes, list)
        and all(isinstance(box, dict) and "label" in box for box in boxes)
    )


def _is_label_studio_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _convert_label_studio_tasks(file_name: str, tasks: list[Record]) -> list[Record]:
    """Return one record per submitted annotation. Predictions and drafts are not read."""
    try:
        task_choices = [
            [
                _extract_choices(item)
                for item in task["annotations"]
                if not item.get("was_cancelled")
            ]
            for task in tasks
        ]
    except (AttributeError, TypeError) as error:
        raise ValueError(f"a Label Studio annotation is malformed: {error}") from error
    controls = dict.fromkeys(key for choices in task_choices for item in choices for key in item)
    if not controls:
        raise PlantlabError(
            f"{file_name} is a Label Studio export with no submitted choices; label whole images "
            "with a Choices control, and export again."
        )
    # `controls` blanks a data field of the same name, which holds an imported prediction.
    return [
        task["data"] | controls | item | {"annotator": f"number {index}"}
        for task, choices in zip(tasks, task_choices, strict=True)
        for index, item in enumerate(choices or [{}])
    ]


def _extract_choices(annotation: Record) -> dict[str, list[str]]:
    """Return the selected choices, keyed by the name of the control."""
    choices: dict[str, list[str]] = defaultdict(list)
    for result in annotation.get("result") or []:
        value = result.get("value") or {}
        if value.keys() == {"choices"}:  # a region's choices also have coordinates
            choices[result.get("from_name", "choice")] += value["choices"]
    return choices
