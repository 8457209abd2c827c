"""A lab champion that is retrained on twelve batches of field images, for tests and benchmarks.

Images are Gaussian feature vectors, and models are nearest-mean classifiers fitted to the given
labels. Learning curves, correlated errors and the damage of wrong labels thus follow from the data.
True accuracies are measured on a separate population.
"""

import string
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.batch_audit import BatchSample, select_batch_sample
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.gate import evaluate_challenger
from plantmodels.inference.predictions import Predictions

CLASSES = list("abcdefgh")
CLASS_FREQUENCIES = np.array([22, 18, 15, 12, 10, 9, 8, 6]) / 100
BATCH_COUNT = 12
FEATURE_COUNT = 48
POPULATION_SIZE = 4000
LAB_GATE_SIZE = 480
TRAIN_FRACTION = 0.65
GATE_FRACTION = 0.15
CLASS_SEPARATIONS = {"lab": 3.9, "field": 2.1}  # the norm of a class mean, in units of the noise
GROUP_VARIANCE_FRACTION = 0.7  # of the noise, shared by the images of a leaf
SITE_SHIFT = 0.3  # the standard deviation of an offset that a batch's images share
LAB_WEIGHT = 4  # in field images per class: how strongly the lab weights persist in a field model
LAB_TRAINING_NOISE = 0.25  # the relative norm of the weights' variation between runs
WORSE_MARGIN = 0.08

RULES = ("significance", "expected loss")
REGRESSIONS = ("field", "lab", "one class")
LABEL_ERRORS = ("off by one", "random", "half random", "one pair swapped")


@dataclass(frozen=True)
class Scenario:
    """The batches that arrive, and how a model learns from them."""

    first_batch_size: int
    batch_size: int
    max_group_size: int = 3
    lab_similarity: float = 0.3  # the cosine between a class's lab and field means
    training_noise: float = 0.25  # as LAB_TRAINING_NOISE, for the field weights
    plateau_batch_count: int = BATCH_COUNT  # later batches do not improve a model
    class_concentration: float = 100  # a low value gives each batch a few dominant classes


SCENARIOS = {
    "50, then 50": Scenario(50, 50),
    "200, then 50": Scenario(200, 50),
    "570, then 100": Scenario(570, 100),
    "200, then 200": Scenario(200, 200),
    "plateau": Scenario(200, 50, plateau_batch_count=2),
    "skewed batches": Scenario(100, 100, class_concentration=4),
    "unstable training": Scenario(100, 100, training_noise=0.6),
}


@dataclass(frozen=True)
class Images:
    """Feature vectors of one domain, with class indices as `labels`."""

    name: str  # the split, followed by the index of the batch
    domain: str
    features: np.ndarray
    labels: np.ndarray
    group_indices: np.ndarray

    @cached_property
    def records(self):
        pairs = enumerate(zip(self.labels, self.group_indices, strict=True))
        return [
            ImageRecord(
                f"{self.name}-{index}",
                origin="",
                path="",
                label=CLASSES[label],
                domain=self.domain,
                group=f"{self.name}-{group}",
                split=self.name.rstrip(string.digits),
            )
            for index, (label, group) in pairs
        ]


@dataclass(frozen=True)
class Batch:
    """The images of one upload, by split."""

    train: Images
    gate: Images


@dataclass(frozen=True, eq=False)
class Model:
    """Weights of shape (classes, features) by domain, and a bias on the field logits."""

    weights: dict[str, np.ndarray]
    batch_count: int  # the batches that it was trained on
    field_bias: np.ndarray = field(default_factory=lambda: np.zeros(len(CLASSES)))

    def compute_logits(self, images):
        logits = images.features @ self.weights[images.domain].T
        return logits + self.field_bias if images.domain == "field" else logits

    def compute_accuracy(self, images):
        return float(np.mean(self.compute_logits(images).argmax(axis=1) == images.labels))

    def predict_images(self, image_sets):
        logits = np.concatenate([self.compute_logits(images) for images in image_sets])
        # Every image is out of distribution, which disables the check for confident contradictions.
        return Predictions(CLASSES, softmax(logits, axis=1), np.full(len(logits), 2.0))


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sample_directions(rng):
    return normalize_rows(rng.normal(size=(len(CLASSES), FEATURE_COUNT)))


