"""Strip the malformed metadata that stops Pillow from opening a file."""

from plantmodels.data.decoding.exif import DETACHED_EXIF, EXIF_HEADER
from plantmodels.data.decoding.heif import is_heif, read_items
from plantmodels.data.decoding.truncation import PNG_SIGNATURE

JPEG_APP1 = 0xE1
JPEG_APP2 = 0xE2
JPEG_START_OF_SCAN = 0xDA
PNG_METADATA_CHUNKS = (b"iCCP", b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"cHRM", b"gAMA", b"sRGB")


def strip_metadata(data: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Return `data` without the metadata that Pillow parses on opening, for when that fails.

    The second value holds the entries to restore in `Image.info` afterwards.
    """
    if data.startswith(b"\xff\xd8"):
        return _strip_jpeg_metadata(data)
    if data.startswith(PNG_SIGNATURE):
        return _strip_png_metadata(data)
    if is_heif(data):
        return _strip_heif_metadata(data)
    return data, {}


def _strip_jpeg_metadata(data: bytes) -> tuple[bytes, dict[str, bytes]]:
    segments = [data[:2]]
    info: dict[str, bytes] = {}
    offset = 2
    while offset + 4 <= len(data) and data[offset] == 0xFF:
        marker = data[offset + 1]
        if marker == JPEG_START_OF_SCAN:
            break
        segment = data[offset : offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])]
        # An ICC segment has two sequence bytes after its name.
        is_short_profile = marker == JPEG_APP2 and len(segment) < 4 + len(b"ICC_PROFILE\0") + 2
        if marker == JPEG_APP1 and segment.startswith(EXIF_HEADER, 4):
            info.setdefault("exif", segment[4:])
        elif not is_short_profile:
            segments.append(segment)
        offset += len(segment)
    return b"".join([*segments, data[offset:]]), info


def _strip_png_metadata(data: bytes) -> tuple[bytes, dict[str, bytes]]:
    chunks = [PNG_SIGNATURE]
    info: dict[str, bytes] = {}
    offset = len(PNG_SIGNATURE)
    while offset < len(data) and data[offset + 4 : offset + 8] != b"IDAT":
        chunk = data[offset : offset + 12 + int.from_bytes(data[offset : offset + 4])]
        if chunk[4:8] == b"eXIf":
            info["exif"] = chunk[8:-4]
        if chunk[4:8] not in PNG_METADATA_CHUNKS:
            chunks.append(chunk)
        offset += len(chunk)
    return b"".join([*chunks, data[offset:]]), info


def _strip_heif_metadata(data: bytes) -> tuple[bytes, dict[str, bytes]]:
    stripped = bytearray(data)
    info: dict[str, bytes] = {}
    for item in read_items(data):
        if item.type == b"Exif":
            stripped[item.type_offset : item.type_offset + 4] = b"skip"
            payload = b"".join(data[start:end] for start, end in item.extents)
            info[DETACHED_EXIF] = payload[4 + int.from_bytes(payload[:4]) :]
    return bytes(stripped), info
