"""The 15 common corruptions at the severities of CIFAR-10-C and Tiny ImageNet-C.

imagecorruptions has only ImageNet-C's, which destroy a small picture. The formulas and constants
are those of Hendrycks and Dietterich (2019), and the kernels, fractal and frost are the library's.
A picture is (height, width, 3), from 0 to 1. All draw on NumPy's global generator.
"""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from io import BytesIO
from typing import Any

import cv2
import numpy as np
from imagecorruptions import corruptions as library
from PIL import Image
from scipy import ndimage

Picture = Any
_SNOW = (
    (0.1, 0.2, 1, 0.6, 8, 3),
    (0.1, 0.2, 1, 0.5, 10, 4),
    (0.15, 0.3, 1.75, 0.55, 10, 4),
    (0.25, 0.3, 2.25, 0.6, 12, 6),
    (0.3, 0.3, 1.25, 0.65, 14, 12),
)
"""At each severity: the flakes' mean, spread, zoom and threshold, and their blur's radius and σ."""


def _smoothed(x: Picture, sigma: float) -> Picture:
    return ndimage.gaussian_filter(x, (sigma, sigma, 0), mode="nearest")


def _bytes(x: Picture) -> Picture:
    return (x * 255 + 1e-6).astype(np.uint8)


def _impulse(x: Picture, share: float) -> Picture:
    return np.where(np.random.random(x.shape) < share, np.random.randint(2, size=x.shape), x)


def _glass(x: Picture, sigma: float, reach: int, rounds: int) -> Picture:
    options, seed = (0, reach, rounds), np.random.randint(2**31)
    pixels = _bytes(_smoothed(x, sigma))
    return _smoothed(
        library._shuffle_pixels_njit_glass_blur(*x.shape[:2], pixels, options, seed) / 255, sigma
    )


