"""Store files in a shard, bypassing ingestion."""

import hashlib

from plantmodels.data.manifest import ImageRecord
from plantmodels.data.shards import ShardWriter


def write_shard(store, files, staging_directory):
    """Store `files` with no validation, and return their records."""
    writer = ShardWriter(staging_directory)
    hashes = [hashlib.sha256(data).hexdigest() for data in files]
    for sha256, data in zip(hashes, files, strict=True):
        writer.add_image(sha256, data)
    writer.flush()
    [shard] = writer.hashes_by_shard
    writer.publish_shards(store, [shard])
    return [
        ImageRecord(sha256, "", f"{sha256}.heic", "rust", "lab", shard=shard) for sha256 in hashes
    ]
