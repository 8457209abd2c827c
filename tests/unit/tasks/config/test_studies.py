import re

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.config.loader import load_settings
from tasks.config.studies import load_study, load_study_definitions

SEEDED_STUDY = (
    "{custom: {seeds: [1, 2], overlay: random-7-1-2, variants: {a: , 2: {lr: 0.5, epochs: 2}}}}"
)


@pytest.fixture
def write_studies(params_path, tmp_path):
    """A function that writes `params.yaml` with another `studies` section, and returns its path."""

    def write_params(studies_yaml):
        section_pattern = r"(?s)\nstudies:.*?(?=\npresets:)"
        text = re.sub(section_pattern, f"\nstudies: {studies_yaml}\n", params_path.read_text())
        (tmp_path / "params.yaml").write_text(text)
        return tmp_path / "params.yaml"

    return write_params


def load_training_configs(params_path, study_name, preset=None, overrides=()):
    run_configs = load_study(params_path, study_name, preset, overrides).settings.run_configs
    return {variant: config.training for variant, config in run_configs.items()}


def test_pretrained_baseline_inherits_all_but_the_learning_rates(params_path):
    configs = load_training_configs(params_path, "ea-hfa")
    reference = configs["EA-HFA"]
    baseline = configs["VGG19"]
    assert (baseline.epochs, baseline.image_size, baseline.zoom) == (reference.epochs, 160, 1)
    assert (baseline.lr, baseline.backbone_lr_scale) == (0.001, 0.3)
    assert reference.lr == 0.003


@pytest.mark.parametrize("preset", ["default", "large"])
def test_untrained_baseline_inherits_the_learning_rate_if_normalized(params_path, preset):
    configs = load_training_configs(params_path, "pltransformer", preset)
    different_rates = {name: config.lr for name, config in configs.items() if config.lr != 0.006}
    assert different_rates == {"AlexNet": 0.001, "VGG11": 0.001}


def test_pretrained_baseline_ignores_the_rate_of_an_untrained_network(write_studies):
    variants = "{reference: {}, baseline: {network: resnet18}}"
    path = write_studies(f"{{custom: {{network: pltransformer, variants: {variants}}}}}")
    configs = load_training_configs(path, "custom")
    assert (configs["reference"].lr, configs["baseline"].lr) == (0.006, 0.001)


def test_baseline_override_keeps_the_other_inherited_values(params_path):
    overrides = ["networks.vgg19.tv_in1k.micro_batch=8"]
    configs = load_study(params_path, "ea-hfa", "paper", overrides).settings.run_configs
    assert configs["VGG19"].training == configs["EA-HFA"].apply_overrides(micro_batch=8).training


def test_paper_preset_gives_every_published_variant_the_same_training(params_path):
    paper_configs = load_settings(params_path, "paper").run_configs
    definitions = load_study_definitions(params_path)
    published_names = [name for name, definition in definitions.items() if definition.published]
    assert published_names
    for name in published_names:
        configs = load_training_configs(params_path, name, "paper")
        assert set(configs.values()) == {paper_configs[definitions[name].network].training}
        for accuracy_by_variant in definitions[name].published.values():
            assert accuracy_by_variant.keys() == configs.keys()


def test_study_runs_each_seed_under_its_overlay(write_studies):
    runs = load_study(write_studies(SEEDED_STUDY), "Custom", None, ()).runs_by_variant["a"]
    assert [run.config.training.seed for run in runs] == [1, 2]
    assert {run.overlay for run in runs} == {"random-7-1-2"}


def test_variant_duration_disables_min_steps(write_studies):
    assert load_training_configs(write_studies(SEEDED_STUDY), "custom")["2"].min_steps == 0


def test_overrides_replace_study_values_but_not_variant_values(write_studies):
    overrides = ["sweep.seeds=[7]", "data.overlay=none", "train.lr=0.1"]
    study = load_study(write_studies(SEEDED_STUDY), "custom", None, overrides)
    (plain_run,) = study.runs_by_variant["a"]
    (customized_run,) = study.runs_by_variant["2"]
    assert (plain_run.config.training.seed, plain_run.overlay) == (7, "")
    assert plain_run.config.training.lr == 0.1
    assert customized_run.config.training.lr == 0.5


def test_study_accepts_a_domain_overlay(write_studies):
    path = write_studies("{custom: {overlay: only-lab, variants: {a: }}}")
    assert load_study(path, "custom", None, ()).runs_by_variant["a"][0].overlay == "only-lab"


def test_params_override_part_of_a_built_in_study(write_studies):
    study = load_study(write_studies("{leakage: {seeds: [5]}}"), "leakage", None, ())
    run_counts = {variant: len(runs) for variant, runs in study.runs_by_variant.items()}
    assert run_counts == {"By leaf": 1, "At random": 1}


@pytest.mark.parametrize(
    ("studies_yaml", "expected_pattern"),
    [
        ("{custom: {variants: {a: {alpah: 1}}}}", "custom.variants.a.alpah'; did you mean 'alpha'"),
        ("{custom: {variants: {a: {seed: 1}}}}", "unknown key 'studies.custom.variants.a.seed'"),
        ("{custom: {variants: {a: {overlay: random}}}}", "overlay.* 'random'"),
        ("{custom: {variants: {a: {lr: -1}}}}", r"variants.a, (train\.)?lr.* must be"),
        ("{custom: {variants: {a: 3}}}", "variants.a"),
        ("{custom: {variants: [a]}}", "must hold keys"),
        ("{custom: {}}", "variants is empty"),
        ("{custom: {fold: 5, variants: {a: }}}", "did you mean 'folds'"),
        ("{custom: {folds: 1, variants: {a: }}}", "folds must be from 3 to 10, not 1"),
        ("{custom: {folds: 3, overlay: supplied, variants: {a: }}}", "the supplied overlay"),
        ("{custom: {seeds: [], variants: {a: }}}", "seeds must list"),
        ("{../custom: {variants: {a: }}}", "not '../custom'"),
        ("{customs: {variants: {a: }}}", "did you mean 'customs'"),
    ],
)
def test_invalid_study_is_rejected(write_studies, studies_yaml, expected_pattern):
    with pytest.raises(PlantlabError, match=expected_pattern):
        load_study(write_studies(studies_yaml), "custom", None, ())


def test_built_in_studies_share_only_identical_runs(params_path):
    def get_run_identities(study_name, variant):
        runs = load_study(params_path, study_name, None, ()).runs_by_variant[variant]
        return {(run.config, run.overlay) for run in runs}

    reference_runs = get_run_identities("ea-hfa", "EA-HFA")
    assert len(reference_runs) == 3
    assert get_run_identities("ea-hfa-components", "EA-HFA") == reference_runs
    assert get_run_identities("leakage", "At random") == reference_runs
    assert get_run_identities("leakage", "By leaf").isdisjoint(reference_runs)
    assert get_run_identities("ea-hfa-strategies", "T = 1").isdisjoint(reference_runs)


def test_significance_study_adds_two_seeds_to_the_runs_of_table_3(params_path):
    study = load_study(params_path, "pltransformer-significance", "paper", ())
    table_study = load_study(params_path, "pltransformer", "paper", ())
    for variant in ("PLTransformer", "Swin-T"):
        runs = study.runs_by_variant[variant]
        assert len(set(runs)) == 5
        assert runs[:3] == table_study.runs_by_variant[variant]
