"""Robust accuracy against an exhaustive search, on drawn networks and on awkward ones."""

import warnings
from itertools import product

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_ins import Apply
from torch import nn

import selfhealing as sh
from selfhealing._internal.tables.encoding import Categorical, Encoding, Numeric
from selfhealing.plugins.threats.column_limits import Columns


def network(kind, x):
    """Its classes are about equally common on `x`."""
    first = nn.Linear(x[0].numel(), 12)
    first.weight.data *= 6
    first.bias.data = -(first.weight.data * torch.rand_like(first.weight)).sum(1)
    before = Apply(lambda z: (z * 7).round() / 7) if kind == "quantised" else nn.Identity()
    middle = Apply(lambda z: (z > 0).float()) if kind == "stepwise" else nn.ReLU()
    model = nn.Sequential(before, nn.Flatten(), first, middle, nn.Linear(12, 3))
    model[-1].bias.data -= model(x).mean(0).detach()
    return model.requires_grad_(False)


def survives(model, x, candidates):
    answers = model(x).argmax(1)
    pairs = zip(x, answers, strict=True)
    return torch.stack([(model(candidates(one)).argmax(1) == y).all() for one, y in pairs])


def assert_no_more_than(result, expected, model, x):
    robust = torch.tensor(result.samples["robust"].to_numpy())
    assert not (robust & ~expected).any()
    assert robust.equal(model(result.adversarial).argmax(1) == model(x).argmax(1))


def pixel_changes(one, axis):
    """Every pixel on a grid of all its channels."""
    places = torch.arange(one.numel()).view(one.shape)
    pixels = places.movedim(axis, -1).flatten(0, 1) if one.ndim == 3 else places.view(-1, 1)
    levels = torch.linspace(0, 1, 41 if pixels.shape[1] == 1 else 5)
    grid = torch.tensor([*product(levels, repeat=pixels.shape[1])])
    copies = one.flatten().repeat(len(grid), 1)
    return torch.cat([copies.index_copy(1, at, grid) for at in pixels]).view(-1, *one.shape)


LAYOUTS = [((5,), 0), ((3, 3), 0), ((1, 3, 3), 0), ((2, 3, 3), 0), ((3, 3, 2), 2)]
KINDS = st.sampled_from(["relu", "quantised", "stepwise"])
SEEDS = st.integers(0, 2**16)
DRAWN = settings(max_examples=5, derandomize=True, deadline=None, database=None)


@DRAWN
@given(KINDS, st.sampled_from(LAYOUTS), st.sampled_from(["l0", "patch"]), SEEDS)
def test_one_pixel_leaves_no_more_than_a_grid_search(kind, layout, threat, seed):
    torch.manual_seed(seed)
    axis, x = layout[1], torch.rand(16, *layout[0])
    model = network(kind, x)
    model[-1].bias[0] += 0.5
    table = {"norm": "l0", "eps": 1} if threat == "l0" else {"name": "patch", "size": 1}
    result = sh.evaluate(model, (x, model(x).argmax(1)), threat=table, effort="quick")
    assert_no_more_than(result, survives(model, x, lambda z: pixel_changes(z, axis)), model, x)


@DRAWN
@given(KINDS, st.sampled_from([(2,), (3,), (1, 2)]), st.sampled_from([1, 2, torch.inf]), SEEDS)
def test_a_ball_leaves_no_more_than_a_grid_search(kind, shape, order, seed):
    torch.manual_seed(seed)
    x, eps = torch.rand(16, *shape), 0.12
    model = network(kind, x)
    grid = torch.tensor([*product(torch.linspace(-eps, eps, 9), repeat=x[0].numel())])
    grid = grid[grid.norm(order, dim=1) <= eps].view(-1, *shape)
    result = sh.evaluate(model, (x, model(x).argmax(1)), norm=f"l{order}", eps=eps, effort="quick")
    assert_no_more_than(result, survives(model, x, lambda z: (z + grid).clamp(0, 1)), model, x)


