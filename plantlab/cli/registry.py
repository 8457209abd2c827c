"""Commands that list the model registry and change its champion."""

import logging
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from tasks.common.console import write_csv
from tasks.common.workspace import Workspace

if TYPE_CHECKING:
    from tasks.registry.model_registry import ModelRegistry

logger = logging.getLogger(__name__)
app = Typer()

TAG_BY_COLUMN = {
    "network": "network",
    "gate_accuracy": "gate_accuracy",
    "test_accuracy": "test_accuracy",
    "dataset_version": "dataset_version",
    "seed": "seed",
    "run": "run",
    "verdict": "verdict_champion_outcome",
}

ReasonOption = Annotated[str, Option("--reason", metavar="TEXT", help="Why, for the history.")]


@app.command("models")
def list_models(
    model: Annotated[
        str | None, Argument(help="An alias or a version number, whose model card is printed.")
    ] = None,
    show_history: Annotated[
        bool, Option("--history", help="List every move of an alias instead.")
    ] = False,
) -> None:
    """List the registered versions and their aliases, as CSV."""
    from tasks.registry.aliases import HISTORY_COLUMNS, read_alias_history
    from tasks.registry.model_registry import open_registry

    registry = open_registry(Workspace.find())
    if model:
        print(registry.read_model_card(registry.resolve_version(model)))
    elif show_history:
        rows = (list(change.to_dict().values()) for change in read_alias_history(registry))
        write_csv(sys.stdout, HISTORY_COLUMNS, rows)
    else:
        _print_versions(registry)


@app.command("promote")
def promote_model(
    model: Annotated[str, Argument(help="A version number, or an alias.")],
    reason: ReasonOption = "",
    is_edge: Annotated[
        bool, Option("--edge", help="Make it the edge model, and keep the champion.")
    ] = False,
) -> None:
    """Make a version the champion, whatever the gate said."""
    from tasks.registry.aliases import promote_version
    from tasks.registry.model_registry import (
        CHAMPION,
        EDGE,
        PREVIOUS,
        describe_alias,
        get_verdict_tag,
        open_registry,
    )

    workspace = Workspace.find()
    registry = open_registry(workspace)
    alias = EDGE if is_edge else CHAMPION
    version = promote_version(workspace, registry, model, reason, alias)
    can_roll_back = alias == CHAMPION and PREVIOUS in registry.get_aliases()
    undo_hint = "; `plantlab rollback` undoes this" if can_roll_back else ""
    logger.info("Version %s is now the %s%s.", version, describe_alias(alias), undo_hint)
    verdict = registry.get_version(version).tags.get(get_verdict_tag(alias))
    if verdict:
        logger.info("The gate's verdict on it was: %s.", verdict)


@app.command("rollback")
def restore_previous_champion(reason: ReasonOption = "") -> None:
    """Bring back the previous champion. Each call goes one further back."""
    from tasks.registry.aliases import roll_back_champion
    from tasks.registry.model_registry import open_registry

    workspace = Workspace.find()
    version = roll_back_champion(workspace, open_registry(workspace), reason)
    logger.info("Version %s is the champion again.", version)


def _print_versions(registry: "ModelRegistry") -> None:
    version_by_alias = registry.get_aliases()
    rows = []
    for model_version in registry.list_versions():
        version = str(model_version.version)
        aliases = [alias for alias, target in version_by_alias.items() if target == version]
        # A distilled version has challenged `edge` in place of the champion.
        edge_outcome = model_version.tags.get("verdict_edge_outcome", "")
        tags = {TAG_BY_COLUMN["verdict"]: edge_outcome, **model_version.tags}
        tag_values = [tags.get(tag, "") for tag in TAG_BY_COLUMN.values()]
        rows.append([version, " ".join(aliases), *tag_values])
    write_csv(sys.stdout, ["version", "aliases", *TAG_BY_COLUMN], rows)
    if not rows:
        logger.info("No model is registered yet; run `plantlab sweep`.")
