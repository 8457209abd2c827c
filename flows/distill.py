"""The distill flow: train a small network from a registered model, and gate it as `edge`."""

from prefect import flow

from flows.promotion import promote_finalists
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings
from tasks.config.schema import Settings
from tasks.pipeline.dataset import prepare_dataset_version
from tasks.pipeline.distillation import (
    configure_student,
    prepare_teacher,
    resolve_teacher_version,
    select_student_overrides,
)
from tasks.pipeline.registration import start_load_check
from tasks.pipeline.session import open_session
from tasks.pipeline.training import train_single_run
from tasks.registry.model_registry import CHAMPION, EDGE
from tasks.services.flow_status import track_progress


@flow(name="distill")
@track_progress
def distill(
    model: str = "pltransformer",
    teacher: str = CHAMPION,
    preset: str | None = None,
    overrides: list[str] | None = None,
) -> str:
    """Distill a registered model into a small network, which challenges the alias `edge`.

    Args:
        model: The student: pltransformer, ea-hfa, a timm name, or module:factory.
        teacher: An alias or a version number.
        preset: A preset in params.yaml, such as quick.
        overrides: Settings to change, such as train.epochs=3.

    Returns:
        The id of the MLflow parent run.
    """
    workspace = Workspace.find()

    def load_student_settings(*default_overrides: str) -> Settings:
        all_overrides = [*default_overrides, *(overrides or ())]
        return configure_student(
            load_settings(workspace.params_path, preset, all_overrides, network=model)
        )

    dataset_version = prepare_dataset_version(workspace, load_student_settings(), data=None)
    manifest = DatasetStore(workspace.dataset_directory).load_manifest(dataset_version)
    settings = load_student_settings(*select_student_overrides(manifest.count_by_split()["train"]))
    teacher_version = resolve_teacher_version(workspace, teacher)
    tags = {"distilled_from": teacher_version}
    with (
        open_session("distill", workspace, settings, dataset_version, run_tags=tags) as session,
        start_load_check(session) as load_check,
    ):
        finalists = train_single_run(session, teacher=prepare_teacher(session, teacher_version))
        promote_finalists(session, finalists, load_check, alias=EDGE)
        return session.run_logger.parent_run_id
