"""The worker container's entry point.

Creates the bucket, the workspace and the work pool if they are missing, deploys the flows, and
then replaces itself with a Prefect worker.
"""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import boto3
from botocore.exceptions import ClientError
from prefect import cli, get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists

from tasks.common.workspace import WORKSPACE_VARIABLE, Workspace
from tasks.config.loader import load_settings_without_code

BUCKET_NAME = os.environ.get("PLANTLAB_BUCKET") or "plantlab"
WORK_POOL_NAME = "plantlab"
DVC_REMOTE_NAME = "team"


def create_bucket() -> None:
    """Create the team's bucket unless it exists."""
    s3_client = boto3.client("s3")
    try:
        s3_client.head_bucket(Bucket=BUCKET_NAME)
    except ClientError:
        s3_client.create_bucket(Bucket=BUCKET_NAME)


def create_workspace(root: Path) -> None:
    """Create a workspace at `root` whose default DVC remote is in the bucket, unless it exists."""
    config_path = root / ".dvc" / "config"
    if config_path.exists() and f'remote "{DVC_REMOTE_NAME}"' in config_path.read_text():
        return
    subprocess.run(["plantlab", "init", root], check=True)
    command = ["dvc", "remote", "add", "--default", DVC_REMOTE_NAME, f"s3://{BUCKET_NAME}/dvc"]
    subprocess.run(command, cwd=root, check=True)


def create_work_pool() -> None:
    """Create the work pool unless it exists."""
    # `prefect work-pool create` would make the server fetch a list of pool types from GitHub.
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=WORK_POOL_NAME, type="process"))


def deploy_flows() -> None:
    """Deploy `prefect.yaml`, with the retraining schedule from the workspace's settings."""
    retrain_config = load_settings_without_code(Workspace.find().params_path).retrain
    os.environ.update(
        RETRAIN_CRON=retrain_config.schedule or "0 * * * *",  # required even when inactive
        RETRAIN_TIMEZONE=retrain_config.timezone,
        RETRAIN_ACTIVE=str(bool(retrain_config.schedule)),
    )
    project_path = Path(__file__).with_name("prefect.yaml")
    sys.argv = ["prefect", "--no-prompt", "deploy", "--all", f"--prefect-file={project_path}"]
    try:
        cli.app()
    except SystemExit as system_exit:
        if system_exit.code:
            raise


def main() -> None:
    create_bucket()
    create_workspace(Path(os.environ[WORKSPACE_VARIABLE]))
    create_work_pool()
    deploy_flows()
    # One run at a time, since a sweep uses all available hardware.
    options = [f"--pool={WORK_POOL_NAME}", "--type=process", "--limit=1", "--with-healthcheck"]
    os.execvp("prefect", ["prefect", "worker", "start", *options, "--install-policy=never"])


if __name__ == "__main__":
    main()
