"""Everything that is fitted to a trained model before it is registered."""

from collections.abc import Sequence
from dataclasses import replace

from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.calibration import fit_calibration
from plantmodels.evaluation.lesion_fitting import fit_lesion_probe
from plantmodels.evaluation.severity_fitting import add_severity_head
from plantmodels.inference.trained_model import TrainedModel


def prepare_for_inference(
    healthy_classes: Sequence[str], model: TrainedModel, cache: PixelCache, manifest: Manifest
) -> TrainedModel:
    """Return a copy of `model` with its healthy classes, a calibration and any severity output.

    Only a pretrained network gets a lesion probe: on weak features, it is worse than color alone.
    """
    model = replace(
        model, healthy_classes=[name for name in model.classes if name in healthy_classes]
    )
    model = fit_calibration(model, cache, manifest)
    model = add_severity_head(model, cache, manifest)
    if model.network_settings.get("pretrained"):
        model = fit_lesion_probe(model, cache, manifest)
    return model
