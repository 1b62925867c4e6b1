import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import selfhealing as sh

RANK = {"name": "pca", "rank": 4}
FITTED = {"threat": {"eps": 0.1}, "trainer": {"epochs": 1}}
LAWS = {
    "riccati": ("cnn", {"embedding": RANK}),
    "lqr": ("mlp", {"embedding": RANK, "controller": "lqr"}),
    "pid": (
        "deep",
        {
            "embedding": {"name": "tucker", "rank": 6},
            "controller": "pid",
            "sites": ["blocks.0", "blocks.1"],
        },
    ),
    "network": ("cnn", FITTED),
    "affine": ("deep", FITTED),
}
ALONE = """
import sys, torch
sys.modules["selfhealing"] = None
print(torch.export.load(sys.argv[1]).module()(torch.full((3, 1, 8, 8), 0.5)).sum().item())
"""


def healed_by(name, request):
    model, options = LAWS[name]
    data = request.getfixturevalue("digits").train.take(slice(160))
    return sh.heal(request.getfixturevalue(model), data, **options), data[0]


def onnx_scores(path, **inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return torch.tensor(session.run(["scores"], {k: v.numpy() for k, v in inputs.items()})[0])


@pytest.mark.parametrize("name", LAWS)
def test_a_pt2_export_gives_the_healed_models_scores(name, request, tmp_path):
    healed, x = healed_by(name, request)
    assert not healed(x).allclose(healed.model(x), atol=1e-2)
    sh.export(healed, tmp_path / "healed.pt2", x[:1])
    loaded = torch.export.load(tmp_path / "healed.pt2").module()
    for size in (1, 64):
        torch.testing.assert_close(loaded(x[:size]), healed(x[:size]), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAWS)
def test_it_compiles_whole_and_can_be_copied(name, request):
    healed, x = healed_by(name, request)
    assert not healed(x).allclose(healed.model(x), atol=1e-2)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(healed, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for size in (1, 64, 64):
        torch.testing.assert_close(compiled(x[:size]), healed(x[:size]), atol=1e-4, rtol=0)
    assert len(graphs) == 2
    assert copy.deepcopy(healed)(x).equal(pickle.loads(pickle.dumps(healed))(x))


@pytest.mark.parametrize("name", ["riccati", "affine"])
def test_an_onnx_export_gives_the_healed_models_scores(name, request, tmp_path):
    pytest.importorskip("onnxscript")
    healed, x = healed_by(name, request)
    sh.export(healed, tmp_path / "healed.onnx", x.numpy())
    for size in (1, 64):
        found = onnx_scores(tmp_path / "healed.onnx", input=x[:size])
        torch.testing.assert_close(found, healed(x[:size]), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_pid_step_that_keeps_every_feature_exports_to_onnx(tmp_path):
    pytest.importorskip("onnxscript")
    model, x = (
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 3)),
        torch.rand(40, 1, 8, 8),
    )
    options = {"embedding": {"name": "tucker", "rank": 3}, "controller": "pid", "sites": ["input"]}
    sh.export(healed := sh.heal(model, x, **options), tmp_path / "healed.onnx", x)
    found = onnx_scores(tmp_path / "healed.onnx", input=x)
    torch.testing.assert_close(found, healed(x), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_language_model_exports_for_any_length_and_padding(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    from selfhealing.testing import toys

    reader, texts = toys.language_model(), toys.sentences()
    assert isinstance(reader.model, transformers.PreTrainedModel)
    plain = [text[0] for text in texts.texts]
    healed = sh.heal(reader.model, plain, tokenizer=reader.tokenizer, embedding=RANK)
    sh.export(healed, tmp_path / "healed.onnx", reader.collate(reader.encode([(plain[0],)])))
    batch = reader.collate(reader.encode([(plain[0],), (plain[1] + " " + plain[2],), ("a",)]))
    torch.compiler.reset()
    compiled = torch.compile(healed, fullgraph=True, backend="eager")
    for found in (onnx_scores(tmp_path / "healed.onnx", **batch), compiled(**batch).logits):
        torch.testing.assert_close(found, healed(**batch).logits, atol=1e-5, rtol=0)


class Counts(nn.Module):
    """`len` gives a plain number, which fixes the batch size for torch's default tracer."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.first, self.last, self.noise = nn.Linear(64, 9), nn.Linear(9, 10), noise

    def forward(self, x):
        x = x + self.noise * torch.randn_like(x)
        return {"logits": self.last(self.first(x.view(len(x), -1)))}


def test_a_model_that_counts_its_batch_exports(digits, tmp_path):
    x = digits.train.take(slice(50))[0]
    sh.export(healed := sh.heal(Counts(), x, embedding=RANK), tmp_path / "healed.pt2", x)
    found = torch.export.load(tmp_path / "healed.pt2").module()(x)
    torch.testing.assert_close(found, healed(x)["logits"])


@pytest.mark.parametrize(
    ("options", "file", "cause"),
    [
        ({"controller": "pmp"}, "h.pt2", "the controller pmp can't be exported"),
        ({"smoothing": {"sigma": 0.1}, "embedding": None}, "h.pt2", "smoothing can't"),
        ({"noise": 1.0}, "h.pt2", "scores are off by"),
        ({}, "h.pth", "must end in .onnx or .pt2"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(options, file, cause, digits, tmp_path):
    x, options = digits.train.take(slice(20))[0], {"embedding": RANK, **options}
    healed = sh.heal(Counts(options.pop("noise", 0.0)), x, **options)
    with pytest.raises(sh.InputError, match=cause):
        sh.export(healed, tmp_path / file, x)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_exports_a_runs_best_defence_to_run_without_the_package(command, tmp_path):
    short = ["trainer.epochs=5", "curve=false", "attacks=['pgd']", "threats=[{eps=0.1}]"]
    short.append(
        "defences=[{embedding={name='pca',rank=2}},{threat={eps=0.1},minutes=5,trainer={epochs=2}}]"
    )
    run = tmp_path / "run"
    status, _, stderr = command(
        "run", "digits", "--out", run, "--samples", 30, *(f"--set={each}" for each in short)
    )
    assert status == 0, stderr
    assert "Exported residual+learned" in command("export", run)[2]
    alone = subprocess.run(
        [sys.executable, "-c", ALONE, run / "healed.pt2"],
        capture_output=True,
        text=True,
        check=True,
    )
    here = torch.export.load(run / "healed.pt2").module()(torch.full((3, 1, 8, 8), 0.5))
    assert float(alone.stdout) == pytest.approx(float(here.sum().detach()))
    status, _, stderr = command("export", run, "--defence", "pca+ricati")
    assert (status, "did you mean 'pca+riccati'" in stderr) == (2, True)
