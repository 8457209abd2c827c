"""The server's threads: a header reader, a decoder for each size class, and an inference worker.

Each thread holds one upload at a time, which bounds memory, and a small image never queues behind
the decoding of a large one.
"""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect

from plantmodels.common.memory import trim_heap
from plantmodels.data.decoding.decoder import UnreadableImageError, open_image

Result = TypeVar("Result")
DisconnectCheck = Callable[[], Awaitable[bool]]


class SizeClass(NamedTuple):
    """The limits of the uploads that share one decoder thread."""

    max_bytes: float
    max_pixels: float


SIZE_CLASSES = (
    SizeClass(2 * 2**20, 4e6),  # downscaled images
    SizeClass(12 * 2**20, 25e6),  # full-resolution phone images
    SizeClass(math.inf, math.inf),
)


class SerialWorker:
    """One thread that runs operations in FIFO order."""

    def __init__(self) -> None:
        # Always the same thread, since each one gets its own malloc arena and OpenMP pool.
        self._executor = ThreadPoolExecutor(1)
        self._lock = asyncio.Lock()

    async def run(
        self, operation: Callable[[], Result], is_disconnected: DisconnectCheck
    ) -> Result:
        """Return the result of `operation`, or raise `ClientDisconnect` without starting it."""
        async with self._lock:
            if await is_disconnected():
                raise ClientDisconnect
            return await asyncio.wrap_future(self._executor.submit(operation))


class DecoderPool:
    """One decoder thread for each of `SIZE_CLASSES`."""

    def __init__(self) -> None:
        self._header_reader = SerialWorker()
        self._decoders = {size_class: SerialWorker() for size_class in SIZE_CLASSES}

    async def decode_upload(
        self, file: IO[bytes], decode: Callable[[bytes], Result], is_disconnected: DisconnectCheck
    ) -> Result:
        """Call `decode` with the bytes of `file`, on the thread of its size class."""
        read_header = partial(_call_without_traceback, partial(select_size_class, file))
        size_class = await self._header_reader.run(read_header, is_disconnected)

        def decode_file() -> Result:
            try:
                return _call_without_traceback(lambda: decode(_read_file(file)))
            finally:
                if size_class != SIZE_CLASSES[0]:
                    trim_heap()

        return await self._decoders[size_class].run(decode_file, is_disconnected)


def _call_without_traceback(function: Callable[[], Result]) -> Result:
    """Call `function`, and replace an `UnreadableImageError` by one with only its message.

    The original's frames hold the full-size image, and a future would keep them in a reference
    cycle until the garbage collector next runs.
    """
    try:
        return function()
    except UnreadableImageError as error:
        message = str(error)
    raise UnreadableImageError(message)


def select_size_class(file: IO[bytes]) -> SizeClass:
    """Return the smallest size class that fits, or raise `UnreadableImageError`."""
    byte_count = file.seek(0, os.SEEK_END)
    candidates = [size_class for size_class in SIZE_CLASSES if byte_count <= size_class.max_bytes]
    if len(candidates) == 1:
        return candidates[0]
    pixel_count = math.prod(open_image(_read_file(file)).size)
    return next(size_class for size_class in candidates if pixel_count <= size_class.max_pixels)


def _read_file(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()
