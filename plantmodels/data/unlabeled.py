"""Select the unlabeled images that training may use."""

from collections.abc import Callable, Sequence

import numpy as np

from plantmodels.common.parallel import map_in_threads
from plantmodels.data.cache import PixelCache
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.deduplication.matches import find_matches
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC, compute_signature
from plantmodels.data.manifest import Manifest


def select_unlabeled_images(
    hashes: Sequence[str], read_image: Callable[[str], bytes], cache: PixelCache, manifest: Manifest
) -> list[str]:
    """Return those of `hashes` that are readable, and match no held-out image of `manifest`.

    Training on a copy of a held-out image, or on another shot of its leaf, would inflate a score.
    """

    def try_signature(sha256: str) -> np.ndarray | None:
        try:
            return compute_signature(read_image(sha256))
        except UnreadableImageError:
            return None

    signatures = {
        sha256: signature
        for sha256, signature in zip(hashes, map_in_threads(try_signature, hashes), strict=True)
        if signature is not None
    }
    if not signatures:
        return []
    held_out_records = [record for record in manifest.records if record.split != "train"]
    candidates = [*signatures.values(), *cache.load_features(held_out_records, SIGNATURE_SPEC)]
    matches = find_matches(candidates, np.arange(len(signatures)))
    leaking_indices = {match.first for match in matches if match.second >= len(signatures)}
    return [sha256 for index, sha256 in enumerate(signatures) if index not in leaking_indices]
