"""Commands that train. Each validates its input, then runs the same flow as its deployment.

Each imports its flow before it waits for the Prefect server, so that importing torch and MLflow
overlaps the start of a temporary server.
"""

from typing import Annotated

from typer import Argument, Option, Typer

from plantlab.cli.options import DataOption, OverridesOption, PresetOption
from plantlab.training import prepare_flow_run, run_sweep, train_model
from plantlab.workspaces import resolve_location
from tasks.common.formatting import remove_control_characters
from tasks.common.workspace import Workspace

app = Typer()


@app.command("sweep")
def start_sweep(
    data: DataOption = None,
    preset: PresetOption = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="A limit for the whole sweep, such as 30m.")
    ] = None,
    overrides: OverridesOption = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the latest interrupted sweep.")
    ] = False,
    extend: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Add N trials a network to the latest finished sweep."),
    ] = None,
) -> None:
    """Search both networks' settings, confirm the best over seeds, and register them."""
    run_sweep(
        data=data,
        preset=preset,
        budget=budget,
        overrides=overrides or (),
        resume=resume,
        extend=extend or 0,
    )


@app.command("train")
def train_network(
    network: Annotated[
        str | None,
        Option(
            "--model",
            metavar="NAME",
            help="ea-hfa (the default), pltransformer, a timm name, or module:factory.",
        ),
    ] = None,
    data: DataOption = None,
    preset: PresetOption = None,
    overrides: OverridesOption = None,
    from_model: Annotated[
        str | None,
        Option("--from", metavar="NAME", help="Repeat a registered version: an alias or a number."),
    ] = None,
) -> None:
    """Train one network once, and register it. Run it again to resume after an interruption."""
    train_model(
        network=network, data=data, preset=preset, overrides=overrides or (), from_model=from_model
    )


@app.command("distill")
def distill_model(
    network: Annotated[
        str,
        Option(
            "--model", metavar="NAME", help="pltransformer, ea-hfa, a timm name, or module:factory."
        ),
    ] = "pltransformer",
    teacher: Annotated[
        str, Option(metavar="NAME", help="An alias or a version number to learn from.")
    ] = "champion",
    preset: PresetOption = None,
    overrides: OverridesOption = None,
) -> None:
    """Train a small, fast network from the champion, and gate it for the alias `edge`."""
    from tasks.config.loader import load_settings

    workspace = Workspace.find()
    settings = load_settings(workspace.params_path, preset, overrides or (), network=network)
    with prepare_flow_run(workspace, settings, source=None) as server:
        from flows.distill import distill

        server.wait_until_ready()
        distill(network, teacher, preset, overrides)


@app.command("retrain")
def retrain_champion(
    preset: PresetOption = None,
    overrides: OverridesOption = None,
    accept: Annotated[
        bool, Option("--accept", help="Take in a batch that is held, and trust its labels.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Train, however little is new.")] = False,
) -> None:
    """Take in the inbox, train a challenger from the champion, and gate it."""
    from tasks.retraining.poll import finish_poll_if_idle
    from tasks.retraining.session import RetrainOptions
    from tasks.services.prefect_server import prepare_prefect_server

    workspace = Workspace.find()
    if finish_poll_if_idle(workspace, RetrainOptions(preset, overrides or (), accept, force)):
        return  # starting Prefect would take longer than the poll did
    with prepare_prefect_server(workspace) as server:
        from flows.retrain import retrain

        if server.temporary_server:
            # The flow imports these lazily, which would be after the wait for the server.
            import flows.train  # noqa: F401
            import plantmodels.networks.timm_classifier  # noqa: F401
        server.wait_until_ready()
        retrain(preset, overrides, accept, force)


@app.command("study")
def run_study(
    name: Annotated[str | None, Argument(help="Leave it out to list the studies.")] = None,
    data: DataOption = None,
    preset: PresetOption = None,
    overrides: OverridesOption = None,
    only_estimate: Annotated[
        bool, Option("--estimate", help="Say how long it would take, and train nothing.")
    ] = False,
    column: Annotated[
        str | None,
        Option("--by", metavar="COLUMN", help="For leave-one-out: the column; by default farm."),
    ] = None,
) -> None:
    """Make a paper's table, or your own, as a report. Run it again to resume."""
    workspace = Workspace.find()
    if not name:
        _print_studies(workspace)
        return
    from tasks.config.studies import load_study

    settings = load_study(workspace.params_path, name, preset, overrides or (), column).settings
    source = resolve_location(data)
    with prepare_flow_run(workspace, settings, source) as server:
        from flows.study import study

        server.wait_until_ready()
        study(name, source, preset, overrides, only_estimate, column)


def _print_studies(workspace: Workspace) -> None:
    from tasks.config.studies import load_study_definitions

    definitions = load_study_definitions(workspace.params_path)
    name_width = max(map(len, definitions))
    for name, definition in definitions.items():
        print(remove_control_characters(f"{name:{name_width}}  {definition.title}").rstrip())
