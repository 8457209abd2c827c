"""Parse the boxes of a HEIC or AVIF container (ISO/IEC 23008-12) that Pillow does not expose."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class HeifItem:
    """A coded image, a tile or a metadata block."""

    type: bytes = b""
    type_offset: int = 0  # of `type` in the file
    extents: list[tuple[int, int]] = field(default_factory=list)  # start and end in the file
    properties: list[tuple[bytes, bytes]] = field(default_factory=list)  # box type and payload
    is_primary: bool = False


class _BoxReader(io.BytesIO):
    def read_integer(self, byte_count: int) -> int:
        """Read a big-endian unsigned integer, or raise `EOFError`."""
        data = self.read(byte_count)
        if len(data) < byte_count:
            raise EOFError("the file is truncated")
        return int.from_bytes(data)

    def read_version_and_flags(self) -> tuple[int, int]:
        """Read the header of a FullBox."""
        return self.read_integer(1), self.read_integer(3)

    def iterate_boxes(self, end: int) -> Iterator[tuple[bytes, int]]:
        """Yield the type and end offset of each box up to `end`, positioned at its payload."""
        while self.tell() + 8 <= end:
            start = self.tell()
            size = self.read_integer(4)
            box_type = self.read(4)
            if size == 1:
                size = self.read_integer(8)
            box_end = start + max(size, 8) if size else end
            yield box_type, box_end
            self.seek(box_end)


def is_heif(data: bytes) -> bool:
    """Return whether `data` starts with the `ftyp` box of a HEIC or AVIF container."""
    return data[4:8] == b"ftyp"


def read_items(data: bytes) -> list[HeifItem]:
    """Return the items of the container's `meta` box. Raises `EOFError` if that is truncated."""
    reader = _BoxReader(data)
    boxes = reader.iterate_boxes(len(data))
    meta_end = next((end for box_type, end in boxes if box_type == b"meta"), None)
    if meta_end is None:
        return []
    if meta_end > len(data):
        raise EOFError("the file is truncated")
    items: dict[int, HeifItem] = {}
    reader.read_version_and_flags()
    for box_type, box_end in reader.iterate_boxes(meta_end):
        if box_type == b"pitm":
            version, _ = reader.read_version_and_flags()
            items.setdefault(reader.read_integer(4 if version else 2), HeifItem()).is_primary = True
        elif box_type == b"iinf":
            _read_types(reader, box_end, items)
        elif box_type == b"iloc":
            _read_extents(reader, box_end, items)
        elif box_type == b"iprp":
            _read_properties(reader, box_end, items)
    return list(items.values())


def read_nclx_codes(data: bytes) -> tuple[int, int] | None:
    """Return the H.273 color primaries and transfer characteristics of the primary image."""
    for item in read_items(data):
        if not item.is_primary:
            continue
        for box_type, payload in item.properties:
            if box_type == b"colr" and payload.startswith(b"nclx"):
                return int.from_bytes(payload[4:6]), int.from_bytes(payload[6:8])
    return None


def _read_types(reader: _BoxReader, end: int, items: dict[int, HeifItem]) -> None:
    version, _ = reader.read_version_and_flags()
    reader.read_integer(4 if version else 2)  # entry_count
    for _ in reader.iterate_boxes(end):
        version, _ = reader.read_version_and_flags()
        if version >= 2:
            item = items.setdefault(reader.read_integer(2 if version == 2 else 4), HeifItem())
            reader.read_integer(2)  # item_protection_index
            item.type_offset = reader.tell()
            item.type = reader.read(4)


def _read_extents(reader: _BoxReader, end: int, items: dict[int, HeifItem]) -> None:
    version, _ = reader.read_version_and_flags()
    offset_size, length_size = divmod(reader.read_integer(1), 16)
    base_offset_size, index_size = divmod(reader.read_integer(1), 16)
    id_size = 2 if version < 2 else 4
    for _ in range(reader.read_integer(id_size)):
        item = items.setdefault(reader.read_integer(id_size), HeifItem())
        construction_method = reader.read_integer(2) & 0xF if version else 0
        data_reference_index = reader.read_integer(2)
        base_offset = reader.read_integer(base_offset_size)
        extent_count = reader.read_integer(2)
        if reader.tell() > end or (extent_count > 1 and not length_size):
            raise ValueError("invalid iloc box")
        for _ in range(extent_count):
            reader.read_integer(index_size if version else 0)
            start = base_offset + reader.read_integer(offset_size)
            length = reader.read_integer(length_size)
            if construction_method == data_reference_index == 0:  # `start` is a file offset
                item.extents.append((start, start + length))


def _read_properties(reader: _BoxReader, end: int, items: dict[int, HeifItem]) -> None:
    properties: list[tuple[bytes, bytes]] = []
    for box_type, box_end in reader.iterate_boxes(end):
        if box_type == b"ipco":
            for property_type, property_end in reader.iterate_boxes(box_end):
                properties.append((property_type, reader.read(property_end - reader.tell())))
        elif box_type == b"ipma":
            version, flags = reader.read_version_and_flags()
            index_size = 2 if flags & 1 else 1
            index_mask = 0x7FFF if flags & 1 else 0x7F  # the top bit is the `essential` flag
            for _ in range(reader.read_integer(4)):
                item = items.setdefault(reader.read_integer(4 if version else 2), HeifItem())
                for _ in range(reader.read_integer(1)):
                    index = reader.read_integer(index_size) & index_mask
                    if 1 <= index <= len(properties):
                        item.properties.append(properties[index - 1])
