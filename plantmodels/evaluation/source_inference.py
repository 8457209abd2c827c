"""One pass over a source, which classifies each image with every model and stores its signature."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import IO

import numpy as np

from plantmodels.common.parallel import map_in_threads
from plantmodels.data.decoding.decoder import UnreadableImageError, get_capture_time
from plantmodels.data.deduplication.signatures import SIGNATURE_DTYPE, compute_signature
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.scanning import ProgressCallback
from plantmodels.data.sources import Source
from plantmodels.evaluation.image_results import ImageResult
from plantmodels.inference.streaming import ClassificationResult, InferenceBackend, classify_images


class SignatureFile:
    """Signatures in the temporary `file`, since those of 100,000 images take 1.8 GB."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets_by_hash: dict[str, int] = {}

    def add_signature(self, sha256: str, signature: np.ndarray) -> None:
        """Append `signature`, unless the image `sha256` has one."""
        if sha256 not in self._offsets_by_hash:
            self._offsets_by_hash[sha256] = self._file.seek(0, os.SEEK_END)
            self._file.write(signature.tobytes())

    def load_signatures(self, records: Sequence[ImageRecord]) -> list[np.ndarray]:
        """Read the signature of each of `records`."""
        signatures = []
        for record in records:
            self._file.seek(self._offsets_by_hash[record.sha256])
            data = self._file.read(SIGNATURE_DTYPE.itemsize)
            signatures.append(np.frombuffer(data, SIGNATURE_DTYPE)[0])
        return signatures


@dataclass(frozen=True)
class _PendingImage:
    """An image that awaits its predictions, with a temporary copy of its file.

    A predictor may read an image again, in any thread, which an archive does not allow and S3
    makes slow. Whole chunks of large files would not fit in memory.
    """

    result: ImageResult
    temporary_path: Path

    def read_bytes(self) -> bytes:
        return self.temporary_path.read_bytes()


def classify_source(
    source: Source,
    results: Sequence[ImageResult],
    backends: Sequence[InferenceBackend],
    signature_file: SignatureFile,
    on_progress: ProgressCallback = lambda completed_count, total_count: None,
) -> None:
    """Set the hash and the predictions of each of `results`, or mark it as unreadable.

    Each file is read once, in the order of `results`.
    """

    def inspect_file(
        file: tuple[ImageResult, bytes],
    ) -> tuple[ImageResult, bytes, np.ndarray | None]:
        result, data = file
        if result.is_unreadable:
            return result, data, None
        try:
            signature = compute_signature(data)
            capture_time = get_capture_time(data)
        except UnreadableImageError as error:
            mark_unreadable(result, str(error), len(backends))
            return result, data, None
        sha256 = hashlib.sha256(data).hexdigest()
        result.record = replace(result.record, sha256=sha256, capture_time=capture_time)
        return result, data, signature

    def generate_readable_images(directory: Path) -> Iterator[_PendingImage]:
        files = map_in_threads(inspect_file, read_result_files(source, results, len(backends)))
        for completed_count, (result, data, signature) in enumerate(files, 1):
            on_progress(completed_count, len(results))
            if signature is not None:
                signature_file.add_signature(result.record.sha256, signature)
                temporary_path = directory / str(completed_count)
                temporary_path.write_bytes(data)
                yield _PendingImage(result, temporary_path)

    with tempfile.TemporaryDirectory() as temporary_directory:
        image_streams = tee(generate_readable_images(Path(temporary_directory)), len(backends))
        prediction_streams = [
            classify_images(backend, images, _PendingImage.read_bytes)
            for backend, images in zip(backends, image_streams, strict=True)
        ]
        for outputs in zip(*prediction_streams, strict=True):
            (image, *_), predictions = zip(*outputs, strict=True)
            image.temporary_path.unlink()
            image.result.predictions = dict(enumerate(predictions))
            errors = [prediction.error for prediction in predictions if prediction.error]
            if errors:
                mark_unreadable(image.result, errors[0], len(backends))


def read_result_files(
    source: Source, results: Sequence[ImageResult], model_count: int
) -> Iterator[tuple[ImageResult, bytes]]:
    """Yield each of `results` with its file, which is empty if it is marked as unreadable."""

    def read_file(result: ImageResult) -> tuple[ImageResult, bytes]:
        try:
            return result, source.files[result.record.path]()
        except UnreadableImageError as error:
            mark_unreadable(result, str(error), model_count)
            return result, b""

    # With one thread, the members of an archive are read in order.
    return map_in_threads(read_file, results, source.max_concurrent_reads)


def mark_unreadable(result: ImageResult, reason: str, model_count: int) -> None:
    """Give `result` the status `unreadable` for each model, with `reason` as its note."""
    result.is_unreadable = True
    result.note = reason
    prediction = ClassificationResult.from_predictions(reason)
    result.predictions = dict.fromkeys(range(model_count), prediction)
