"""The HTTP application of `plantlab serve`: an upload page and its JSON endpoints."""

import logging
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route

from plantmodels.common.errors import is_disk_full
from plantmodels.common.html import encode_image_uri
from plantmodels.common.memory import unmap_large_blocks
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.decoding.tiles import TiledImage, decode_tiled_image
from plantmodels.data.labels.display_names import is_disease
from plantmodels.evaluation.explanations import decode_preview, draw_explanation
from plantmodels.evaluation.lesion_maps import decode_working_image, draw_lesion_overlay
from plantmodels.inference.predictions import STATUS_OK, STATUS_UNSURE, Predictions
from plantmodels.inference.streaming import ClassificationResult
from plantmodels.inference.trained_model import TrainedModel
from tasks.registry.model_registry import ModelRegistry
from tasks.services.endpoints import LOOPBACK_HOST
from tasks.serving.access import TokenMiddleware, create_listener, generate_token, log_network_urls
from tasks.serving.batching import BatchPredictor
from tasks.serving.page.rendering import TOP_K, describe_classes, render_page
from tasks.serving.reloader import ModelReloader
from tasks.serving.uploads import HeaderTimeoutProtocol, receive_upload
from tasks.serving.workers import DecoderPool, SerialWorker

logger = logging.getLogger(__name__)

MAX_UPLOAD_MB = 40
MAX_PENDING_REQUESTS = 128


class DecodedUpload(NamedTuple):
    """An uploaded image, decoded for one model."""

    image: TiledImage
    preview: Image.Image | None  # the background of an explanation, if one is requested
    working_image: Image.Image | None  # that of a lesion overlay, likewise


def serve_model(
    registry: ModelRegistry, alias_or_version: str, port: int, is_on_network: bool = False
) -> None:
    """Serve `alias_or_version` until interrupted. A `port` of 0 selects a free one.

    The server listens on loopback, or with `is_on_network` on every interface behind a token.
    """
    listener = create_listener(port, is_on_network)
    unmap_large_blocks()
    token = generate_token() if is_on_network else None
    with listener, ModelReloader(registry, alias_or_version) as reloader:
        url_suffix = f":{listener.getsockname()[1]}" + (f"/{token}/" if token else "")
        version = reloader.current.version
        logger.info("Serving version %s at http://%s%s", version, LOOPBACK_HOST, url_suffix)
        if is_on_network:
            log_network_urls(url_suffix)
        create_server(reloader, token).run([listener])


def create_server(reloader: ModelReloader, token: str | None = None) -> uvicorn.Server:
    """Create an HTTP server for the current model of `reloader`."""
    application = create_application(reloader, token)
    config = uvicorn.Config(application, http=HeaderTimeoutProtocol, log_level="warning")
    return uvicorn.Server(config)


def create_application(reloader: ModelReloader, token: str | None = None) -> Starlette:
    """Create the ASGI application for the current model of `reloader`, under any `/<token>`."""
    page = render_page("page.html", max_upload_mb=MAX_UPLOAD_MB)

    async def get_page(request: Request) -> Response:
        return HTMLResponse(page)

    async def get_health(request: Request) -> Response:
        loaded = reloader.current
        return JSONResponse({"version": loaded.version, "classes": loaded.model.classes})

    async def get_classes(request: Request) -> Response:
        loaded = reloader.current
        model = loaded.model
        return JSONResponse(describe_classes(loaded.version, model.classes, model.healthy_classes))

    routes: list[Route | Mount] = [
        Route("/", get_page),
        Route("/health", get_health),
        Route("/classes", get_classes),
        Route("/predict", PredictionEndpoint(reloader).handle_request, methods=["POST"]),
    ]
    # Either blocks DNS rebinding, in which a web page resolves its own host name to this machine.
    if token:
        routes = [Mount(f"/{token}", routes=routes)]
        guard = Middleware(TokenMiddleware, token=token)
    else:
        guard = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_HOST, "localhost"])
    return Starlette(routes=routes, middleware=[guard], max_body_size=MAX_UPLOAD_MB * 2**20)


