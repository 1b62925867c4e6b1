"""Twenty kinds of damage to photographs, none of which is one of the common corruptions.

The settings of the default for large pictures were chosen on these. Each takes a picture of 256
pixels a side as floats from 0 to 1, with the channels last. `damaged` keeps the middle 224, so that
a blur brings in what lay outside the frame, as a real one does.
"""

import io

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage

SIDE, MARGIN = 256, 16


def _image(x):
    return Image.fromarray((255 * x.clip(0, 1)).round().astype(np.uint8))


def _coded(x, codec, **options):
    _image(x).save(file := io.BytesIO(), codec, **options)
    return np.asarray(Image.open(file)) / 255


def _filtered(x, kernel):
    return cv2.filter2D(x, -1, kernel / kernel.sum())


def _field(rng, smoothness):
    field = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), smoothness)
    return field / field.std()


def uniform_noise(x, rng):
    return x + rng.uniform(-0.55, 0.55, x.shape)


def film_grain(x, rng):
    return x + 0.22 * _field(rng, 0.6)[..., None]


def night_sensor(x, rng):
    """Read noise on a colour mosaic, which demosaicing spreads to the neighbours."""
    raw = x[..., 1].copy()
    raw[::2, ::2], raw[1::2, 1::2] = x[::2, ::2, 0], x[1::2, 1::2, 2]
    raw = np.asarray(_image(raw + rng.normal(0, 0.25, raw.shape)))
    return cv2.cvtColor(raw, cv2.COLOR_BayerRGGB2RGB) / 255


def random_pixels(x, rng):
    return np.where(rng.random((SIDE, SIDE, 1)) < 0.35, rng.random(x.shape), x)


def dither(x, rng):
    return np.stack([np.asarray(_image(x[..., c]).convert("1")) for c in range(3)], -1) * 1.0


def interference(x, rng):
    rows, columns = np.mgrid[:SIDE, :SIDE]
    angle, frequency = rng.uniform(0, np.pi), rng.uniform(0.5, 2)
    return (
        x + 0.35 * np.sin(frequency * (rows * np.cos(angle) + columns * np.sin(angle)))[..., None]
    )


def banding(x, rng):
    return x + rng.normal(0, 0.2, (SIDE, 1, 3))


def box_blur(x, rng):
    return _filtered(x, np.ones([rng.integers(8, 14)] * 2))


def hexagonal_aperture(x, rng):
    angles = rng.uniform(0, 1) + np.arange(6) * np.pi / 3
    corners = 100 + 8 * rng.uniform(6, 10) * np.stack([np.cos(angles), np.sin(angles)], 1)
    kernel = cv2.fillPoly(np.zeros((200, 200)), [corners.astype(np.int32)], 1)
    return _filtered(x, cv2.resize(kernel, (25, 25), interpolation=cv2.INTER_AREA))


def camera_shake(x, rng):
    heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.05, 200))
    path = np.cumsum(np.stack([np.cos(heading), np.sin(heading)], 1), 0) * rng.uniform(0.08, 0.14)
    kernel = np.histogram2d(*(path - path.mean(0)).T, 31, [(-15.5, 15.5)] * 2)[0]
    return _filtered(x, kernel)


def upscaled(x, rng):
    small = _image(x).resize([int(rng.integers(40, 56))] * 2, Image.Resampling.HAMMING)
    return np.asarray(small.resize((SIDE, SIDE), Image.Resampling.BILINEAR)) / 255


def crystallised(x, rng):
    """Each pixel takes the colour of the nearest of some random points."""
    _, nearest = ndimage.distance_transform_edt(
        rng.random((SIDE, SIDE)) > 0.07, return_indices=True
    )
    return x[tuple(nearest)]


def webp(x, rng):
    return _coded(x, "WEBP", quality=0)


def jpeg_2000(x, rng):
    return _coded(x, "JPEG2000", quality_layers=[110])


def few_colours(x, rng):
    return np.asarray(_image(x).quantize(5).convert("RGB")) / 255


def torn_lines(x, rng):
    return np.stack([np.roll(line, int(rng.normal(0, 3.5)), 0) for line in x])


def ripple(x, rng):
    rows, columns = np.mgrid[:SIDE, :SIDE].astype(np.float32)
    period = rng.uniform(1.2, 2.5)
    sources = columns + 2.5 * np.sin(rows / period), rows + 2.5 * np.sin(columns / period)
    return cv2.remap(x, *(source.astype(np.float32) for source in sources), cv2.INTER_LINEAR)


def underexposed(x, rng):
    return rng.uniform(0.04, 0.08) * x**1.3


def smoke(x, rng):
    cover = (0.78 + 0.07 * _field(rng, 20) + 0.02 * _field(rng, 6)).clip(0, 0.95)[..., None]
    return (1 - cover) * x + cover * rng.uniform(0.6, 0.9)


def rain(x, rng):
    streaks, lean = np.zeros((SIDE, SIDE), np.uint8), rng.uniform(-0.5, 0.5)
    for row, column, length in rng.uniform((0, 0, 8), (SIDE, SIDE, 25), (900, 3)):
        ends = (int(column), int(row)), (int(column + lean * length), int(row + length))
        cv2.line(streaks, *ends, int(rng.integers(120, 255)), 1, cv2.LINE_AA)
    cover = streaks[..., None] / 255
    return (1 - cover) * (0.75 * x + 0.1) + cover


KINDS = {
    kind.__name__: kind
    for kind in (
        *(uniform_noise, film_grain, night_sensor, random_pixels, dither, interference, banding),
        *(box_blur, hexagonal_aperture, camera_shake, upscaled, crystallised),
        *(webp, jpeg_2000, few_colours, torn_lines, ripple, underexposed, smoke, rain),
    )
}


def damaged(picture, kind, seed):
    """Return the bytes of a picture of 256 pixels under this kind of damage, cut to 224."""
    changed = KINDS[kind](picture / 255, np.random.default_rng(seed))
    return np.asarray(_image(changed))[MARGIN:-MARGIN, MARGIN:-MARGIN]
