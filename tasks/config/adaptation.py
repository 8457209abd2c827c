"""Resolve the settings that depend on the dataset."""

import logging
from dataclasses import replace

from plantmodels.data.manifest import Manifest
from plantmodels.networks.ea_hfa.auto_transformer import select_transformer
from tasks.config.loader import PREPROCESSING_KEYS
from tasks.config.schema import Settings, parse_duration

logger = logging.getLogger(__name__)


def adapt_to_dataset(
    settings: Settings, manifest: Manifest, is_sweep: bool, budget: str | None
) -> Settings:
    """Return `settings` with `transformer: auto` and `min_steps` applied to `manifest`."""
    image_count = len(manifest.records)
    run_configs = {}
    for network, config in settings.run_configs.items():
        is_auto = getattr(config.model, "transformer", None) == "auto"
        searched_keys = settings.search_spaces.get(network, {}).keys()
        if is_auto and is_sweep and searched_keys & set(PREPROCESSING_KEYS):
            config = config.apply_overrides(transformer="none")  # trials could share no features
        run_configs[network] = select_transformer(config, image_count, parse_duration(budget))
        if is_auto and run_configs[network].model.has_transformer:
            transformer = run_configs[network].model.transformer
            logger.info("For %d photos, the frozen transformer is %s.", image_count, transformer)
    settings = replace(settings, run_configs=run_configs)
    return settings.enforce_min_steps(manifest.count_by_split()["train"])
