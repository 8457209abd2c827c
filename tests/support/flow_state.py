"""Read the state that flows store in a workspace and in MLflow."""

import json
from contextlib import suppress


def list_flow_directories(workspace_root):
    """Return the state directory of each unfinished flow, oldest first."""
    directories = sorted((workspace_root / ".plantlab" / "flows").glob("*-*"))
    return [directory for directory in directories if not is_finished_sweep(directory)]


def is_finished_sweep(flow_directory):
    with suppress(FileNotFoundError):
        return bool(json.loads((flow_directory / "flow.json").read_text()).get("finish_time"))
    return False


def load_run_states(workspace_root):
    """Return the `run` entries of the latest unfinished flow, by the name of `get_run_name`."""
    run_states = {}
    for flow_directory in list_flow_directories(workspace_root)[-1:]:
        for path in flow_directory.glob("runs/*.json"):
            with suppress(FileNotFoundError):  # the flow removes its state when it ends
                state = json.loads(path.read_text())
                run_states[get_run_name(state, path)] = state["run"] | {"file_stem": path.stem}
    return run_states


def get_run_name(state, path):
    """Return a name such as `ea-hfa` for a single run, or `ea-hfa-3` for a trial.

    A finalist is `ea-hfa-3-finalist`, which is unique in a sweep with one seed. A study's run, and
    any run in state format 1, has the stem of its file.
    """
    network = state["network"]
    trial_name = f"{network}-{state['config']['number']}"
    if path.stem.startswith(network):
        return path.stem
    names = {"single": network, "search": trial_name, "confirm": f"{trial_name}-finalist"}
    return names.get(state["stage"], path.stem)


def get_state_name(mlflow_run):
    """Return the key that `load_run_states` has for `mlflow_run`, in a sweep whose seed is 1."""
    return mlflow_run.info.run_name.replace(" #", "-").replace(" seed 1", "-finalist")


def count_epochs(workspace_root, run_name):
    """Return how many epochs the latest unfinished flow has stored for `run_name`."""
    run_state = load_run_states(workspace_root).get(run_name)
    return len(run_state["history"]) if run_state else 0


def load_last_poll(workspace_root):
    return json.loads((workspace_root / ".plantlab" / "retraining" / "poll.json").read_text())


def get_metric_curve(mlflow_client, run_id, metric="val_loss"):
    """Return the (step, value) pairs of `metric` in step order."""
    points = mlflow_client.get_metric_history(run_id, metric)
    return sorted((point.step, point.value) for point in points)


def list_logged_steps(mlflow_client, run_id, metric="val_loss"):
    return [step for step, _ in get_metric_curve(mlflow_client, run_id, metric)]
