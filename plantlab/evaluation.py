"""Score registered models on labeled images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from plantlab.models import DEFAULT_MODEL
from plantlab.workspaces import Location, WorkspaceLike, open_workspace, resolve_location
from plantmodels.common.errors import PlantlabError

if TYPE_CHECKING:
    from tasks.evaluation.runner import SourceEvaluation


def evaluate_model(
    workspace: WorkspaceLike = None,
    source: Location | None = None,
    *,
    model: str | int | Sequence[str | int] = DEFAULT_MODEL,
    by: str | Sequence[str] = (),
    labels: Location | None = None,
    boxes: Location | None = None,
    groups: Location | None = None,
    masks: Location | None = None,
    domain: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    file_column: str | None = None,
    encoding: str | None = None,
) -> "SourceEvaluation":
    """Score a model on `source` without adding it, as `plantlab evaluate`.

    The result has `scores`, with the keys of `evaluate --json`, and `to_dataframe()`.

    Args:
        source: A directory, an archive or an s3:// prefix. By default, the dataset's test split.
        model: An alias or a version number. Each of several is compared with the first.
        by: The user's columns to score by, such as `farm`.
        masks: A directory of lesion masks, to score lesion maps against.

    The other arguments describe `source`, as in `add_data`.
    """
    from tasks.config.loader import load_settings_without_code
    from tasks.datasets.additions import AddRequest
    from tasks.datasets.locations import AnnotationOptions, check_source_exists, is_s3_url

    workspace = open_workspace(workspace)
    config = load_settings_without_code(workspace.params_path).data
    model_names = [str(model)] if isinstance(model, str | int) else list(map(str, model))
    columns = [by] if isinstance(by, str) else list(by)
    options = AnnotationOptions(label_column, group_column, file_column, encoding)
    if source is None:
        if labels or boxes or groups or masks or domain or options != AnnotationOptions():
            raise PlantlabError(
                "Without a SOURCE the test split is scored, which has its own labels; give a "
                "SOURCE, or only --model and --by."
            )
        from tasks.evaluation.runner import evaluate_test_split

        return evaluate_test_split(workspace, config, model_names, columns)

    if boxes and (labels or masks):
        raise PlantlabError(
            "--boxes scores crops, and not whole photos; omit --labels and --masks."
        )
    location = resolve_location(source)
    if not location:
        raise PlantlabError("SOURCE is empty; give a folder, an archive or an s3:// prefix.")
    check_source_exists(location)
    mask_location = resolve_location(masks)
    if mask_location and not (is_s3_url(mask_location) or Path(mask_location).exists()):
        raise PlantlabError(f"--masks {masks} does not exist; give a directory of mask images.")
    config = replace(config, domain=(domain or config.domain).strip())
    request = AddRequest.for_source(workspace, config, location)
    request = replace(
        request,
        labels=None if boxes else resolve_location(labels) or request.labels,
        boxes=resolve_location(boxes),
        groups=resolve_location(groups) or request.groups,
        options=options,
    )

    from tasks.evaluation.runner import evaluate_source  # imports torch

    return evaluate_source(workspace, request, config, model_names, mask_location, columns)