def band(x, middle=0.62):
    """Wrong only while one value lies within 0.05 of `middle`, which no slope outside shows."""
    others, at = nn.Linear(x[0].numel(), 1).requires_grad_(False), x[0].numel() // 3

    def scores(z):
        z = z.flatten(1)
        bump = 2 - (z[:, at] - middle).relu() * 20 - (middle - z[:, at]).relu() * 20
        return torch.stack([1 + 0.05 * others(z)[:, 0], bump.relu()], 1)

    x.flatten(1)[:, at] = 0.4
    return Apply(scores), (x, torch.zeros(len(x)))


@pytest.mark.parametrize("shape", [(6,), (1, 8, 8), (3, 16, 16)])
@pytest.mark.parametrize(
    "threat", [{"norm": "l0", "eps": 1}, {"name": "patch", "size": 2}, {"eps": 0.4}]
)
def test_a_band_between_the_bounds_is_found(shape, threat):
    result = sh.evaluate(*band(torch.rand(12, *shape)), threat=threat, effort="quick")
    assert (result.clean.value, result.robust.value) == (1, 0)


@pytest.mark.parametrize(
    "threat",
    [{"norm": "l0", "eps": 1}, {"name": "patch", "size": 2}, "blur", "transformed"],
)
def test_either_layout_gives_the_same_figure(threat):
    x, first = torch.rand(40, 3, 6, 6), nn.Sequential(nn.Flatten(), nn.Linear(108, 2))
    first[1].bias.data = (
        torch.tensor([0.5 * isinstance(threat, dict), 0]) - first[1].weight.sum(1) / 2
    )
    last, y = nn.Sequential(Apply(lambda z: z.movedim(3, 1)), first), first(x).argmax(1)
    options = {"threat": threat, "effort": "quick" if isinstance(threat, dict) else "standard"}
    expected = sh.evaluate(first, (x, y), **options).samples["robust"]
    found = sh.evaluate(last, (x.movedim(1, 3), y), **options).samples["robust"]
    assert 0 < expected.sum() < 40
    assert found.equals(expected)


def test_a_shape_that_shows_no_layout_asks_for_it():
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(27, 2)), (torch.rand(4, 3, 3, 3), [0] * 4)
    with pytest.raises(sh.InputError, match='add "channels": "first" or "last"'):
        sh.evaluate(model, data, norm="l0", eps=1)
    data = data[0], model(data[0]).argmax(1)
    threat = {"norm": "l0", "eps": 1, "channels": "last"}
    result = sh.evaluate(model, data, threat=threat, effort="quick")
    assert (result.adversarial != data[0]).any(3).sum((1, 2)).tolist() == [1] * 4


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.lstm(x[:, 0])[0].mean(1))


def statically(model, x):
    tools = torch.ao.quantization
    stubbed = tools.QuantWrapper(model).eval()
    stubbed.qconfig = tools.get_default_qconfig(torch.backends.quantized.engine)
    (observed := tools.prepare(stubbed))(x)
    return tools.convert(observed)


@pytest.mark.parametrize("kind", ["dynamic", "static", "recurrent"])
def test_int8_layers_are_attacked_through_their_float_twin(kind, cnn, digits):
    (x, y), eps = digits.test.take(slice(60)), 0.07
    twin = cnn
    if kind == "recurrent":
        twin, eps = Recurrent(), 0.01
        twin.head.bias.data -= twin(x).mean(0).detach()
        y = twin(x).argmax(1)
    elif kind == "static":
        twin = nn.Sequential(*(m for m in cnn.modules() if isinstance(m, nn.Conv2d | nn.ReLU)))[:2]
        twin.extend([nn.Flatten(), nn.Linear(twin(x)[0].numel(), 3)])
        twin[-1].bias.data -= twin(x).mean(0).detach()
        y, eps = twin(x).argmax(1), 0.01
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tools = torch.ao.quantization
        model = statically(twin, x) if kind == "static" else tools.quantize_dynamic(twin)
    transferred = model(sh.evaluate(twin, (x, y), eps=eps, effort="quick").adversarial)
    result = sh.evaluate(model, (x, y), eps=eps, effort="quick")
    assert result.samples["robust"].sum() <= (transferred.argmax(1) == y).sum()
    assert "cascade (float twin)" in set(result.samples["broken_by"])


