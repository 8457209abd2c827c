"""Create a workspace with an empty MLflow database, without running its migrations."""

from tasks.common.workspace import Workspace


def create_mlflow_workspace(workspace_factory, root):
    workspace = Workspace.create(root)
    workspace_factory.install_mlflow_schema(workspace.root)
    return workspace
