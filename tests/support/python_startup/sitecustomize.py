"""Python imports this module at start-up in every process that has its directory on PYTHONPATH."""

import gc
import os

gc.set_threshold(50_000)  # as in conftest.py

if "PLANTLAB_TEST_EMULATE_GPUS" in os.environ:
    import gpu_emulation  # noqa: F401

if "PLANTLAB_TEST_FORK_SERVER" in os.environ:
    import fork_client

    fork_client.delegate_to_server(os.environ["PLANTLAB_TEST_FORK_SERVER"])
