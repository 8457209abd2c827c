import numpy as np

from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import decode_square, replace_if_unreadable
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC
from tests.support.images import create_textured_image, create_truncated_heic, encode_image
from tests.support.shards import write_shard

SIZE = 16


def test_cached_pixels_equal_decoded_files(ingested_dataset):
    store = ingested_dataset.store
    records = store.load_manifest().records[:20]
    expected = [decode_square(store.read_image(record), DecodeSpec(SIZE)) for record in records]
    assert np.array_equal(ingested_dataset.cache.load_pixels(records, DecodeSpec(SIZE)), expected)


def test_files_of_previous_decoder_are_replaced(dataset, tmp_path):
    cache = dataset.cache
    data = encode_image(create_textured_image(), "PNG")
    records = write_shard(dataset.store, [data], tmp_path)
    sizes = {f"{SIZE}.rgb": 3 * SIZE**2, "1.signatures": SIGNATURE_SPEC.dtype.itemsize}
    stale_paths = [cache.directory / f"{records[0].shard}-{name}" for name in sizes]
    for path, size in zip(stale_paths, sizes.values(), strict=True):
        path.write_bytes(bytes(size))

    assert cache.load_features(records, SIGNATURE_SPEC)[0]["thumbnail"].any()
    assert np.array_equal(
        cache.load_pixels(records, DecodeSpec(SIZE))[0], decode_square(data, DecodeSpec(SIZE))
    )
    assert not any(path.exists() for path in stale_paths)


def test_undecodable_stored_image_leaves_shard_usable(dataset, tmp_path, caplog):
    cache = dataset.cache
    files = [create_truncated_heic(), encode_image(create_textured_image(), "PNG")]
    records = write_shard(dataset.store, files, tmp_path)

    actual = cache.load_pixels(records, DecodeSpec(SIZE))

    assert replace_if_unreadable(files[1]) == files[1]
    expected = [decode_square(replace_if_unreadable(data), DecodeSpec(SIZE)) for data in files]
    assert np.array_equal(actual, expected)
    assert len(cache.load_features(records, SIGNATURE_SPEC)) == 2
    assert list(cache.get_decode_errors(records)) == [records[0].sha256]
    assert cache.get_decode_errors(records[1:]) == {}
    assert records[0].path in caplog.text
