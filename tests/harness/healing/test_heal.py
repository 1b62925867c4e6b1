import copy
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import selfhealing as sh
from selfhealing.plugins.models.resnets import PreActResNet

RANK = {"name": "pca", "rank": 3}
Pair = namedtuple("Pair", "scores extra")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
        )

    def forward(self, x):
        out = self.norm(self.relu(self.conv(x)))
        out += x
        return self.relu(out), None


class Network(nn.Module):
    """In-place ReLU, blocks that return tuples, `view`, and any wrapping of the output."""

    def __init__(self, wrap=lambda scores: scores):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(inplace=True)
        self.blocks = nn.ModuleList([Residual(), Residual()])
        self.fc, self.wrap = nn.Linear(256, 10), wrap

    def forward(self, pixel_values):
        x = self.relu(self.conv(pixel_values))
        for block in self.blocks:
            x = block(x)[0]
        return self.wrap(self.fc(x.view(len(x), -1)))


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 12)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(12, 2, 16), 2, enable_nested_tensor=False
        )
        self.head = nn.Linear(12, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x[:, 0].transpose(0, 1))).mean(0))


def vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, num_channels=1, num_hidden_layers=3, num_labels=10, **sizes
    )
    return transformers.ViTForImageClassification(config)


MODELS = {
    "residual": Network,
    "tuple": lambda: Network(lambda scores: Pair(scores, 0)),
    "logits": lambda: Network(lambda scores: SimpleNamespace(logits=scores)),
    "dict": lambda: Network(lambda scores: {"features": scores * 0, "logits": scores}),
    "sequence-first": SequenceFirst,
    "vit": vit,
}


def scores(output):
    if isinstance(output, dict):
        return output["logits"]
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


@pytest.mark.parametrize("embedding", ["pca", "tucker"])
@pytest.mark.parametrize("name", MODELS)
def test_a_sample_gets_one_answer_at_any_batch_size_and_after_loading(
    name, embedding, digits, tmp_path
):
    model, (x, y) = MODELS[name]().eval(), digits.train.take(slice(100))
    healed = sh.heal(model, (x, y), embedding={"name": embedding, "rank": 3})
    assert len(healed.sites) >= 4
    assert type(healed(x)) is type(model(x))
    whole = scores(healed(x))
    assert (whole - scores(model(x))).abs().max() > 1e-3
    for size in (1, 7):
        parts = torch.cat([scores(healed(part)) for part in x.split(size)])
        torch.testing.assert_close(parts, whole, atol=1e-4, rtol=0)
    sh.save(healed, tmp_path / "controller.safetensors")
    assert scores(sh.load(tmp_path / "controller.safetensors", model)(x)).equal(whole)
    full = sh.heal(model, (x, y), embedding={"name": embedding, "rank": 999})
    torch.testing.assert_close(scores(full(x)), scores(model(x)), atol=1e-4, rtol=0)


def test_default_sites_are_the_input_and_the_blocks_before_the_head(digits, cnn):
    def names(model):
        return [
            site.name for site in sh.heal(model, digits.train.take(slice(9)), embedding=RANK).sites
        ]

    plain = nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, 9),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(9, 9),
        nn.Tanh(),
        nn.Linear(9, 10),
    )
    assert names(plain) == ["input", "2", "5"]
    assert names(cnn) == ["input", "layer1", "layer2", "layer3"]
    assert names(Network()) == ["input", "relu", "blocks.0", "blocks.1"]
    assert names(PreActResNet(width=2).build(digits))[2:] == [f"layer{n}" for n in (1, 2, 3, 4)]
    assert len([name for name in names(vit()) if ".layer" in name]) >= 2


@pytest.mark.parametrize("controller", ["greedy", "riccati", "lqr"])
def test_chosen_ranks_cost_at_most_two_points_even_on_data_sorted_by_class(controller, digits, mlp):
    x, y = digits.train.take()
    sites = ["input", "layer1", "layer2"]
    healed = sh.heal(mlp, (x[y.argsort()], y.sort().values), sites=sites, controller=controller)
    x, y = digits.test.take()
    before, after = ((model(x).argmax(1) == y).float().mean() for model in (mlp, healed))
    assert before - after <= 0.02
    assert healed.law.projections[0].basis.shape[1] < 64


def test_every_form_of_data_gives_the_same_controller(digits, mlp):
    x, y = digits.train.take(slice(200))
    dataset = TensorDataset(x, y)
    expected = sh.heal(mlp, (x, y), embedding=RANK)(x)
    for data in (
        x,
        [x.double().numpy(), y.numpy()],
        dataset,
        DataLoader(dataset, 13, shuffle=True),
    ):
        torch.testing.assert_close(
            sh.heal(mlp, data, embedding=RANK)(x), expected, atol=1e-3, rtol=0
        )


def test_it_takes_keywords_and_any_grad_mode_and_leaves_no_hook(digits):
    model, x = Network(), digits.train.take(slice(50))[0]
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        healed = sh.heal(
            model, x.clone(), sites=["blocks.1", "input"], controller="lqr", embedding=RANK
        )
        inside = healed(pixel_values=x)
    assert healed(x).equal(inside)
    assert [site.name for site in healed.sites] == ["input", "blocks.1"]
    assert all(module.training and not module._forward_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sites": ["block.1"]}, "unknown site 'block.1': did you mean 'blocks.1'"),
        ({"sites": ["blocks"]}, "never called"),
        ({"sites": ["blocks.0.relu"]}, "runs 2 times"),
        ({"sites": []}, "sites is empty"),
        ({"embedding": "pcaa"}, "did you mean 'pca'"),
        ({"embedding": {"name": "pca", "rnk": 3}}, "did you mean 'rank'"),
        ({"embedding": {"name": "pca", "rank": 3, "variance": 0.5}}, "not both"),
        ({"controller": {"name": "riccati", "c": -1}}, "c: input should be greater"),
        ({"controller": 3}, "is no Controller"),
        ({"data": (torch.zeros(0, 1, 8, 8), torch.zeros(0))}, "empty"),
        ({"data": torch.full((30, 1, 8, 8), torch.nan)}, "input 0 holds NaN"),
        ({"data": (torch.rand(60, 1, 8, 8), torch.full((60,), 10))}, "classes are 0 to 9"),
        ({"data": (torch.rand(60, 1, 8, 8), torch.zeros(5))}, "60 inputs but 5 labels"),
        ({"data": torch.rand(30, 3, 8, 8)}, "fails on inputs of shape"),
        ({"data": torch.rand(2, 1, 8, 8)}, "too few samples"),
        ({"data": 7}, "data must be a pair"),
        ({"data": "train.npz"}, "cannot read arrays from"),
    ],
)
def test_bad_input_gets_one_line(change, cause):
    with pytest.raises(sh.InputError, match=cause) as refusal:
        sh.heal(Network(), **{"data": torch.rand(60, 1, 8, 8), "task": "classes", **change})
    assert "\n" not in str(refusal.value)
