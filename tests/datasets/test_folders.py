"""Folders of pictures that have no classes, and ImageNet-C's."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import selfhealing as sh
from selfhealing.harness.inputs.batches import batches
from selfhealing.harness.inputs.published import read_shifted, read_to_fit

IDS = {"n01440764": 0, "n01530575": 10, "n15075141": 999}
"""Three of ImageNet's classes, with their numbers."""


def save(path, level, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (level,) * 3).save(path, "PNG")


class ByBrightness(nn.Module):
    """Of 1,000 classes, it gives the first, the eleventh or the last as a picture gets brighter."""

    def forward(self, x):
        thirds = (3 * x.mean((1, 2, 3))).long().clamp(max=2)
        return nn.functional.one_hot(torch.tensor([*IDS.values()])[thirds], 1000).float()


@pytest.fixture
def benchmark_folder(tmp_path):
    """Fog brightens the pictures, so that from severity 3 on only the brightest class is right."""
    for kind, step in (("weather/fog", 15), ("noise/shot_noise", 0), ("extra/spatter", 40)):
        for severity in range(1, 6):
            for place, name in enumerate(IDS):
                level = min(255, 45 + 85 * place + step * severity)
                save(tmp_path / "C" / kind / str(severity) / name / "a.JPEG", level)
    return tmp_path / "C"


def test_imagenet_c_is_read_with_its_classes_matched(benchmark_folder):
    x = ((45 + 85 * torch.arange(3)) / 255).view(3, 1, 1, 1).expand(3, 3, 8, 8)
    data, threat = (x, [*IDS.values()]), {"name": "corrupted-sets", "path": benchmark_folder}
    result = sh.evaluate(ByBrightness(), data, threat=threat)
    fog = [1, 1, 1 / 3, 1 / 3, 1 / 3]
    assert result.by_corruption.loc["fog"].tolist() == pytest.approx(fog)
    assert result.robust.value == pytest.approx((np.mean(fog) + 1) / 2)
    alone = sh.evaluate(
        ByBrightness(), data, threat=threat | {"path": benchmark_folder / "weather/fog"}
    )
    assert alone.robust.value == pytest.approx(np.mean(fog))
    (benchmark_folder / "weather/fog/4/n01530575/a.JPEG").unlink()
    with pytest.raises(sh.InputError, match=r"only one of them has n01530575/a\.JPEG"):
        sh.evaluate(ByBrightness(), data, threat=threat)
    shutil.rmtree(benchmark_folder / "weather/fog/4")
    with pytest.raises(sh.InputError, match="name those you have as `severities`"):
        sh.evaluate(ByBrightness(), data, threat=threat)


def test_a_flat_folder_is_read_whole_and_without_labels(tmp_path):
    for level in range(5):
        save(tmp_path / f"{level}.png", 51 * level)
    ((inputs, labels),) = batches(read_to_fit(ByBrightness(), tmp_path), ByBrightness())
    assert labels is None
    assert inputs.mean((1, 2, 3)).tolist() == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])
    with pytest.raises(sh.InputError, match="has no class folders"):
        sh.evaluate(ByBrightness(), tmp_path, eps=0.1)


@pytest.mark.parametrize("folder", ["", "monday"])
def test_shifted_photographs_of_any_size_take_the_clean_inputs_shape(tmp_path, folder):
    for level, size in enumerate([(30, 20), (9, 17), (8, 8)]):
        save(tmp_path / folder / f"{level}.png", 51 * level, size)
    inputs = read_shifted(ByBrightness(), tmp_path, (1, 6, 8)).take()[0]
    torch.testing.assert_close(
        inputs, torch.tensor([0, 0.2, 0.4]).view(3, 1, 1, 1).expand(3, 1, 6, 8)
    )


def test_heal_takes_flat_folders(cnn, digits, tmp_path):
    for row, pixels in enumerate(digits.train.take(slice(400))[0]):
        (folder := tmp_path / ("clean" if row < 360 else "new")).mkdir(exist_ok=True)
        picture = Image.fromarray((255 * pixels[0]).byte().numpy())
        picture = picture if row < 360 else picture.resize((16 + row % 3, 16)).convert("RGB")
        picture.save(folder / f"{row}.png")
    options = {"trainer": {"epochs": 1}, "max_drop": 0.1, "task": "classes"}
    healed = sh.heal(cnn, tmp_path / "clean", shifted=tmp_path / "new", **options)
    x, y = digits.test.take()
    assert (healed(x).argmax(1) == y).float().mean() > 0.9
