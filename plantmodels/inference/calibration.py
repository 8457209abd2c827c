"""Temperature scaling and out-of-distribution (OOD) scoring of a network's outputs.

`plantmodels.evaluation.calibration` fits the parameters.
"""

from torch import Tensor, nn

from plantmodels.inference.ood_detector import OodDetector
from plantmodels.networks.base import NetworkOutputs

DETECTOR_PREFIX = "detector."  # of the keys of the `OodDetector`'s buffers


class Calibration(nn.Module):
    """Per-domain class-conditional Gaussians, softmax temperatures and an `OodDetector`.

    Each domain needs its own threshold. With a shared one, the high variance of field images would
    accept anything as a lab image, and the low variance of lab images would reject every field
    image. A calibration of format 2 has no detector, and scores by the Gaussians alone.
    """

    # The buffer names are the keys of calibration.safetensors.
    # D is the number of domains, F of features, and R of principal components.
    origins: Tensor  # (D, F): the mean embedding
    axes: Tensor  # (D, F, R): the principal components of the within-class covariance
    scales: Tensor  # (D, R): the precision (inverse variance) along each component
    rest: Tensor  # (D,): the isotropic precision of the residual subspace
    centres: Tensor  # (D, classes, F): the class means, relative to `origins`
    limits: Tensor  # (D,): the threshold on the squared distance, which selects the temperature
    temperatures: Tensor  # (D,)

    def __init__(self, domains: list[str], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.domains = domains
        detector_tensors = {}
        for name, tensor in tensors.items():
            if name.startswith(DETECTOR_PREFIX):
                detector_tensors[name.removeprefix(DETECTOR_PREFIX)] = tensor
            else:
                self.register_buffer(name, tensor.float().contiguous())
        self.detector = OodDetector(detector_tensors) if detector_tensors else None

    def compute_distances(self, embeddings: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance (B, D) to each domain's nearest class mean."""
        centered = embeddings.float()[None] - self.origins[:, None]  # (D, B, F)
        # The isotropic term covers every direction, so the components add only the difference.
        component_weights = self.scales - self.rest[:, None]
        component_distances = _compute_squared_distances(
            centered @ self.axes, self.centres @ self.axes, component_weights[:, None]
        )
        isotropic_distances = _compute_squared_distances(
            centered, self.centres, self.rest[:, None, None]
        )
        return (component_distances + isotropic_distances).amin(dim=2).T

    def forward(self, outputs: NetworkOutputs) -> tuple[Tensor, Tensor]:
        """Return probabilities (B, classes), and OOD scores (B,) that are 1 at the threshold."""
        distances = self.compute_distances(outputs.embedding)
        ood_scores, nearest_domains = (distances / self.limits).min(dim=1)
        if self.detector is not None:
            ood_scores = self.detector(outputs, distances).amin(dim=1)
        scaled_logits = outputs.logits.float() / self.temperatures[nearest_domains, None]
        return scaled_logits.softmax(dim=1), ood_scores


def _compute_squared_distances(points: Tensor, centers: Tensor, weights: Tensor) -> Tensor:
    """Return weighted squared distances (D, B, C), without allocating a (D, B, C, F) tensor."""
    point_norms = (points * points * weights).sum(dim=2)
    center_norms = (centers * centers * weights).sum(dim=2)
    return point_norms[:, :, None] + center_norms[:, None] - 2 * (points * weights) @ centers.mT
