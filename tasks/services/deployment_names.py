"""The names under which `plantlab up` registers a workspace's deployments and their trigger."""

import hashlib
import secrets
from dataclasses import dataclass

from tasks.common.events import IMAGES_ARRIVED_EVENT
from tasks.common.workspace import Workspace
from tasks.services.prefect_credentials import get_or_create_token

FLOW_NAMES = ("sweep", "study", "retrain")


@dataclass(frozen=True)
class DeploymentNames:
    """The deployment names of one workspace.

    Attributes:
        scope: Identifies the workspace on an external server. Empty on the workspace's own server.
    """

    scope: str = ""

    def get_name(self, flow_name: str) -> str:
        """Return the name of the deployment of `flow_name`."""
        return self.scope or flow_name

    def get_qualified_name(self, flow_name: str) -> str:
        """Return `FLOW/DEPLOYMENT`, as `prefect deployment run` takes it."""
        return f"{flow_name}/{self.get_name(flow_name)}"

    @property
    def trigger_event(self) -> str:
        # The scope is not a suffix, since Prefect matches a trigger's event name as a prefix.
        return f"plantlab.{self.scope}.photos.arrived" if self.scope else IMAGES_ARRIVED_EVENT


def create_scope(workspace: Workspace, name: str) -> str:
    """Return `name` with a suffix that is stable for this directory and differs for any other.

    The random token separates equal paths on two machines; the path separates a copied workspace.
    """
    token = get_or_create_token(workspace, "workspace-id", secrets.token_hex(16))
    digest = hashlib.sha256(token.encode() + bytes(workspace.root.resolve())).hexdigest()
    return f"{name}-{digest[:8]}"
