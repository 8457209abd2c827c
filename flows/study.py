"""The study flow: variants times seeds or folds, and one report. It registers no model."""

from collections.abc import Sequence

from prefect import flow

from tasks.common.locks import acquire_workspace_lock
from tasks.common.workspace import Workspace
from tasks.config.studies import load_study
from tasks.pipeline.dataset import prepare_dataset_version
from tasks.pipeline.reports import generate_study_report
from tasks.pipeline.session import FlowKind, open_session
from tasks.pipeline.study import (
    create_study_specs,
    create_study_splits,
    expand_left_out_values,
    plan_study,
    train_variants,
)
from tasks.services.flow_status import track_progress


@flow(name="study")
@track_progress
def study(
    name: str,
    data: str | None = "",
    preset: str | None = "",
    overrides: Sequence[str] | None = (),
    only_estimate: bool = False,
    column: str | None = "",
) -> str:
    """Train a study's variants, and write its report.

    Args:
        name: A study, such as leakage. `plantlab study` lists them.
        data: Photos to add first: a directory of class directories, an archive or an s3:// prefix.
        preset: A preset in params.yaml, such as quick or paper.
        overrides: Settings to change, such as train.epochs=3.
        only_estimate: Estimate the duration, and train nothing.
        column: For leave-one-out, the column whose values are left out, such as season.

    Returns:
        The id of the MLflow parent run.
    """
    workspace = Workspace.find()
    loaded_study = load_study(workspace.params_path, name, preset, overrides or (), column)
    settings = loaded_study.settings
    dataset_version = prepare_dataset_version(workspace, settings, data or None)
    loaded_study = expand_left_out_values(workspace, loaded_study, dataset_version)
    manifests = create_study_splits(workspace, loaded_study, dataset_version)
    specs_by_variant = create_study_specs(loaded_study, manifests)
    kind: FlowKind = "estimate" if only_estimate else "study"
    with (
        # Two studies may have runs in common, which would write to the same cache entry.
        acquire_workspace_lock(workspace, "study", "another study in this workspace"),
        open_session(
            kind, workspace, settings, dataset_version, overlays=list(manifests.values())
        ) as session,
    ):
        plan = plan_study(session, specs_by_variant)
        if not only_estimate:
            runs_by_variant = train_variants(session, specs_by_variant, plan)
            generate_study_report(session, loaded_study, runs_by_variant)
        return session.run_logger.parent_run_id
