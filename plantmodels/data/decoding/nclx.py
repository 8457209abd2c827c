"""Create ICC profiles for the color spaces that a file names by an ITU-T H.273 code."""

import struct
from collections.abc import Callable
from functools import lru_cache

import numpy as np

D65 = (0.3127, 0.3290)
D50_XYZ = np.array([0.9642, 1.0, 0.8249])
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
BT709 = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060), D65)
SMPTE_170M = ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), D65)
P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
ADOBE_RGB = ((0.640, 0.330), (0.210, 0.710), (0.150, 0.060), D65)
# The xy chromaticities of red, green, blue and white, by ColorPrimaries (H.273, table 2)
CHROMATICITIES = {
    4: ((0.670, 0.330), (0.210, 0.710), (0.140, 0.080), (0.310, 0.316)),
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060), D65),
    6: SMPTE_170M,
    7: SMPTE_170M,
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), (0.310, 0.316)),
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), D65),
    11: (*P3, (0.314, 0.351)),
    12: (*P3, D65),
    22: ((0.630, 0.340), (0.295, 0.605), (0.155, 0.077), D65),
}
# HDR reference white (ITU-R BT.2408), which maps to sRGB's white; brighter values are clipped.
PQ_WHITE_NITS = 203
HLG_WHITE_SCENE_LIGHT = 0.265
HLG_SYSTEM_GAMMA = 1.2
CURVE_POINT_COUNT = 256

TransferFunction = Callable[[np.ndarray], np.ndarray]


def linearize_srgb(signal: np.ndarray) -> np.ndarray:
    """Apply the EOTF of sRGB (IEC 61966-2-1)."""
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def linearize_pq(signal: np.ndarray) -> np.ndarray:
    """Apply the EOTF of SMPTE ST 2084, relative to reference white."""
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125) / PQ_WHITE_NITS


def linearize_hlg(signal: np.ndarray) -> np.ndarray:
    """Apply the inverse OETF and system gamma of ITU-R BT.2100, relative to reference white."""
    upper_branch = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, upper_branch)
    return (scene_light / HLG_WHITE_SCENE_LIGHT) ** HLG_SYSTEM_GAMMA


# By TransferCharacteristics (H.273, table 3). The rest, BT.709's among them, are read as sRGB.
TRANSFER_FUNCTIONS: dict[int, TransferFunction] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    16: linearize_pq,
    18: linearize_hlg,
}


@lru_cache(maxsize=32)
def create_nclx_profile(primaries: int, transfer: int, is_gray: bool = False) -> bytes | None:
    """Return the ICC profile for two H.273 codes, or None if they are sRGB or unspecified."""
    if primaries not in CHROMATICITIES and transfer not in TRANSFER_FUNCTIONS:
        return None
    chromaticities = None if is_gray else CHROMATICITIES.get(primaries, BT709)
    return create_icc_profile(chromaticities, TRANSFER_FUNCTIONS.get(transfer, linearize_srgb))


@lru_cache(maxsize=1)
def create_adobe_rgb_profile() -> bytes:
    """Return an ICC profile for Adobe RGB (1998)."""
    return create_icc_profile(ADOBE_RGB, lambda signal: signal ** (563 / 256))


def create_icc_profile(
    chromaticities: tuple[tuple[float, float], ...] | None, linearize: TransferFunction
) -> bytes:
    """Return an ICC v2 matrix profile, or a gray profile if `chromaticities` is None."""
    table = np.rint(65535 * linearize(np.linspace(0, 1, CURVE_POINT_COUNT)).clip(0, 1))
    curve = struct.pack(">4s4xI", b"curv", len(table)) + table.astype(">u2").tobytes()
    tags = {b"wtpt": _encode_xyz_tag(D50_XYZ)}
    if chromaticities is None:
        tags[b"kTRC"] = curve
    else:
        colorants = _compute_d50_matrix(chromaticities).T
        for channel, colorant in zip((b"r", b"g", b"b"), colorants, strict=True):
            tags[channel + b"XYZ"] = _encode_xyz_tag(colorant)
            tags[channel + b"TRC"] = curve
    tag_table = struct.pack(">I", len(tags))
    offset = 128 + 4 + 12 * len(tags)
    for signature, payload in tags.items():
        tag_table += struct.pack(">4sII", signature, offset, len(payload))
        offset += len(payload)
    color_space = b"GRAY" if chromaticities is None else b"RGB "
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x12s48x",
        *(offset, 0x02400000, b"mntr", color_space, b"XYZ ", b"acsp", _encode_xyz_tag(D50_XYZ)[8:]),
    )
    return b"".join([header, tag_table, *tags.values()])


def _compute_d50_matrix(chromaticities: tuple[tuple[float, float], ...]) -> np.ndarray:
    """Return the matrix from linear RGB to XYZ, adapted to D50 by the Bradford transform."""
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in chromaticities]).T
    primaries = xyz[:, :3]
    white = xyz[:, 3]
    cone_scale = np.diag((BRADFORD @ D50_XYZ) / (BRADFORD @ white))
    adaptation = np.linalg.inv(BRADFORD) @ cone_scale @ BRADFORD
    return adaptation @ (primaries * np.linalg.solve(primaries, white))


def _encode_xyz_tag(xyz: np.ndarray) -> bytes:
    return b"XYZ " + bytes(4) + np.rint(65536 * xyz).astype(">i4").tobytes()
