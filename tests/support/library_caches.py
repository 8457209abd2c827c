"""Memoize pure functions that are called again for each client or command.

A command calls each only a few times, but a test process runs hundreds of commands.
"""

from copy import deepcopy
from functools import cache


@cache
def cache_botocore_models():
    """Parse each service model once. Every DVC command on S3 creates several sessions."""
    from botocore.loaders import JSONFileLoader

    JSONFileLoader.load_file = staticmethod(cache(JSONFileLoader().load_file))


@cache
def cache_dvc_yaml():
    """Parse each distinct YAML text once, unless DVC parses it in order to rewrite it."""
    from dvc.utils import serialize

    parse_yaml = serialize.parse_yaml
    values_by_text = {}

    def parse_cached_yaml(text, path, typ="safe"):
        if typ != "safe":
            return parse_yaml(text, path, typ)
        if text not in values_by_text:
            values_by_text[text] = parse_yaml(text, path)
        return deepcopy(values_by_text[text])

    serialize.parse_yaml = parse_cached_yaml
    serialize._yaml.parse_yaml = parse_cached_yaml


@cache
def cache_keypoints():
    """Detect each distinct image's keypoints once. Many tests add the same synthetic images."""
    from plantmodels.data.deduplication import signatures

    detect_keypoints = signatures._detect_keypoints
    keypoints_by_image = {}

    def detect_cached_keypoints(grayscale):
        key = grayscale.shape, grayscale.tobytes()
        if key not in keypoints_by_image:
            keypoints_by_image[key] = detect_keypoints(grayscale)
        return keypoints_by_image[key]

    signatures._detect_keypoints = detect_cached_keypoints


@cache
def cache_mlflow_schema_revision():
    """Load MLflow's migration scripts once. Each database is still checked against the latest."""
    from mlflow.store.db import utils

    utils._get_latest_schema_revision = cache(utils._get_latest_schema_revision)