class PredictionEndpoint:
    """The handler of `POST /predict`."""

    def __init__(self, reloader: ModelReloader) -> None:
        self._reloader = reloader
        self._decoders = DecoderPool()
        # Explanations register hooks on the network, so all inference takes turns on one thread.
        self._inference_worker = SerialWorker()
        self._predictor = BatchPredictor(self._inference_worker)
        self._pending_count = 0

    async def handle_request(self, request: Request) -> Response:
        """Classify the image in `request`, unless `MAX_PENDING_REQUESTS` are already pending."""
        if self._pending_count >= MAX_PENDING_REQUESTS:
            detail = f"{MAX_PENDING_REQUESTS} requests are pending; send this one again later."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, detail, {"Retry-After": "1"})
        self._pending_count += 1
        try:
            return await self._create_response(request)
        except ClientDisconnect:
            logger.info("A client disconnected before its prediction; the request was dropped.")
            return Response(status_code=HTTPStatus.BAD_REQUEST)  # never sent
        except OSError as error:
            if not is_disk_full(error):
                raise
            detail = "The server's temporary directory is full."
            raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE, detail) from None
        finally:
            self._pending_count -= 1

    async def _create_response(self, request: Request) -> Response:
        explain = request.query_params.get("explain") == "true"
        overlay = request.query_params.get("overlay") == "true"
        async with receive_upload(request) as file:
            loaded = self._reloader.current
            decode = partial(decode_upload, loaded.model, explain, overlay)
            try:
                upload = await self._decoders.decode_upload(file, decode, request.is_disconnected)
            except UnreadableImageError as error:
                body = ClassificationResult.from_predictions(str(error)).to_dict()
                body |= {"confidence": None, "version": loaded.version}  # JSON has no NaN
                return JSONResponse(body, HTTPStatus.UNPROCESSABLE_ENTITY)
        is_disconnected = request.is_disconnected
        predictions = await self._predictor.predict_image(loaded, upload.image, is_disconnected)
        body = create_response_body(predictions)

        async def draw_image(draw: Callable[..., Image.Image], *inputs: object) -> str:
            return await self._inference_worker.run(
                lambda: encode_image_uri(draw(loaded.model, *inputs)), is_disconnected
            )

        if upload.preview is not None:
            body["explanation"] = await draw_image(
                draw_explanation, upload.image.frame, upload.preview
            )
        if upload.working_image is not None and is_overlay_needed(loaded.model, predictions):
            body["overlay"] = await draw_image(draw_lesion_overlay, upload.working_image)
        return JSONResponse(body | {"version": loaded.version})


def decode_upload(model: TrainedModel, explain: bool, overlay: bool, data: bytes) -> DecodedUpload:
    """Decode the encoded image `data` for `model`, and for each drawing that is requested."""
    return DecodedUpload(
        image=decode_tiled_image(data, model.decode_spec),
        preview=decode_preview(model, data) if explain else None,
        working_image=decode_working_image(data)[0] if overlay else None,
    )


def is_overlay_needed(model: TrainedModel, predictions: Predictions) -> bool:
    """Return whether the one row of `predictions` is unsure, or a disease."""
    status = predictions.statuses[0]
    if status == STATUS_OK:
        return is_disease(predictions.labels[0], model.healthy_classes)
    return bool(status == STATUS_UNSURE)


def create_response_body(predictions: Predictions) -> dict[str, Any]:
    """Return the diagnosis in the one row of `predictions`, with its most likely classes."""
    probabilities = predictions.probabilities[0].tolist()
    ranking = sorted(zip(probabilities, predictions.classes, strict=True), reverse=True)
    body = ClassificationResult.from_predictions(predictions).to_dict()
    body["guesses"] = [
        {"label": label, "probability": probability} for probability, label in ranking[:TOP_K]
    ]
    return body
