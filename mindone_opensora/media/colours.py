"""Brings HDR, wide gamuts and transparency to plain sRGB. Tags have the numbers of ITU-T H.273."""

from functools import cache

import numpy as np

from mindone_opensora.media.transforms import cv2

HDR_CURVES = {16: "PQ", 18: "HLG"}
# The name of each wide gamut, and the x and y of its red, green and blue.
GAMUTS = {
    9: ("BT.2020", ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046))),
    12: ("Display P3", ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))),
}
TRANSPARENCY = "it has transparent pixels, which are read as white"
_SRGB, _WHITE = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)), (0.3127, 0.3290)
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # of ITU-R BT.2408
_HLG_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_KNEE = 0.8  # of white; brighter light is compressed into the rest
_LEVELS = np.linspace(0, 1, 65536)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    *columns, white = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in (*primaries, _WHITE))
    matrix = np.stack(columns, 1)
    return matrix * np.linalg.solve(matrix, white)


@cache
def _light(curve: str) -> np.ndarray:
    """Return the light of each 16-bit level, by BT.2100 or sRGB. White is 1, except for HLG, whose peak is."""
    if curve == "PQ":
        root = _LEVELS ** (32 / 2523)
        light = (
            (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305) * 1e4 / _WHITE_NITS
        )
    elif curve == "HLG":
        bright = (np.exp((_LEVELS - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(_LEVELS <= 0.5, _LEVELS**2 / 3, bright)
    else:
        light = np.where(_LEVELS <= 0.04045, _LEVELS / 12.92, ((_LEVELS + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_levels() -> np.ndarray:
    coded = np.where(_LEVELS <= 0.0031308, 12.92 * _LEVELS, 1.055 * _LEVELS ** (1 / 2.4) - 0.055)
    return np.rint(255 * coded).astype(np.uint8)


def conversion(transfer: int, primaries: int) -> str | None:
    """Say what `to_srgb` does for these tags, or return None if they need nothing."""
    if transfer in HDR_CURVES:
        return f"it is HDR ({HDR_CURVES[transfer]}), and is tone-mapped"
    return f"its colours are converted from {GAMUTS[primaries][0]}" if primaries in GAMUTS else None


def to_srgb(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """uint16 [H, W, 3] to uint8."""
    curve = HDR_CURVES.get(transfer, "sRGB")
    light = _light(curve)[pixels]
    if curve == "HLG":
        light *= ((light @ _HLG_LUMINANCE) ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS))[..., None]
    if primaries in GAMUTS:
        light = cv2.transform(light, np.linalg.solve(_to_xyz(_SRGB), _to_xyz(GAMUTS[primaries][1])))
    if transfer in HDR_CURVES:  # all channels alike, so that a highlight keeps its hue
        excess = np.maximum(np.maximum.reduce(cv2.split(light)) - _KNEE, 0)
        light *= ((_KNEE + (1 - _KNEE) * excess / (excess + 1 - _KNEE)) / (_KNEE + excess))[..., None]
    return _srgb_levels()[(light.clip(0, 1) * 65535 + 0.5).astype(np.uint16)]


def on_white(rgba: np.ndarray) -> np.ndarray:
    """uint8 [..., 4] to [..., 3]. Whatever lies under a transparent pixel has no effect."""
    alpha = rgba[..., 3:].astype(np.uint16)
    return ((rgba[..., :3] * alpha + 255 * (255 - alpha) + 127) // 255).astype(np.uint8)
