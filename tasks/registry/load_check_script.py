"""The program that `LoadCheckProcess` runs: load registered versions as a user would.

It reads one JSON request from standard input, and prints each model's labels as JSON. It imports
nothing from plantlab, so the models run on their bundled code.
"""

import base64
import gc
import json
import os
import sys


def main() -> None:
    """Import the slow libraries, then serve the request."""
    gc.disable()  # with `os._exit` below, this saves a third of the process's time
    sys.modules["plantmodels"] = None  # type: ignore[assignment]  # importing it now fails
    import mlflow.pyfunc
    import mlflow.store.model_registry.sqlalchemy_store
    import mlflow.store.tracking.sqlalchemy_store
    import pandas as pd
    import timm  # noqa: F401

    request_text = sys.stdin.read()
    if not request_text:  # the parent process has died
        return
    request = json.loads(request_text)
    if request["has_custom_network"]:  # the user's code may import `Network`
        del sys.modules["plantmodels"]
    os.environ["MLFLOW_TRACKING_URI"] = request["tracking_uri"]
    labels_by_model = []
    for model_uri, encoded_images in request["images_by_model_uri"].items():
        # The warnings compare the requirements with this environment, which wrote them.
        model = mlflow.pyfunc.load_model(model_uri, suppress_warnings=True)
        images = [base64.b64decode(encoded_image) for encoded_image in encoded_images]
        predictions = model.predict(pd.DataFrame({"image": images}))
        labels_by_model.append(list(predictions["label"]))
    print(json.dumps(labels_by_model), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)
