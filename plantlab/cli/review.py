"""The command that serves the labeling page."""

from typing import Annotated

from typer import Argument, Option, Typer

from plantlab.cli.options import DomainOption
from plantlab.workspaces import resolve_location
from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace

app = Typer()


@app.command("review")
def start_review_server(
    source: Annotated[
        str | None,
        Argument(help="Queue these unlabelled photos first: a folder, archive or s3:// prefix."),
    ] = None,
    domain: DomainOption = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 0,
    is_on_network: Annotated[
        bool, Option("--network", help="Let phones on this network in, by an address with a token.")
    ] = False,
) -> None:
    """Label the review queue, and correct likely wrong labels, on a page on 127.0.0.1."""
    from tasks.datasets.transactions import open_store
    from tasks.labeling.app import serve_review
    from tasks.labeling.decisions import load_draft
    from tasks.labeling.intake import enqueue_source
    from tasks.labeling.session import ReviewSession

    if domain and not source:
        raise PlantlabError(
            f"--domain {domain} applies to the photos of a SOURCE; name one, or omit --domain."
        )
    workspace = Workspace.find()
    load_draft(workspace)  # refuses a damaged file, or a later format, before the page opens
    manifest = open_store(workspace).load_manifest()
    location = resolve_location(source)
    if location:
        enqueue_source(workspace, location, manifest, domain)
    session = ReviewSession(workspace)
    if not (manifest.records or session.snapshot.entries):
        raise PlantlabError(
            "There are no photos to review; queue unlabelled ones with `plantlab review FOLDER`."
        )
    serve_review(session, port, is_on_network)
