import threading
from contextlib import closing
from functools import partial

from tasks.common import retry_queue


def test_queue_retries_through_an_outage_and_keeps_the_newest_operation_of_a_key(monkeypatch):
    monkeypatch.setattr(retry_queue, "RETRY_DELAY_SECONDS", 0.01)
    sent_values = []
    is_service_up = threading.Event()

    def send_value(value):
        if not is_service_up.is_set():
            raise ConnectionError
        sent_values.append(value)

    with closing(retry_queue.RetryQueue()) as queue:
        for key, value in (("a", 1), ("b", 2), ("a", 3)):
            queue.put(key, partial(send_value, value))
        assert not queue.wait_until_empty(0.2)
        is_service_up.set()
        assert queue.wait_until_empty(30)

    assert sorted(sent_values) == [2, 3]