@cache
def _zoom_matrix(size: int, factor: float) -> Any:
    """Return the matrix that enlarges the middle of an axis by `factor`."""
    kept = int(np.ceil(size / factor))
    rows = ndimage.zoom(np.eye(size)[(size - kept) // 2 :][:kept], (factor, 1), order=1)
    return rows[(len(rows) - size) // 2 :][:size]


def _zoomed(planes: Any, factor: float) -> Any:
    return (
        _zoom_matrix(planes.shape[-2], factor) @ planes @ _zoom_matrix(planes.shape[-1], factor).T
    )


def _zoom(x: Picture, most: float) -> Picture:
    planes = x.transpose(2, 0, 1)
    copies = [planes, *(_zoomed(planes, factor) for factor in np.arange(1, most, 0.01))]
    return np.mean(copies, 0).transpose(1, 2, 0)


def _snow(x: Picture, level: int, kept: float) -> Picture:
    mean, spread, zoom, least, radius, sigma = _SNOW[level]
    flakes = _zoomed(np.random.normal(mean, spread, x.shape[:2]), zoom)
    flakes = np.where(flakes < least, 0, flakes).clip(0, 1)
    flakes = library._motion_blur(flakes, radius, sigma, np.random.uniform(-135, -45))[..., None]
    whitened = np.maximum(x, library.rgb2gray(x)[..., None] * 1.5 + 0.5)
    return kept * x + (1 - kept) * whitened + flakes + np.rot90(flakes, 2)


@cache
def _frost_picture(number: int, scale: float, height: int, width: int) -> Picture:
    file = sorted((files("imagecorruptions") / "frost").iterdir(), key=str)[number]
    picture = np.asarray(Image.open(BytesIO(file.read_bytes())).convert("RGB"))
    scale = max(scale, (height + 1) / picture.shape[0], (width + 1) / picture.shape[1])
    return cv2.resize(picture, (0, 0), fx=scale, fy=scale) / 255


def _frost(x: Picture, kept: float, added: float, scale: float) -> Picture:
    height, width = x.shape[:2]
    frost = _frost_picture(np.random.randint(5), scale, height, width)
    top, left = np.random.randint(0, (len(frost) - height, frost.shape[1] - width))
    return kept * x + added * frost[top : top + height, left : left + width]


def _fog(x: Picture, amount: float, decay: float) -> Picture:
    height, width = x.shape[:2]
    fog = library.plasma_fractal(library.next_power_of_2(max(height, width)), decay)
    return (x + amount * fog[:height, :width, None]) * x.max() / (x.max() + amount)


def _brightness(x: Picture, added: float) -> Picture:
    """Raise the value in HSV, which scales all three channels alike."""
    value = x.max(2, keepdims=True)
    return np.where(value > 0, x / value.clip(1e-9), 1) * (value + added).clip(0, 1)


def _elastic(x: Picture, size: int, *shares: float) -> Picture:
    strength, sigma, tilt = (size * share for share in shares)
    height, width = x.shape[:2]
    corners = np.array([[1, 1], [1, -1], [-1, -1]]) * (min(height, width) // 3)
    corners = (corners + np.array([width // 2, height // 2])).astype(np.float32)
    moved = corners + np.random.uniform(-tilt, tilt, corners.shape).astype(np.float32)
    affine = cv2.getAffineTransform(corners, moved)
    x = cv2.warpAffine(x, affine, (width, height), borderMode=cv2.BORDER_REFLECT_101)
    noise = np.random.uniform(-1, 1, (2, height, width))
    places = np.indices((height, width)) + strength * ndimage.gaussian_filter(
        noise, (0, sigma, sigma), truncate=3
    )
    planes = x.transpose(2, 0, 1)
    return np.dstack(
        [ndimage.map_coordinates(plane, places, order=1, mode="reflect") for plane in planes]
    )


def _pixelate(x: Picture, share: float) -> Picture:
    picture, box = Image.fromarray(_bytes(x)), Image.Resampling.BOX
    small = picture.resize((int(picture.width * share), int(picture.height * share)), box)
    return np.asarray(small.resize(picture.size, box)) / 255


def _jpeg(x: Picture, quality: int) -> Picture:
    file = BytesIO()
    Image.fromarray(_bytes(x)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)) / 255


_ZOOMS = (1.06, 1.11, 1.16, 1.21, 1.26)
# fmt: off
_KINDS: dict[str, tuple[Callable[..., Picture], Any, Any]] = {
    "gaussian_noise": (
        lambda x, std: x + np.random.normal(0, std, x.shape),
        (0.04, 0.06, 0.08, 0.09, 0.1), (0.04, 0.08, 0.12, 0.15, 0.18)),
    "shot_noise": (
        lambda x, photons: np.random.poisson(x * photons) / photons,
        (500, 250, 100, 75, 50), (250, 100, 50, 30, 15)),
    "impulse_noise": (_impulse, (0.01, 0.02, 0.03, 0.05, 0.07), (0.01, 0.02, 0.05, 0.08, 0.14)),
    "defocus_blur": (
        lambda x, *disk: cv2.filter2D(x, -1, library.disk(*disk)),
        ((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)),
        ((0.5, 0.6), (1, 0.1), (1.5, 0.1), (2.5, 0.01), (3, 0.1))),
    "glass_blur": (
        _glass,
        ((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)),
        ((0.1, 1, 1), (0.5, 1, 1), (0.6, 1, 2), (0.7, 2, 1), (0.9, 2, 2))),
    "motion_blur": (
        lambda x, *kernel: library._motion_blur(x, *kernel, np.random.uniform(-45, 45)),
        ((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)),
        ((10, 1), (10, 1.5), (10, 2), (10, 2.5), (12, 3))),
    "zoom_blur": (_zoom, _ZOOMS, _ZOOMS),
    "snow": (
        _snow, [*enumerate((0.95, 0.9, 0.9, 0.85, 0.8))], [*enumerate((0.8, 0.8, 0.7, 0.65, 0.6))]),
    "frost": (
        _frost,
        [(*row, 0.2) for row in ((1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45))],
        [(*row, 0.3) for row in ((1, 0.3), (0.9, 0.4), (0.8, 0.45), (0.75, 0.5), (0.7, 0.55))]),
    "fog": (
        _fog,
        ((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)),
        ((0.4, 3), (0.7, 3), (1, 2.5), (1.5, 2), (2, 1.75))),
    "brightness": (_brightness, (0.05, 0.1, 0.15, 0.2, 0.3), (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": (
        lambda x, kept: x * kept + x.mean((0, 1)) * (1 - kept),
        (0.75, 0.5, 0.4, 0.3, 0.15), (0.4, 0.3, 0.2, 0.1, 0.05)),
    "elastic_transform": (
        _elastic,
        [(32, *row) for row in ((0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06),
                                  (0.1, 0.04, 0.05), (0.1, 0.03, 0.03))],
        [(64, *row) for row in ((0, 0, 0.08), (0.05, 0.3, 0.06), (0.1, 0.08, 0.06),
                                  (0.1, 0.03, 0.03), (0.16, 0.03, 0.02))]),
    "pixelate": (_pixelate, (0.95, 0.9, 0.85, 0.75, 0.65), (0.9, 0.8, 0.7, 0.6, 0.5)),
    "jpeg_compression": (_jpeg, (80, 65, 58, 50, 40), (65, 58, 50, 40, 25)),
}
"""Each kind's function, and its arguments at each severity for 32 and for 64 pixels."""
# fmt: on


def corrupted(picture: Picture, kind: str, severity: int, side: int) -> Picture:
    """Corrupt a picture of bytes, at the severities published for that `side`: 32 or 64."""
    function, for_32, for_64 = _KINDS[kind]
    arguments = (for_64 if side == 64 else for_32)[severity - 1]
    if not isinstance(arguments, tuple):
        arguments = (arguments,)
    return _bytes(function(picture / 255, *arguments).clip(0, 1))
