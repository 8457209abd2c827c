"""The HTTP application of `plantlab review`: its page, its images and its JSON endpoints."""

import logging
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import uvicorn
from anyio import CapacityLimiter, to_thread
from pydantic import TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from plantmodels.common.errors import PlantlabError
from tasks.common.formatting import format_error
from tasks.labeling.guards import SameOriginMiddleware
from tasks.labeling.previews import MAX_SIDES, encode_preview
from tasks.labeling.session import DecisionChange, ReviewSession, StaleViewError
from tasks.services.endpoints import LOOPBACK_HOST
from tasks.serving.access import TokenMiddleware, create_listener, generate_token, log_network_urls

logger = logging.getLogger(__name__)

PAGE_DIRECTORY = Path(__file__).with_name("page")
MAX_BODY_BYTES = 2**24
MAX_CONCURRENT_DECODES = 2  # leaves a thread for decisions while images are preloaded
IMAGE_HEADERS = {"Cache-Control": "private, max-age=3600"}  # the URL has the image's hash


def serve_review(session: ReviewSession, port: int, is_on_network: bool = False) -> None:
    """Serve `session` until interrupted. A `port` of 0 selects a free one."""
    with create_listener(port, is_on_network) as listener:
        token = generate_token()
        server = create_server(session, token, is_on_network)
        url_suffix = f":{listener.getsockname()[1]}/{token}/"
        logger.info("Open http://%s%s to label. Ctrl-C stops.", LOOPBACK_HOST, url_suffix)
        if is_on_network:
            log_network_urls(url_suffix)
        session.analysis.request_update()
        server.run([listener])


def create_server(
    session: ReviewSession, token: str, is_on_network: bool = False
) -> uvicorn.Server:
    """Create an HTTP server that serves `session` under `/<token>/`."""
    decode_limiter = CapacityLimiter(MAX_CONCURRENT_DECODES)

    def get_state(request: Request) -> Response:
        return JSONResponse(session.load_state())

    async def get_image(request: Request) -> Response:
        snapshot = session.snapshot
        sha256 = request.path_params["sha256"]
        max_side = MAX_SIDES.get(request.path_params["size"])
        if not max_side or not (sha256 in snapshot.records or sha256 in snapshot.queue.entries):
            raise HTTPException(HTTPStatus.NOT_FOUND)
        data = await to_thread.run_sync(
            lambda: encode_preview(snapshot.read_image(sha256), max_side), limiter=decode_limiter
        )
        return Response(data, headers=IMAGE_HEADERS, media_type="image/jpeg")

    routes = [
        Route("/state", get_state),
        Route("/images/{size}/{sha256}", get_image),
        _create_post_route("/decisions", dict[str, DecisionChange], session.change_decisions),
        _create_post_route("/classes/inspect", str, session.inspect_class),
        _create_post_route("/classes/add", str, session.add_class),
        _create_post_route("/classes/remove", str, session.remove_class),
        _create_post_route("/save", dict, lambda _: session.save_draft()),
        Mount("/", StaticFiles(directory=PAGE_DIRECTORY, html=True)),
    ]
    middleware = [Middleware(SameOriginMiddleware), Middleware(TokenMiddleware, token=token)]
    if not is_on_network:  # there the token alone blocks DNS rebinding
        allowed_hosts = [LOOPBACK_HOST, "localhost"]
        middleware.append(Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts))
    application = Starlette(
        routes=[Mount(f"/{token}", routes=routes)],
        middleware=middleware,
        exception_handlers=dict.fromkeys((PlantlabError, OSError), _create_error_response),
        max_body_size=MAX_BODY_BYTES,
    )
    return uvicorn.Server(uvicorn.Config(application, log_level="warning"))


def _create_post_route(path: str, body_type: type, operation: Callable[[Any], Any]) -> Route:
    """Return a route that parses its body as `body_type`, and runs `operation` on a thread."""
    adapter: TypeAdapter[Any] = TypeAdapter(body_type)

    async def handle_request(request: Request) -> Response:
        try:
            body = adapter.validate_json(await request.body())
        except ValidationError as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error
        return JSONResponse(await to_thread.run_sync(operation, body))

    return Route(path, handle_request, methods=["POST"])


def _create_error_response(request: Request, error: Exception) -> Response:
    status = HTTPStatus.INTERNAL_SERVER_ERROR
    if isinstance(error, StaleViewError):
        status = HTTPStatus.CONFLICT
    elif isinstance(error, PlantlabError):
        status = HTTPStatus.UNPROCESSABLE_ENTITY
    return PlainTextResponse(format_error(error), status)
