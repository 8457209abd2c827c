"""List the keys, columns and file names that a flow has stored, without their values.

The same functions produced `stored-keys.json` from the workspaces of commit 7e87027.
"""

import csv
import json
import re
from collections import defaultdict

import yaml
from mlflow import MlflowClient

CLASS_NAME_PATTERN = re.compile(r"synthetic_[a-z_]+")
BUNDLED_CODE_PREFIX = "model/code/"
RESULT_DIRECTORIES = {"sweep": "sweep-results", "study": "study-results"}


def read_flow_keys(workspace_root, flow_name):
    """Return the keys that the latest `flow_name` flow stored, as a set for each location.

    A location is named like `confirm run: metrics`. Runs of one stage are merged.
    """
    uri = f"sqlite:///{workspace_root}/.plantlab/mlflow/mlflow.db"
    client = MlflowClient(uri, uri)
    experiment = client.get_experiment_by_name(workspace_root.name)
    runs = client.search_runs([experiment.experiment_id])  # newest first
    parent = next(
        run
        for run in runs
        if run.data.tags["stage"] == flow_name and "mlflow.parentRunId" not in run.data.tags
    )
    parent_id = parent.info.run_id
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent_id]

    keys = defaultdict(set)
    add_run_keys(keys, "parent run", parent, workspace_root)
    for child in children:
        add_run_keys(keys, f"{child.data.tags['stage']} run", child, workspace_root)
        for model_version in client.search_model_versions(f"run_id = '{child.info.run_id}'"):
            keys["model version: tags"] |= set(model_version.tags)
    if flow_name == "sweep":
        keys["experiment: tags"] = {key.replace(parent_id[:8], "<id>") for key in experiment.tags}
    if flow_name in RESULT_DIRECTORIES:
        for path in (workspace_root / RESULT_DIRECTORIES[flow_name]).rglob("*"):
            if path.suffix in (".csv", ".json"):
                keys[f"file: {path.relative_to(workspace_root)}"] = read_file_keys(path)
    return dict(keys)


def add_run_keys(keys, run_kind, run, workspace_root):
    keys[f"{run_kind}: params"] |= set(run.data.params)
    keys[f"{run_kind}: tags"] |= set(run.data.tags)
    keys[f"{run_kind}: metrics"] |= set(map(normalize_class_names, run.data.metrics))
    directory = workspace_root / ".plantlab/mlflow/artifacts" / run.info.run_id / "artifacts"
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix()
        if path.is_file() and not name.startswith(BUNDLED_CODE_PREFIX):
            keys[f"{run_kind}: artifacts"].add(name)
            if path.suffix in (".json", ".yaml"):
                keys[f"{run_kind}: artifact {name}"] |= read_file_keys(path)


def read_file_keys(path):
    """Return the columns of a CSV file, or the key paths of a JSON or YAML file."""
    text = path.read_text("utf-8")
    if path.suffix == ".csv":
        return set(next(csv.reader(text.splitlines())))
    return list_key_paths(json.loads(text) if path.suffix == ".json" else yaml.safe_load(text))


def list_key_paths(document, prefix=""):
    """Return the path of each leaf in nested dictionaries, such as `by_class > <class> > f1`."""
    if not isinstance(document, dict) or not document:
        return {prefix}
    paths = set()
    for key, value in document.items():
        name = normalize_class_names(key)
        paths |= list_key_paths(value, f"{prefix} > {name}" if prefix else name)
    return paths


def normalize_class_names(key):
    return CLASS_NAME_PATTERN.sub("<class>", key)
