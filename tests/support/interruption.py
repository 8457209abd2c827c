"""Interrupt a command that runs in this process, as Ctrl-C does."""

import signal
import threading
from contextlib import contextmanager


@contextmanager
def interrupt_when(predicate, interval_seconds=0.02):
    """Send SIGINT to the main thread once `predicate()` is true, if the block is still running."""
    has_block_ended = threading.Event()

    def poll_predicate():
        while not has_block_ended.wait(interval_seconds):
            if predicate():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                return

    # A shell starts a background job with SIGINT ignored.
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = threading.Thread(target=poll_predicate, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_block_ended.set()
        watcher.join()
        signal.signal(signal.SIGINT, original_handler)