def stumps(x):
    votes = (x.detach().numpy() > [0.3, 0.5, 0.6]).sum(1)
    return torch.tensor([[1.5, each] for each in votes]).float()


def test_the_curve_of_a_stepwise_model_is_its_exact_distance():
    x = torch.rand(24, 3)
    gaps, y = x - torch.tensor([0.3, 0.5, 0.6]), stumps(x).argmax(1)
    agreeing = (gaps > 0) == y[:, None].bool()
    ranked = gaps.abs().where(agreeing, torch.inf).sort(1).values
    exact = ranked.gather(1, agreeing.sum(1, keepdim=True) - 2)[:, 0]
    result = sh.evaluate(Apply(stumps), (x, y), eps=0.05, curve=True, effort="quick")
    found = torch.tensor(result.samples["min_distance"].to_numpy())
    torch.testing.assert_close(found, exact, rtol=0.01, atol=1e-4)


def test_only_searches_that_ran_are_named():
    x = torch.rand(24, 3)
    table = torch.tensor([[1.0, 0], [0, 1]])
    model = Apply(lambda z: table[(z[:, 0] > 0.5).long()])
    result = sh.evaluate(model, (x, model(x).argmax(1)), eps=0.05)
    assert "random search" in result.checked
    assert "exact gradients" not in result.checked
    assert "softened" not in result.checked


@pytest.mark.parametrize("numbers", [0, 0.1])
def test_categories_are_searched_in_full_and_trusted(numbers):
    sizes = {"job": 7, "town": 6, "plan": 5}
    kinds = [Categorical(name=n, categories=tuple("abcdefg"[:k])) for n, k in sizes.items()]
    encoding = Encoding(columns=(Numeric(name="age"), *kinds))
    every = torch.tensor(
        pd.get_dummies(pd.DataFrame(product(*map(range, sizes.values()))).astype(str)).to_numpy()
    ).float()
    x = torch.cat([8 * torch.randn(100, 1), every[torch.randint(len(every), (100,))]], 1)
    model = network("relu", x)
    eps = {"age": numbers, **dict.fromkeys(sizes, "any")}
    threat = Columns(eps=eps, encoding=encoding)
    result = sh.evaluate(model, (x, model(x).argmax(1)), threat=threat, bounds=None)

    def candidates(one):
        ages = [one[:1].expand(len(every), 1) + shift * numbers for shift in (-1, 0, 1)]
        return torch.cat([torch.cat([age, every], 1) for age in ages])

    assert 0 < result.robust.value < 1
    assert_no_more_than(result, survives(model, x, candidates), model, x)
    assert result.trusted


def test_values_that_only_together_switch_a_unit_on_are_found():
    """The scores and the exact gradient stay flat until all three are changed."""
    model = nn.Sequential(nn.Linear(600, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    model[0].weight.zero_()[0, [17, 230, 599]] = 1
    model[0].bias.copy_(torch.tensor([-2.5, 0.0]))
    model[2].weight.copy_(torch.tensor([[0.0, 0.0], [10.0, 0.0]]))
    model[2].bias.copy_(torch.tensor([1.0, 0.0]))
    data = torch.rand(20, 600) * 0.7, torch.zeros(20, dtype=torch.long)
    result = sh.evaluate(model, data, norm="l0", eps=3, effort="quick")
    assert result.robust.value == 0
    assert result.samples["broken_by"].str.startswith("sparse (softened").all()
