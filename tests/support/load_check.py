"""Run a flow's load check in the test process, which has already imported its libraries.

The check's own process spends about 8 CPU seconds on imports. Flows that tests start as
subprocesses, and the tests of the load check itself, use that process.
"""

import base64
import os
from unittest.mock import patch


def predict_in_process(_process, request):
    """Answer `request` as the load-check script does."""
    import mlflow.pyfunc
    import pandas as pd

    labels_by_model = []
    with patch.dict(os.environ, MLFLOW_TRACKING_URI=request["tracking_uri"]):
        for model_uri, encoded_images in request["images_by_model_uri"].items():
            model = mlflow.pyfunc.load_model(model_uri, suppress_warnings=True)
            images = [base64.b64decode(encoded_image) for encoded_image in encoded_images]
            predictions = model.predict(pd.DataFrame({"image": images}))
            labels_by_model.append(list(predictions["label"]))
    return labels_by_model


def patch_load_check_process():
    """Return a context manager in which `LoadCheckProcess` starts no process."""
    return patch.multiple(
        "tasks.registry.load_check.LoadCheckProcess",
        __enter__=lambda process: process,
        send_request=predict_in_process,
    )
