"""Compare the winners of cheap search trials with those of trials at full length.

    python -m benchmarks.trial_shortcuts WORKSPACE [--model NAME] [--preset NAME] [--set KEY=VALUE]

A pool of configurations is trained in full, and with each shortcut. Searches are then replayed on
random subsets of the pool, with the real pruning. A search scores what its winner's full run scores
on the gate split. Learning rates range from 0.00001 to 0.1, so most configurations are poor.
"""

import argparse
import logging
import multiprocessing
import random
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import torch

from benchmarks.settings import load_adapted_settings
from plantmodels.common.errors import PlantlabError
from plantmodels.common.hardware import select_device
from plantmodels.config import RunConfig
from plantmodels.evaluation.evaluators import predict_split
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.training.checkpoint import History
from plantmodels.training.data import load_training_data
from plantmodels.training.trainer import Trainer
from tasks.common.workspace import Workspace
from tasks.execution.scheduler import PerNetworkScheduler
from tasks.execution.searcher import NetworkSearcher
from tasks.runs.result import SELECTION_METRIC
from tasks.runs.spec import RunSpec
from tasks.storage.store_selection import open_pixel_cache

WIDE_LR_OVERRIDE = "search.all.lr={low: 0.00001, high: 0.1, log: true}"
TRIALS_PER_SEARCH = 12
SEARCH_COUNT = 200
QUARTER = 0.25
TENTH = 0.1
PROMOTED_COUNT = 4  # the best configurations, whose trials are continued to full length
FULL_LENGTH = "full length"
QUARTER_LENGTH = "a quarter of the steps"


@dataclass(frozen=True)
class Experiment:
    """Trains runs on the latest dataset version of a workspace."""

    workspace: Workspace
    dataset_version: str
    base_config: RunConfig

    def create_trainer(
        self,
        config: RunConfig,
        initial_model: TrainedModel | None = None,
        is_head_only: bool = False,
    ) -> Trainer:
        """Return an untrained run of `config`."""
        cache = open_pixel_cache(self.workspace)
        data = load_training_data(cache, self.dataset_version, config.training)
        return Trainer(config, data, select_device(), initial_model, is_head_only=is_head_only)

    def score_gate(self, model: TrainedModel) -> float:
        """Return the macro F1 of `model` on the gate split."""
        cache = open_pixel_cache(self.workspace)
        manifest = cache.store.load_manifest(self.dataset_version)
        labels = predict_split("gate", model, cache, manifest).labels
        return EvaluationResult(manifest.get_split("gate"), labels).metrics["macro_f1"]

    @cached_property
    def shortcuts(self) -> dict[str, Callable[[RunConfig], Trainer]]:
        """The functions that create a configuration's trial, by name."""
        model = self.base_config.model
        shortcuts = {
            FULL_LENGTH: self.create_trainer,
            QUARTER_LENGTH: lambda config: self.create_trainer(shorten_run(config, QUARTER)),
        }
        if getattr(model, "has_transformer", False):
            shortcuts["a quarter, head only"] = lambda config: self.create_trainer(
                shorten_run(config, QUARTER), is_head_only=True
            )
            return shortcuts
        shortcuts["a quarter, from half-size images"] = lambda config: self.create_trainer(
            shorten_run(config, QUARTER).apply_overrides(start_size=0.5)
        )
        shortcuts["a tenth of the steps"] = lambda config: self.create_trainer(
            shorten_run(config, TENTH)
        )
        if getattr(model, "pretrained", False):
            shortcuts["a tenth, forked from a warm backbone"] = self._create_forked_trainer
        return shortcuts

    @cached_property
    def _warm_backbone_state(self) -> dict[str, torch.Tensor]:
        model = self.create_trainer(shorten_run(self.base_config, TENTH)).fit()
        return model.network.get_submodule("backbone").state_dict()

    def _create_forked_trainer(self, config: RunConfig) -> Trainer:
        trainer = self.create_trainer(shorten_run(config, TENTH))
        trainer.network.get_submodule("backbone").load_state_dict(self._warm_backbone_state)
        return trainer


@dataclass(frozen=True)
class ConfigurationResult:
    """One configuration's trials by shortcut, and its full run's score. A diverged run has none."""

    spec: RunSpec
    histories: dict[str, History]
    gate_score: float


def shorten_run(config: RunConfig, fraction: float) -> RunConfig:
    """Return `config` with `fraction` of its steps."""
    return replace(config, training=config.training.scale_duration(fraction))


@cache
def get_experiment(workspace: Workspace, version: str, base_config: RunConfig) -> Experiment:
    """Return this process's experiment, so that it warms a backbone only once."""
    torch.set_num_threads(1)
    logging.getLogger("timm").setLevel(logging.ERROR)
    return Experiment(workspace, version, base_config)


def try_training(trainer: Trainer) -> TrainedModel | None:
    """Return the trained model, or None if the loss is not finite."""
    try:
        return trainer.fit()
    except PlantlabError:
        return None


def train_configuration(template: RunSpec, root: Path, spec: RunSpec) -> ConfigurationResult:
    """Train `spec` with every shortcut."""
    experiment = get_experiment(Workspace(root), template.dataset_version, template.config)
    histories = {}
    gate_score = 0.0
    for name, create_trainer in experiment.shortcuts.items():
        trainer = create_trainer(spec.config)
        model = try_training(trainer)
        histories[name] = trainer.history if model else []
        if model and name == FULL_LENGTH:
            gate_score = experiment.score_gate(model)
    return ConfigurationResult(spec, histories, gate_score)


