import imagecorruptions
import numpy as np
import pytest
import torch

import selfhealing as sh
from selfhealing.api.data import Samples
from selfhealing.plugins.threats.common_corruptions import CommonCorruptions


@pytest.mark.slow
def test_the_figures_are_those_of_the_copies(cnn, digits):
    test, options = digits.test.part(slice(5, 45)), {"severities": [1, 5]}
    result = sh.evaluate(cnn, test, threat={"name": "common-corruptions", **options})
    sets = CommonCorruptions(**options).sets(test, 0)
    right = torch.stack([cnn(x).argmax(1) == y for x, y in (s.samples.take() for s in sets)])
    assert result.by_corruption.shape == (15, 2)
    for each, row in zip(sets, right, strict=True):
        cell = result.by_corruption.loc[each.corruption, each.severity]
        assert cell == pytest.approx(float(row.float().mean()))
    assert result.robust.value == pytest.approx(float(right.float().mean()))
    assert result.worst_case.value == pytest.approx(float(right.all(0).float().mean()))
    assert result.verdict.startswith("Accuracy under corruption is")
    heights = [bar.get_height() for bar in result.plot().axes[0].patches]
    assert heights == pytest.approx(right.float().view(15, -1).mean(1).tolist())


def test_large_pictures_get_the_librarys_own_severities():
    pixels = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    test = Samples.of(pixels / 255, torch.zeros(2, dtype=torch.long))
    (each,) = CommonCorruptions(corruptions=["Contrast"], severities=[4]).sets(test, 0)
    expected = imagecorruptions.corrupt(pixels[1].permute(1, 2, 0).numpy(), 4, "contrast")
    found = each.samples.take()[0][1].permute(1, 2, 0) * 255
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_small_pictures_get_the_noise_of_cifar_10_c():
    test = Samples.of(torch.full((20, 3, 32, 32), 0.5), torch.zeros(20, dtype=torch.long))
    sets = CommonCorruptions(corruptions=["gaussian noise"]).sets(test, 0)
    spreads = [float(each.samples.take()[0].std()) for each in sets]
    assert spreads == pytest.approx([0.04, 0.06, 0.08, 0.09, 0.10], abs=0.002)
    assert sets[0].samples.take(slice(3, 4))[0].equal(sets[0].samples.take()[0][3:4])


def test_a_function_of_a_batch_is_a_threat(mlp, digits):
    x, y = digits.test.take()
    result = sh.evaluate(mlp, (x, y), threat=lambda batch: batch.flip(-1))
    both = (mlp(x).argmax(1) == y) & (mlp(x.flip(-1)).argmax(1) == y)
    assert result.robust.value == pytest.approx(float(both.float().mean()))
    assert "under corruption" in result.verdict


def test_what_is_no_picture_is_refused():
    data = torch.rand(9, 4), torch.zeros(9, dtype=torch.long)
    with pytest.raises(sh.InputError, match="are for pictures"):
        sh.evaluate(torch.nn.Linear(4, 2), data, threat="common-corruptions")
