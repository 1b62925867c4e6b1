"""The built-in ResNet-20 against its author's own network file."""

import runpy

import pytest
import torch

import selfhealing as sh
from selfhealing.api.data import Samples, Splits
from selfhealing.plugins.models.resnet20 import ResNet20


def splits(channels, classes):
    samples = Samples.of(torch.rand(2, channels, 32, 32), torch.zeros(2))
    return Splits(samples, samples, tuple(map(str, range(classes))))


def test_it_gives_the_authors_scores(real_models, monkeypatch):
    folder = real_models / "resnet20"
    monkeypatch.setenv("SELFHEALING_DATA", str(folder))
    saved = torch.load(folder / "resnet20-12fca82f.th", "cpu", weights_only=True)["state_dict"]
    theirs = runpy.run_path(str(folder / "resnet.py"))["resnet20"]().eval()
    theirs.load_state_dict({name.removeprefix("module."): each for name, each in saved.items()})
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    x = torch.rand(4, 3, 32, 32)
    torch.testing.assert_close(ResNet20().build(splits(3, 10))(x), theirs((x - mean) / std))
    assert ResNet20(new_head=True).build(splits(3, 7))(x).shape == (4, 7)


@pytest.mark.parametrize(("channels", "classes", "cause"), [(1, 10, "colour"), (3, 7, "new_head")])
def test_other_data_is_refused_before_any_download(channels, classes, cause):
    with pytest.raises(sh.InputError, match=cause):
        ResNet20().build(splits(channels, classes))