def train_from_checkpoint(template: RunSpec, root: Path, spec: RunSpec) -> float:
    """Return the gate score of a quarter-length trial that goes on for the other three quarters."""
    experiment = get_experiment(Workspace(root), template.dataset_version, template.config)
    trial_model = experiment.create_trainer(shorten_run(spec.config, QUARTER)).fit()
    remainder = experiment.create_trainer(shorten_run(spec.config, 1 - QUARTER), trial_model)
    model = try_training(remainder)
    return experiment.score_gate(model) if model else 0.0


def count_pixels(history: History) -> float:
    """Return the number of pixels that a run has trained on, which its CPU time follows."""
    seen_counts = [0, *(epoch["photos_seen"] for epoch in history)]
    return sum(
        (end - start) * epoch["image_size"] ** 2
        for start, end, epoch in zip(seen_counts, seen_counts[1:], history, strict=False)
    )


def replay_search(results: list[ConfigurationResult], shortcut: str) -> tuple[float, float]:
    """Return the gate score of the winner among `results`, and the pixels that were trained on."""
    results = [result for result in results if result.histories[shortcut]]
    epoch_count = len(results[0].histories[shortcut])
    template = replace(
        results[0].spec, config=results[0].spec.config.apply_overrides(epochs=epoch_count)
    )
    scheduler = PerNetworkScheduler([NetworkSearcher(template, {}, {}, max_trials=1)])
    pixel_count = 0.0
    finishers = []
    for result in results:
        history = result.histories[shortcut]
        for index, epoch in enumerate(history, start=1):
            if scheduler.should_stop(result.spec, epoch) and index < epoch_count:
                break
        else:
            finishers.append((history[-1][SELECTION_METRIC], result.gate_score))
        pixel_count += count_pixels(history[:index])
    return max(finishers, key=lambda finisher: finisher[0])[1], pixel_count


def print_table(results: list[ConfigurationResult]) -> None:
    """Print the mean score and cost of the same `SEARCH_COUNT` searches under each shortcut."""
    rng = random.Random(0)
    subsets = [rng.sample(results, TRIALS_PER_SEARCH) for _ in range(SEARCH_COUNT)]
    print("| Trials | Winner's gate macro F1 | Pixels trained on |\n|---|---|---|")
    full_pixel_count = 0.0
    for shortcut in results[0].histories:
        scores, pixel_counts = zip(*(replay_search(s, shortcut) for s in subsets), strict=True)
        full_pixel_count = full_pixel_count or sum(pixel_counts)
        cost = sum(pixel_counts) / full_pixel_count
        print(f"| {shortcut} | {statistics.mean(scores):.1%} | {cost:.0%} |")
    print(f"| a random pick | {statistics.mean(result.gate_score for result in results):.1%} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--model", default="ea-hfa")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--set", dest="overrides", action="append", default=[])
    parser.add_argument("--configurations", type=int, default=24, help="the size of the pool")
    parser.add_argument("--jobs", type=int, default=2, help="runs that train at once")
    options = parser.parse_args()
    if options.configurations < TRIALS_PER_SEARCH:
        parser.error(f"--configurations must be {TRIALS_PER_SEARCH} or more")
    workspace = Workspace(options.workspace.resolve())
    manifest = open_pixel_cache(workspace).store.load_manifest()
    overrides = [WIDE_LR_OVERRIDE, f"sweep.networks={options.model}", *options.overrides]
    settings = load_adapted_settings(workspace.root, options.preset, overrides)
    config = settings.run_configs[options.model]
    template = RunSpec("search", config, manifest.id, has_trial_seeds=True)
    # With twice the trials, the pool lies within the searcher's Latin hypercube.
    searcher = NetworkSearcher(
        template, settings.search_spaces[options.model], {}, 2 * options.configurations
    )
    requests = [searcher.suggest_trial() for _ in range(options.configurations + 1)]
    specs = [request.spec for request in requests[1:] if request]  # without the tuned baseline

    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(partial(train_configuration, template, workspace.root), specs))
        for result in results:
            scores = [
                f"{history[-1][SELECTION_METRIC]:.1%}" if history else "diverged"
                for history in result.histories.values()
            ]
            print(
                f"{result.spec.hyperparameters}: {', '.join(scores)}; gate {result.gate_score:.1%}"
            )
        print_table(results)
        best_results = sorted(
            (result for result in results if result.histories[QUARTER_LENGTH]),
            key=lambda result: -result.histories[QUARTER_LENGTH][-1][SELECTION_METRIC],
        )[:PROMOTED_COUNT]
        promote = partial(train_from_checkpoint, template, workspace.root)
        promoted_scores = pool.map(promote, [result.spec for result in best_results])
        print(
            f"The best {PROMOTED_COUNT} trials score {statistics.mean(promoted_scores):.1%} when "
            "continued from their weights, and "
            f"{statistics.mean(result.gate_score for result in best_results):.1%} when restarted."
        )


if __name__ == "__main__":
    main()
