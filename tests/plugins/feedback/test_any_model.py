"""The default `heal` of models that aren't classifiers of one input of one size.

Each model reads its answer from the brightness of a pattern, so dimming the input spoils it, and
the plain model on the clean input is the independent answer.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import selfhealing as sh

OPTIONS = {"trainer": {"samples": 5000}, "max_drop": 0.05}


def pictures(count, height=8, width=8):
    """Each has a random colour, with a texture of a fixed contrast."""
    return (
        0.25 + 0.5 * torch.rand(count, 3, 1, 1) + 0.5 * (torch.rand(count, 1, height, width) - 0.5)
    )


def dimmed(x):
    return 0.4 * x


class Colours(nn.Module):
    """Gives `outputs` linear functions of the colour, for each pixel or for the whole picture."""

    def __init__(self, outputs, pooled=True):
        super().__init__()
        self.layer, self.pooled = nn.Conv2d(3, outputs, 1), pooled
        self.layer.weight.data = 8 * functional.normalize(torch.randn(outputs, 3, 1, 1).abs() ** 3)
        self.layer.weight.data[::2] *= -1
        self.layer.bias.data = -self.layer.weight.data.sum((1, 2, 3)) / 2

    def forward(self, x):
        return self.layer(x).mean((2, 3)) if self.pooled else self.layer(x)


@torch.no_grad()
def share_won_back(model, healed, clean, damaged, read=lambda output: output):
    def run(module, inputs):
        return read(module(*inputs) if isinstance(inputs, tuple) else module(inputs))

    before, after = ((run(m, damaged) - run(model, clean)).abs().mean() for m in (model, healed))
    return float(1 - after / before)


@pytest.mark.parametrize(
    ("task", "outputs", "unit"),
    [
        ("amounts", 2, "standard deviation"),
        ("embedding", 12, "distance between two embeddings"),
        ("several-labels", 4, "every label right"),
        ("masks", 3, "pixel accuracy"),
    ],
)
def test_each_task_is_healed_without_labels_and_names_its_unit(task, outputs, unit):
    model, x = Colours(outputs, pooled=task != "masks"), pictures(300)
    healed = sh.heal(model, pictures(900), task=task, disturbances=dimmed, **OPTIONS)
    assert share_won_back(model, healed, x, dimmed(x)) > 0.7
    assert (healed(x) == model(x)).flatten(1).all(1).float().mean() > 0.7
    assert unit in healed.summary()["unit"]
    assert healed.summary()["drop_bound"] <= 0.05


def test_a_small_amount_is_kept_beside_a_large_one():
    """Nothing tells a drifted row from a clean one, and only the small output moves by it."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model[0].weight.data = torch.diag(torch.tensor([1000.0, 0.001]))
    x, test = torch.randn(2, 3000, 2)
    drift = {"disturbances": lambda rows: rows + torch.tensor([0, 1.5])}
    options = {"tolerance": 100.0, "max_drop": 0.02, "trainer": {"samples": 3000, "clean_share": 0}}
    with pytest.warns(UserWarning, match="max_drop|wins back no"):
        healed = sh.heal(model, x, **drift, **options)
    assert (healed(test) - model(test))[:, 1].abs().mean() <= 0.025 * 0.001


def test_outputs_that_may_be_anything_are_refused_until_the_task_is_named():
    x = pictures(200)
    with pytest.raises(sh.InputError, match='"amounts", "embedding"'):
        sh.heal(nn.Sequential(nn.Flatten(), nn.Linear(192, 40)), x)
    embedder = nn.Sequential(nn.Flatten(), nn.Linear(192, 200))
    with pytest.raises(sh.InputError, match='task="embedding"'):
        sh.heal(embedder, (x, torch.arange(200) % 3))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.size, self.area = Colours(3), Colours(1), Colours(2, pooled=False)

    def forward(self, x):
        return {"kind": self.kind(x).softmax(1), "size": 100 * self.size(x), "area": self.area(x)}


