"""Receiving an upload into a temporary file, with timeouts for clients that stall."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_TIMEOUT_SECONDS = 30.0  # between two chunks of a body, and for a request's headers
UPLOAD_TIMEOUT_SECONDS = 600.0  # for a whole body
MAX_BUFFERED_BYTES = 2**20  # a larger body goes to disk, as Starlette does with a form's file
# A form's text fields stay in memory, and are ignored.
MAX_FORM_FIELDS = 64
MAX_FORM_FIELD_BYTES = 2**14


@asynccontextmanager
async def receive_upload(request: Request) -> AsyncIterator[IO[bytes]]:
    """Yield a file with the request's body, or with its form's one file.

    Raises `HTTPException` 408 after a timeout, and `ClientDisconnect` if the client goes away.
    """
    request = _add_timeouts(request)
    with SpooledTemporaryFile(MAX_BUFFERED_BYTES) as body_file:
        if request.headers.get("content-type", "").startswith("multipart/form-data"):
            async with request.form(
                max_files=1, max_fields=MAX_FORM_FIELDS, max_part_size=MAX_FORM_FIELD_BYTES
            ) as form:
                files = [
                    part.file for _, part in form.multi_items() if isinstance(part, UploadFile)
                ]
                yield files[0] if files else body_file
        else:
            await _write_body(request, body_file)
            yield body_file


async def _write_body(request: Request, file: IO[bytes]) -> None:
    buffer = bytearray()  # avoids a write and a thread switch for each chunk
    async for chunk in request.stream():
        buffer += chunk
        if len(buffer) >= MAX_BUFFERED_BYTES:
            await asyncio.to_thread(file.write, buffer)
            buffer.clear()
    file.write(buffer)


def _add_timeouts(request: Request) -> Request:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + UPLOAD_TIMEOUT_SECONDS

    async def receive_message() -> Message:
        try:
            async with asyncio.timeout_at(min(deadline, loop.time() + IDLE_TIMEOUT_SECONDS)):
                return await request.receive()
        except TimeoutError:
            detail = (
                f"The upload stalled for {IDLE_TIMEOUT_SECONDS:g} s, or took more than "
                f"{UPLOAD_TIMEOUT_SECONDS:g} s; send it again."
            )
            headers = {"Connection": "close"}
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail, headers) from None

    return Request(request.scope, receive_message)


class HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection that does not complete a request's headers in time.

    Uvicorn's keep-alive timeout starts only after a response, and any byte cancels it.
    """

    _header_timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        """Start the timeout for the first request's headers."""
        super().connection_made(transport)
        self._start_header_timer()

    def on_response_complete(self) -> None:
        """Restart the timeout, for the next request on this connection."""
        self._header_timer.cancel()
        self._start_header_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the timeout."""
        self._header_timer.cancel()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        self._header_timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
