"""The corrections of large pictures, each against an answer that is known."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data as photographs
from torch.nn import functional

from selfhealing._internal.registry.lookup import build
from selfhealing.plugins.feedback.corrections import deconvolution, despeckle, training
from selfhealing.plugins.feedback.corrections.blurs import BlurEstimator
from selfhealing.plugins.feedback.corrections.examples import Examples
from selfhealing.plugins.feedback.corrections.muon import Muon
from selfhealing.plugins.feedback.disturbances.mixture import Disturbances


@pytest.fixture(scope="module")
def scene():
    """A photograph of 256 pixels a side."""
    pixels = torch.from_numpy(photographs.astronaut()).permute(2, 0, 1)[None] / 255
    return functional.avg_pool2d(pixels, 2)


def middle(pictures):
    return pictures[..., 16:-16, 16:-16]


def corrected(name, pictures, clean=None):
    corrector = build("correction", name).corrector(pictures.shape[1], 1)
    corrector.fit(pictures if clean is None else clean)
    return corrector(pictures, torch.zeros(len(pictures), 1)).clamp(0, 1)


def error(pictures, clean):
    return float((pictures - clean).square().mean().sqrt())


def blurred(scene, kernel):
    """It is cut afterwards, so the blur brings in what lay outside the frame."""
    values = ndimage.convolve(scene.numpy(), (kernel / kernel.sum())[None, None])
    return middle(torch.from_numpy(values).mul(255).round() / 255)


def disc(radius):
    return (np.hypot(*np.mgrid[-12:13, -12:13]) <= radius).astype(float)


@pytest.mark.parametrize("radius", [3.2, 5.5, 9.3])
def test_the_radius_of_a_defocus_is_estimated(radius, scene):
    kernel = BlurEstimator()(blurred(scene, disc(radius)).mean(1)).kernel[0]
    area = float(1 / kernel.max())
    assert area == pytest.approx(disc(radius).sum(), rel=0.15)


@pytest.mark.parametrize(
    "kernel", [disc(7), np.ones((9, 9)), np.eye(13)], ids=["disc", "square", "streak"]
)
def test_deconvolution_undoes_much_of_an_unknown_blur(kernel, scene):
    damaged, clean = blurred(scene, kernel), middle(scene)
    assert error(corrected("deconvolution", damaged), clean) < 0.75 * error(damaged, clean)


@pytest.mark.parametrize("angle", [0, 30, 135, 180, 210, 315])
def test_deconvolution_finds_which_way_a_streak_fades(angle, scene, monkeypatch):
    offsets, kernel = np.arange(-20, 21) + 5.3, np.zeros((41, 41))  # centred on its mass
    kernel[20] = np.exp(-((offsets / 6.6) ** 2) / 2) * (offsets > 0)
    damaged = blurred(scene, ndimage.rotate(kernel, angle, reshape=False, order=1))
    chosen, variation = corrected("deconvolution", damaged), deconvolution._variation
    monkeypatch.setattr(deconvolution, "_variation", lambda grey: -variation(grey))
    opposite = corrected("deconvolution", damaged)
    assert error(chosen, middle(scene)) < 0.8 * error(opposite, middle(scene))


def test_the_notch_removes_a_wave_and_spares_a_photograph(scene):
    rows, columns = torch.meshgrid([torch.arange(256.0)] * 2, indexing="ij")
    clean = 0.2 + 0.6 * scene
    damaged = clean + 0.2 * torch.sin(0.9 * rows + 0.4 * columns)
    assert error(corrected("notch", damaged), clean) < 0.35 * error(damaged, clean)
    assert error(corrected("notch", clean), clean) == 0


def test_levels_restores_contrast_and_leaves_a_usual_picture(scene):
    mean = scene.mean((2, 3), keepdim=True)
    faded = mean + 0.1 * (scene - mean)
    assert error(corrected("levels", faded, scene), scene) < 1e-3
    assert error(corrected("levels", scene), scene) < 1e-5


def test_an_untrained_network_changes_nothing(scene):
    assert corrected("network", scene[..., :51, :77]).equal(scene[..., :51, :77])


def test_training_prefers_the_examples_that_a_correction_can_repair(scene):
    clean = (255 * scene[..., :64, :64]).byte().expand(12, -1, -1, -1)
    damaged = clean.flip(3)  # which no filter undoes
    damaged[:4] = clean[:4].where(torch.rand(4, 1, 64, 64) > 0.1, 255)
    examples = Examples(damaged, clean, torch.arange(12.0)[:, None])
    corrector = build("correction", "despeckle").corrector(3, 1)
    weights = training.promise(corrector, examples)
    assert weights[:4].min() > 10 * weights[4:].max() > 0
    drawn = torch.cat([training.most_promising(corrector, examples).errors for _ in range(20)])
    assert len(drawn) == 20 * 4
    assert drawn.lt(4).float().mean() > 2 / 3


def test_the_median_is_scipys():
    pictures = torch.rand(2, 3, 9, 11)
    expected = ndimage.median_filter(pictures.numpy(), (1, 1, 3, 3), mode="nearest")
    assert np.array_equal(despeckle.median(pictures).numpy(), expected)


def test_muon_moves_a_convolution_along_its_orthogonalised_gradient():
    weight = torch.nn.Parameter(torch.zeros(16, 16, 3, 3))
    weight.grad = torch.randn_like(weight) * torch.logspace(0, -1, 16).view(-1, 1, 1, 1)
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    Muon([weight], 0.1).step()
    assert functional.cosine_similarity(-weight.flatten(), (left @ right).flatten(), 0) > 0.97


def test_noise_grows_with_the_pictures_size(scene):
    others = [name for name in Disturbances().families(2) if name != "noise"]

    def damage(side):
        pictures = functional.interpolate(scene, side, mode="area").expand(40, -1, -1, -1)
        return error(Disturbances(without=others).apply(pictures.clone(), (0, 1)), pictures)

    assert damage(224) > 1.6 * damage(32)


def test_despeckle_removes_dense_outliers(scene):
    damaged = torch.rand_like(scene).round().where(torch.rand_like(scene) < 0.2, scene)
    assert error(corrected("despeckle", damaged), scene) < 0.2 * error(damaged, scene)
