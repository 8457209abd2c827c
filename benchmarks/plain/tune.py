"""A sweep as in Ray Tune's guide: ASHA, Optuna, its MLflow callback, and ImageFolder in each trial.

The arguments are the split directory, a workspace, a preset and overrides. For each network, it
prints the winner's validation macro F1, the seconds from the first trial's start to the last one's
end, and the seconds that all trials would take without ASHA.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from benchmarks.plain.loop import PlainTrainer
from benchmarks.settings import load_adapted_settings
from plantmodels.config import RunConfig
from tasks.config.search_space import Range, SearchSpace
from tasks.execution.cluster import connect_to_ray  # disables Ray's outbound connections


def run_trial(
    config: dict[str, Any], base_config: RunConfig, search_space: SearchSpace, split_directory: Path
) -> None:
    """Train with Tune's sample `config`, in which a categorical value is an index."""
    hyperparameters = {}
    for name, value in config.items():
        options = search_space[name]
        hyperparameters[name] = value if isinstance(options, Range) else options[value]
    cpu_count = int(ray.get_runtime_context().get_assigned_resources()["CPU"])
    trainer = PlainTrainer(
        base_config.apply_overrides(**hyperparameters), split_directory / "train", cpu_count
    )
    start_time = time.monotonic()
    for epoch, metrics in enumerate(trainer.fit(split_directory / "val"), start=1):
        metrics["epoch_seconds"] = (time.monotonic() - start_time) / epoch
        with tempfile.TemporaryDirectory() as checkpoint_directory:
            state = (trainer.network.state_dict(), trainer.optimizer.state_dict())
            torch.save(state, f"{checkpoint_directory}/state")
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(checkpoint_directory))


def to_tune_domain(options: Range | tuple[Any, ...]) -> Any:
    """Return Tune's distribution over a range, or over the indices of categorical `options`."""
    if not isinstance(options, Range):
        return tune.choice(list(range(len(options))))
    distribution = tune.loguniform if options.log else tune.uniform
    return distribution(options.low, options.high)


def search_hyperparameters(
    base_config: RunConfig,
    search_space: SearchSpace,
    trial_count: int,
    first_hyperparameters: dict[str, Any],
    split_directory: Path,
    gpus_per_trial: float,
) -> dict[str, float]:
    """Search one network. As in plantlab, the first trial has `first_hyperparameters`."""
    first_point = {}
    for name, options in search_space.items():
        value = first_hyperparameters[name]
        first_point[name] = value if isinstance(options, Range) else options.index(value)
    cluster = ray.cluster_resources()
    worker_count = int(cluster["GPU"] / gpus_per_trial if gpus_per_trial else cluster["CPU"])
    resources = {"cpu": max(1, cluster["CPU"] // worker_count), "gpu": gpus_per_trial}
    trainable = tune.with_parameters(
        run_trial,
        base_config=base_config,
        search_space=search_space,
        split_directory=split_directory,
    )
    max_epochs = base_config.training.epochs
    results = tune.Tuner(
        tune.with_resources(trainable, resources),
        param_space={name: to_tune_domain(options) for name, options in search_space.items()},
        tune_config=tune.TuneConfig(
            metric="macro_f1",
            mode="max",
            scheduler=ASHAScheduler(max_t=max_epochs, grace_period=1, reduction_factor=2),
            search_alg=OptunaSearch(
                points_to_evaluate=[first_point], seed=base_config.training.seed
            ),
            num_samples=trial_count,
            max_concurrent_trials=worker_count,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path.cwd()),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            callbacks=[
                MLflowLoggerCallback("sqlite:///mlflow.db", experiment_name=base_config.network)
            ],
        ),
    ).fit()
    total_epoch_seconds = sum(result.metrics["epoch_seconds"] for result in results)
    end_times = [result.metrics["timestamp"] for result in results]
    start_times = [
        result.metrics["timestamp"] - result.metrics["time_total_s"] for result in results
    ]
    return {
        "f1": results.get_best_result().metrics["macro_f1"],
        "seconds": max(end_times) - min(start_times),
        "full_seconds": total_epoch_seconds * max_epochs / worker_count,
    }


def main(split_directory: str, workspace: str, preset: str, *overrides: str) -> None:
    settings = load_adapted_settings(Path(workspace), preset, overrides)
    results = {}
    with connect_to_ray(Path.cwd()):
        for network, run_config in settings.run_configs.items():
            results[network] = search_hyperparameters(
                run_config,
                settings.search_spaces[network],
                settings.sweep.trials,
                run_config.to_flat_dict() | settings.get_first_trial_hyperparameters(network),
                Path(split_directory),
                settings.sweep.gpus_per_trial or int(torch.cuda.is_available()),
            )
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