class RetrainingSimulation:
    """One sequence of batches and challengers. Each rule in `RULES` keeps its own champion."""

    def __init__(self, scenario, seed):
        self.scenario = scenario
        self.rng = np.random.default_rng(seed)
        lab_means = sample_directions(self.rng)
        similarity = scenario.lab_similarity
        field_means = similarity * lab_means
        field_means += np.sqrt(1 - similarity**2) * sample_directions(self.rng)
        self.class_means = {"lab": lab_means, "field": normalize_rows(field_means)}
        self.populations = {
            domain: self._sample_images("population", domain, np.arange(POPULATION_SIZE))
            for domain in self.class_means
        }
        self.lab_gate = self._sample_images("gate", "lab", np.arange(LAB_GATE_SIZE) // 4)
        self._accuracy_cache = {}
        self.batches = []
        self.challengers = [self.train_model([])]
        self.champions = {rule: [self.challengers[0]] for rule in RULES}  # after each batch

    def add_batch(self):
        """Add a batch with correct labels, and train the next challenger."""
        scenario = self.scenario
        size = scenario.batch_size if self.batches else scenario.first_batch_size
        frequencies = self.rng.dirichlet(scenario.class_concentration * CLASS_FREQUENCIES)
        offset = SITE_SHIFT * self.rng.normal(size=FEATURE_COUNT)
        # Group sizes do not depend on the seed, so that sequences share their bootstrap weights.
        size_rng = np.random.default_rng(len(self.batches))

        def sample_split(split, fraction):
            group_sizes = size_rng.integers(1, scenario.max_group_size + 1, size)
            group_indices = np.repeat(np.arange(size), group_sizes)[: round(fraction * size)]
            name = f"{split}{len(self.batches)}"
            return self._sample_images(name, "field", group_indices, frequencies, offset)

        batch = Batch(sample_split("train", TRAIN_FRACTION), sample_split("gate", GATE_FRACTION))
        self.batches.append(batch)
        self.challengers.append(self.train_model(self.batches))

    def train_model(self, batches):
        """Fit the class means of `batches`, and add the variation between training runs."""
        lab_means = self.class_means["lab"]
        sums = LAB_WEIGHT * CLASS_SEPARATIONS["field"] * lab_means
        for batch in batches[: self.scenario.plateau_batch_count]:
            np.add.at(sums, batch.train.labels, batch.train.features)
        weights = {
            "lab": self._add_noise(lab_means, LAB_TRAINING_NOISE),
            "field": self._add_noise(normalize_rows(sums), self.scenario.training_noise),
        }
        return Model(weights, len(batches))

    def get_accuracies(self, model):
        """Return the true lab and field accuracies of `model`."""
        if model not in self._accuracy_cache:
            populations = self.populations.values()
            self._accuracy_cache[model] = [model.compute_accuracy(images) for images in populations]
        return self._accuracy_cache[model]

    def degrade_model(self, model, champion, regression):
        """Return `model` with a true accuracy `WORSE_MARGIN` below `champion`'s in one domain.

        Returns None if `regression` cannot give that accuracy.
        """
        domain = "lab" if regression == "lab" else "field"
        directions = sample_directions(self.rng)
        is_suppressed = np.arange(len(CLASSES)) == 0

        def degrade(strength):
            if regression == "one class":
                return replace(model, field_bias=-strength * is_suppressed)
            weights = normalize_rows(model.weights[domain] + strength * directions)
            return replace(model, weights=model.weights | {domain: weights})

        population = self.populations[domain]
        target_accuracy = champion.compute_accuracy(population) - WORSE_MARGIN
        low, high = 0, 6
        for _ in range(9):
            middle = (low + high) / 2
            if degrade(middle).compute_accuracy(population) > target_accuracy:
                low = middle
            else:
                high = middle
        degraded = degrade(high)
        error = abs(degraded.compute_accuracy(population) - target_accuracy)
        return degraded if error < 0.005 else None

    def mislabel_batch(self, batch, label_error):
        """Return `batch` with wrong labels in its train and gate splits alike."""
        class_count = len(CLASSES)
        permutation = np.roll(np.arange(class_count), 1)
        if label_error == "one pair swapped":
            pair = self.rng.choice(class_count, 2, replace=False, p=CLASS_FREQUENCIES)
            permutation = np.arange(class_count)
            permutation[pair] = pair[::-1]

        def mislabel(images):
            if "random" not in label_error:
                return replace(images, labels=permutation[images.labels])
            group_count = images.group_indices.max() + 1
            labels = self.rng.integers(class_count, size=group_count)[images.group_indices]
            if label_error == "half random":
                is_kept = (self.rng.random(group_count) < 0.5)[images.group_indices]
                labels = np.where(is_kept, images.labels, labels)
            return replace(images, labels=labels)

        return Batch(mislabel(batch.train), mislabel(batch.gate))

    def run_gate(self, rule, challenger, incumbent, batches):
        """Return the decision. The rule "significance" sees only the gate split."""
        gate_sets = [self.lab_gate, *(batch.gate for batch in batches)]
        new_batches = batches[incumbent.batch_count :]
        hashes_by_batch = {
            batch.gate.name: {record.sha256 for record in batch.train.records + batch.gate.records}
            for batch in new_batches
        }
        batch_sample = None
        if rule == "expected loss":
            train_sets = [batch.train for batch in new_batches]
            records = [record for images in train_sets for record in images.records]
            index_by_hash = {record.sha256: index for index, record in enumerate(records)}
            sample = select_batch_sample(records, hashes_by_batch)
            indices = np.array([index_by_hash[record.sha256] for record in sample])
            batch_sample = BatchSample(
                sample, incumbent.predict_images(train_sets).select_rows(indices)
            )
        return evaluate_challenger(
            [record for images in gate_sets for record in images.records],
            challenger.predict_images(gate_sets),
            incumbent.predict_images(gate_sets),
            GateConfig(),
            hashes_by_batch,
            batch_sample=batch_sample,
            require_significance=rule == "significance",
        )

    def _add_noise(self, weights, relative_norm):
        return normalize_rows(weights + relative_norm * sample_directions(self.rng))

    def _sample_images(self, name, domain, group_indices, frequencies=CLASS_FREQUENCIES, offset=0):
        group_count = group_indices.max() + 1
        labels = self.rng.choice(len(CLASSES), group_count, p=frequencies)[group_indices]
        group_noise = self.rng.normal(size=(group_count, FEATURE_COUNT))[group_indices]
        image_noise = self.rng.normal(size=group_noise.shape)
        features = CLASS_SEPARATIONS[domain] * self.class_means[domain][labels] + offset
        features += np.sqrt(GROUP_VARIANCE_FRACTION) * group_noise
        features += np.sqrt(1 - GROUP_VARIANCE_FRACTION) * image_noise
        return Images(name, domain, features, labels, group_indices)


def simulate_retraining(scenario, seeds, rules=RULES, regressions=(), label_errors=()):
    """Return lists of observations by `(rule, measure)`, with one entry per batch and seed.

    The measures "field regret" and "mean regret" are the true accuracy of the best challenger so
    far minus the champion's, and "false alarm" is whether a correct batch was called suspect.
    After each batch, the gate also decides on one of `regressions` and one of `label_errors`, in
    rotation. Those measures are whether it promoted, and do not change the champion.
    """
    simulations = [RetrainingSimulation(scenario, seed) for seed in seeds]
    observations = defaultdict(list)
    for batch_index in range(BATCH_COUNT):
        for seed, simulation in zip(seeds, simulations, strict=True):
            simulation.add_batch()
            for rule in rules:
                measures = _challenge_champion(simulation, rule)
                if regressions:
                    regression = regressions[(seed + batch_index) % len(regressions)]
                    measures |= _challenge_with_regression(simulation, rule, regression)
                if label_errors:
                    label_error = label_errors[(seed + batch_index) % len(label_errors)]
                    measures |= _challenge_with_label_error(simulation, rule, label_error)
                for measure, value in measures.items():
                    observations[rule, measure].append(value)
    return observations


def _challenge_champion(simulation, rule):
    champions = simulation.champions[rule]
    challenger = simulation.challengers[-1]
    decision = simulation.run_gate(rule, challenger, champions[-1], simulation.batches)
    champions.append(challenger if decision.should_promote else champions[-1])
    accuracies = np.array([simulation.get_accuracies(model) for model in simulation.challengers])
    champion_accuracies = simulation.get_accuracies(champions[-1])
    return {
        "field regret": accuracies[:, 1].max() - champion_accuracies[1],
        "mean regret": accuracies.mean(axis=1).max() - np.mean(champion_accuracies),
        "false alarm": bool(decision.suspect_batch),
    }


def _challenge_with_regression(simulation, rule, regression):
    incumbent = simulation.champions[rule][-2]
    challenger = simulation.degrade_model(simulation.challengers[-1], incumbent, regression)
    if challenger is None:
        return {}
    decision = simulation.run_gate(rule, challenger, incumbent, simulation.batches)
    return {f"worse in {regression}": decision.should_promote}


def _challenge_with_label_error(simulation, rule, label_error):
    """Mislabel the latest batch or, a third of the time, the one before it, which has remained."""
    batches = list(simulation.batches)
    wrong_index = len(batches) - (2 if len(batches) % 3 == 0 else 1)
    batches[wrong_index] = simulation.mislabel_batch(batches[wrong_index], label_error)
    incumbent = simulation.champions[rule][wrong_index]
    challenger = simulation.train_model(batches)
    is_promoted = simulation.run_gate(rule, challenger, incumbent, batches).should_promote
    gain = simulation.get_accuracies(challenger)[1] - simulation.get_accuracies(incumbent)[1]
    champion_kind = "field" if incumbent.batch_count else "lab"
    return {
        f"{label_error}, {champion_kind} champion": is_promoted,
        f"{label_error}, less accurate": is_promoted and gain < 0,
    }
