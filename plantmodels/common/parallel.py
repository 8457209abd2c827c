"""A thread pool map with bounded memory use."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Capped, since each thread may hold a decoded 48-megapixel image.
DEFAULT_THREAD_COUNT = min(os.cpu_count() or 1, 16)


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int = DEFAULT_THREAD_COUNT,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order.

    Unlike `Executor.map`, it consumes `items` lazily: about two per thread ahead of the caller.
    """
    pending_results: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending_results.append(pool.submit(function, item))
            if len(pending_results) > 2 * thread_count:
                yield pending_results.popleft().result()
        while pending_results:
            yield pending_results.popleft().result()
