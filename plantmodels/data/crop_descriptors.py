"""The shard entry of a crop: a reference to its photo, whose bytes are stored once.

A shard holds either image files or descriptors. A descriptor's name is the SHA-256 of the file
that it resolved to when it was added.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from plantmodels.common.parallel import map_in_threads
from plantmodels.data.crops import PhotoCropper, PixelBox
from plantmodels.data.decoding.decoder import UnreadableImageError

DESCRIPTOR_PREFIX = b'{"photo":'  # no image format begins like this


class CropDescriptor(NamedTuple):
    """The pixels `box` of the photo `photo_sha256`, which is in `shard`."""

    photo_sha256: str
    shard: str
    box: PixelBox

    def to_bytes(self) -> bytes:
        """Return the stored form."""
        values = {"photo": self.photo_sha256, "shard": self.shard, "box": self.box}
        return json.dumps(values).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "CropDescriptor":
        """Parse the stored form."""
        values = json.loads(data)
        return cls(values["photo"], values["shard"], tuple(values["box"]))


def resolve_descriptors(
    descriptors: Iterable[CropDescriptor], read_photos: Callable[[str, list[str]], Iterator[bytes]]
) -> Iterator[bytes]:
    """Yield the image file of each of `descriptors`, decoding a photo once for adjacent ones.

    `read_photos` yields the files with the given hashes from the given shard.
    """

    def read_batches() -> Iterator[tuple[list[CropDescriptor], bytes]]:
        for shard, shard_descriptors in groupby(descriptors, lambda item: item.shard):
            runs = groupby(shard_descriptors, lambda item: item.photo_sha256)
            batches = [list(run) for _, run in runs]
            photos = read_photos(shard, [batch[0].photo_sha256 for batch in batches])
            yield from zip(batches, photos, strict=True)

    def encode_crops(item: tuple[list[CropDescriptor], bytes]) -> list[bytes]:
        batch, photo = item
        cropper = PhotoCropper(lambda: photo)
        try:
            return [cropper.encode_crop(descriptor.box) for descriptor in batch]
        except UnreadableImageError:  # then handled like any stored file that cannot be decoded
            return [descriptor.to_bytes() for descriptor in batch]

    for files in map_in_threads(encode_crops, read_batches()):
        yield from files