@pytest.mark.parametrize("labelled", [False, True])
def test_every_output_of_a_mapping_is_healed_and_exported(labelled, tmp_path):
    model, train, x = Heads(), pictures(900), pictures(200)
    if labelled:
        answers = {name: values.detach() for name, values in model(train).items()}
        labels = {"kind": answers["kind"].argmax(1), "size": answers["size"]}
        data, task = (train, labels | {"area": answers["area"].argmax(1)}), None
    else:
        data, task = train, {"kind": "classes", "size": "amounts", "area": "masks"}
    healed = sh.heal(model, data, task=task, disturbances=dimmed, **OPTIONS)
    for name in ("kind", "size", "area"):
        assert share_won_back(model, healed, x, dimmed(x), lambda out, name=name: out[name]) > 0.6
    assert healed.summary()["output_change_bound"] <= 0.05
    assert healed.summary()["worst_output"] in ("kind", "size", "area")
    sh.export(healed, tmp_path / "heads.pt2", x)
    exported = torch.export.load(tmp_path / "heads.pt2").module()(dimmed(x))
    torch.testing.assert_close(exported, healed(dimmed(x)), atol=1e-2, rtol=1e-3)


@pytest.fixture(scope="module")
def on_mixed_sizes():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Colours(3, pooled=False)
        samples = [pictures(1, 6 + row % 3, 8 + row % 2)[0] for row in range(900)]
        data = [(x, model(x[None])[0].argmax(0)) for x in samples]
    return model, sh.heal(model, data, disturbances=dimmed, **OPTIONS)


def test_a_segmenter_that_was_fitted_on_mixed_sizes_heals_at_another(on_mixed_sizes):
    (model, healed), x = on_mixed_sizes, pictures(100, 13, 17)
    assert share_won_back(model, healed, x, dimmed(x)) > 0.6
    listed = [x[0], dimmed(x[1, :, :9]), x[2]]
    assert healed.detect(listed).equal(torch.cat([healed.detect(one[None]) for one in listed]))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_takes_other_sizes_than_its_example(suffix, on_mixed_sizes, tmp_path):
    healed, x, file = on_mixed_sizes[1], dimmed(pictures(3, 21, 11)), tmp_path / f"any{suffix}"
    sh.export(healed, file, pictures(2))
    if suffix == ".pt2":
        output = torch.export.load(file).module()(x)
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        output = torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
    torch.testing.assert_close(output, healed(x), atol=1e-3, rtol=1e-3)


class Pitch(nn.Module):
    """Tells a low tone from a high one in recordings of shape (batch, time), by loudness alone."""

    def __init__(self):
        super().__init__()
        self.slope = nn.Conv1d(1, 1, 2, bias=False)
        self.slope.weight.data = torch.tensor([[[1.0, -1]]])

    def forward(self, recording):
        level = self.slope(recording[:, None]).square().mean(2).log() + 3
        return torch.cat([-level, level], 1)


def test_recordings_of_different_lengths_are_healed_saved_and_exported(tmp_path):
    def tones(count):
        high, lengths = torch.arange(count) % 2, torch.randint(520, 800, (count,))
        pairs = zip(0.1 + 0.5 * high + 0.1 * torch.rand(count), lengths.tolist(), strict=True)
        return [torch.sin(pitch * torch.arange(length)) for pitch, length in pairs], high

    model, (test, labels) = Pitch(), tones(40)
    healed = sh.heal(model, tones(300), disturbances=lambda x: x / 5, **OPTIONS)
    sh.save(healed, tmp_path / "pitch.safetensors")
    sh.export(healed, tmp_path / "pitch.pt2", test[0][None])
    loaded = sh.load(tmp_path / "pitch.safetensors", model)
    right = [
        torch.cat([run(x[None] / 5).argmax(1) for x in test]).eq(labels).float().mean()
        for run in (model, loaded, torch.export.load(tmp_path / "pitch.pt2").module())
    ]
    assert right[0] == 0.5
    assert min(right[1:]) > 0.95


