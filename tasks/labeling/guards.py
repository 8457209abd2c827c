"""Refuse a request that another web page could have sent, and restrict what the page may load."""

from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src 'self' data:; connect-src 'self'; script-src 'self'; "
        "style-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # the address has the token
    "X-Content-Type-Options": "nosniff",
}


class SameOriginMiddleware:
    """Accepts a POST only as JSON, which no form can send, and only from the page's own origin."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(RESPONSE_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        is_post = scope["type"] == "http" and scope["method"] == "POST"
        refusal = _create_refusal(Headers(scope=scope)) if is_post else None
        await (refusal or self._app)(scope, receive, send_with_headers)


def _create_refusal(headers: Headers) -> Response | None:
    own_origin = f"http://{headers.get('host')}"
    origin = headers.get("origin", own_origin)  # a browser always sends it with a POST
    if origin != own_origin:
        message = f"The request comes from {origin}; only {own_origin} may post here."
        return PlainTextResponse(message, HTTPStatus.FORBIDDEN)
    content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type != "application/json":
        message = f"The Content-Type is '{content_type}'; send application/json."
        return PlainTextResponse(message, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
    return None