class TwoCameras(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other, self.table = Colours(3), Colours(3), nn.Embedding(5, 3)
        self.seen = []

    def forward(self, left, right, ids, mask):
        if not torch.compiler.is_compiling():
            self.seen.append((ids.dtype, bool(((mask == 0) | (mask == 1)).all())))
        return self.one(left) + self.other(right) + self.table(ids) * mask


def camera_inputs(count):
    ids, mask = torch.randint(5, (count,)), torch.randint(2, (count, 3)).float()
    return pictures(count), pictures(count, 6, 10), ids, mask


@pytest.mark.parametrize("form", ["tuple", "mapping", "flat", "loader"])
def test_each_of_several_inputs_is_healed_and_masks_and_ids_are_left_alone(form, tmp_path):
    def dims_one(inputs):
        left, right, ids, mask = inputs.values() if form == "mapping" else inputs
        which = torch.rand(len(ids), 1, 1, 1) < 0.5
        changed = dimmed(left).where(which, left), right.where(which, dimmed(right)), ids, mask
        return dict(zip(names, changed, strict=True)) if form == "mapping" else changed

    model, names, inputs = TwoCameras(), ("left", "right", "ids", "mask"), camera_inputs(900)
    labels = model(*inputs).argmax(1)
    data = {
        "tuple": (inputs, labels),
        "mapping": {**dict(zip(names, inputs, strict=True)), "label": labels},
        "flat": (*inputs, labels),
        "loader": DataLoader(TensorDataset(*inputs, labels), 100),
    }[form]
    healed = sh.heal(model, data, disturbances=dims_one, **OPTIONS)
    sh.save(healed, tmp_path / "cameras.safetensors")
    loaded, clean = sh.load(tmp_path / "cameras.safetensors", model), camera_inputs(200)
    for damaged in ((dimmed(clean[0]), *clean[1:]), (clean[0], dimmed(clean[1]), *clean[2:])):
        assert share_won_back(model, loaded, clean, damaged) > 0.4
    assert loaded(**dict(zip(names, damaged, strict=True))).equal(healed(*damaged))
    assert set(model.seen) == {(torch.int64, True)}


def test_a_model_whose_inputs_have_names_exports_with_them(tmp_path):
    inputs = dict(zip(("left", "right", "ids", "mask"), camera_inputs(100), strict=True))
    healed = sh.heal(TwoCameras(), inputs, task="classes", trainer={"samples": 64}, max_drop=0.5)
    sh.export(healed, tmp_path / "cameras.pt2", inputs)
    exported = torch.export.load(tmp_path / "cameras.pt2").module()
    inputs["left"] = dimmed(pictures(100, 9, 9))
    torch.testing.assert_close(exported(**inputs), healed(**inputs), atol=1e-3, rtol=1e-3)


def test_the_usual_disturbances_reach_each_input_and_the_result_exports(tmp_path):
    model, inputs, clean = TwoCameras(), camera_inputs(900), camera_inputs(200)
    healed = sh.heal(model, (inputs,), task="classes", **{**OPTIONS, "max_drop": 0.2})
    assert set(model.seen) == {(torch.int64, True)}
    noisy = [(x + 0.4 * torch.randn_like(x)).clamp(0, 1) for x in clean[:2]]
    for damaged in ((noisy[0], *clean[1:]), (clean[0], noisy[1], *clean[2:])):
        assert (healed.detect(*damaged) <= 0.05).float().mean() > 0.9
    sh.export(healed, tmp_path / "cameras.pt2", clean)
    exported = torch.export.load(tmp_path / "cameras.pt2").module()
    torch.testing.assert_close(exported(*damaged), healed(*damaged), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"eps": 0.1}, "takes a model of one input"), ({"bounds": (0, 1)}, "bounds is for a model")],
)
def test_what_applies_to_one_input_alone_is_refused(options, message):
    with pytest.raises(sh.InputError, match=message):
        sh.heal(TwoCameras(), (camera_inputs(50),), task="classes", **options)
