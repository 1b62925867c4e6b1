"""The default of `heal` for pictures that are large enough to get corrections."""

import copy

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import selfhealing as sh
from selfhealing._internal.models.prepared import Preparation, Prepared
from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import FittingData
from selfhealing.harness.inputs.batches import any_batches
from selfhealing.plugins.feedback import effort
from selfhealing.plugins.feedback import fit as feedback_fit

SIDE = 128


def pictures(count, side=SIDE):
    """Scenes with a natural spectrum and hard edges. In class 1 they are wider than high."""
    labels = torch.arange(count) % 2
    rows, columns = torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side)
    stretch = (1.5 ** (2.0 * labels - 1)).view(-1, 1, 1, 1)
    gain = ((rows / stretch).square() + (columns * stretch).square() + 1e-4) ** -0.9
    field = torch.fft.irfft2(torch.fft.rfft2(torch.randn(count, 2, side, side)) * gain)
    field = field / field.std((2, 3), keepdim=True)
    tint = 0.06 * field[:, 1:] * torch.randn(count, 3, 1, 1)
    scenes = 0.5 + 0.2 * (4 * field[:, :1]).sin().tanh() + 0.05 * field[:, 1:] + tint
    return (255 * scenes.clamp(0, 1)).round() / 255, labels


class Direction(nn.Module):
    """Compares the detail along the two axes with fixed thresholds, so that damage misleads it."""

    def __init__(self):
        super().__init__()
        self.edges = nn.Sequential(
            nn.Conv2d(3, 2, 2, 2, bias=False), nn.Hardshrink(0.06), nn.LeakyReLU(-1.0)
        )
        self.head = nn.Linear(2, 2)
        down = torch.tensor([[1.0, 1], [-1, -1]]).expand(3, 2, 2) / 6
        self.edges[0].weight.data = torch.stack([down.mT, down])
        self.head.weight.data, self.head.bias.data = 300 * torch.eye(2), torch.tensor([0.5, 0])

    def forward(self, x):
        return self.head(self.edges(x).mean((2, 3)))


def accuracy(model, x, y):
    with torch.no_grad():
        return float(model(x).argmax(1).eq(y).float().mean())


def faded(x):
    return 0.45 + 0.1 * x


def striped(x):
    return (x + 0.25 * torch.sin(1.3 * torch.arange(x.shape[3]))).clamp(0, 1)


def defocused(x):
    return functional.avg_pool2d(functional.pad(x, [3] * 4, mode="replicate"), 7, 1)


@pytest.fixture(scope="module")
def model():
    return Direction().eval()


@pytest.fixture(scope="module")
def healed(model):
    with pytest.MonkeyPatch.context() as patch, seeded(0):
        patch.setattr(effort, "_corrections_work", lambda _: effort.Work(400, 400, 2))
        return sh.heal(model, pictures(200)[0], task="classes", max_drop=0.05)


def healed_briefly(model, side, **options):
    with pytest.MonkeyPatch.context() as patch, seeded(0):
        patch.setattr(effort, "_corrections_work", lambda _: effort.Work(96, 96, 1))
        x = pictures(200, side)[0]
        return sh.heal(model, x, task="classes", max_drop=0.1, **options)


@pytest.fixture(scope="module")
def small(model):
    return healed_briefly(model, 32, trainer={"samples": 500})


@pytest.fixture
def mixed():
    clean = pictures(4)[0]
    return torch.cat([clean[:1], faded(clean[1:2]), striped(clean[2:3]), defocused(clean[3:])])


def test_large_pictures_get_corrections_and_no_inner_site(healed):
    assert [site.name for site in healed.sites] == ["input"]
    assert not healed.law.controls
    assert healed.describe()[-1] == "corrections: despeckle, notch, deconvolution, levels, network"


@pytest.mark.filterwarnings("ignore:feedback wins back no")
def test_pictures_of_32_pixels_get_three_corrections_and_steering(small, model):
    assert small.corrections == ["despeckle", "levels", "network"]
    assert len(small.law.controls) == len(small.sites) > 1
    assert not healed_briefly(model, 28, trainer={"samples": 500}).corrections


@pytest.mark.slow
def test_the_corrections_see_as_many_pictures_in_small_batches(model):
    options = {"controller": {"name": "feedback", "steering": False}, "batch_size": 3}
    assert 96 <= healed_briefly(model, 32, **options).summary()["samples_seen"] < 96 + 3


@pytest.mark.parametrize(("damage", "correction"), [(faded, "levels"), (striped, "notch")])
def test_the_right_correction_acts_and_wins_the_accuracy_back(damage, correction, healed, model):
    x, y = pictures(40)
    assert accuracy(model, x, y) > 0.95
    assert accuracy(model, damage(x), y) < 0.6
    assert accuracy(healed, damage(x), y) > 0.85
    assert sum(correction in line for line in healed.describe(damage(x))) > 35


def test_most_clean_pictures_get_the_models_own_answer(healed, model):
    x = pictures(40)[0]
    alone = torch.tensor([line == "left alone" for line in healed.describe(x)])
    assert alone.sum() >= 34
    assert healed(x)[alone].equal(model(x)[alone])


def test_the_model_sees_what_corrected_shows_whatever_the_batch(healed, model, mixed):
    corrected = healed.corrected(mixed)
    assert corrected.before.equal(mixed)
    torch.testing.assert_close(model(corrected.after), healed(mixed))
    alone = torch.cat([healed.corrected(one).after for one in mixed.split(1)])
    torch.testing.assert_close(alone, corrected.after, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [(150, 203), (20, 33)])
def test_it_works_at_other_sizes_and_gives_finite_gradients(size, healed):
    x = faded(pictures(2, 256)[0][..., : size[0], : size[1]]).requires_grad_()
    assert healed.corrected(x).changes.sum(1).gt(0).all()
    (gradient,) = torch.autograd.grad(healed(x).sum(), x)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_it_saves_loads_and_detects(healed, model, mixed, tmp_path):
    sh.save(healed, tmp_path / "controller.safetensors")
    loaded = sh.load(tmp_path / "controller.safetensors", model)
    assert loaded(mixed).equal(healed(mixed))
    assert loaded.detect(mixed)[1:].le(0.05).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*size")
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_it_exports(suffix, healed, mixed, tmp_path):
    sh.export(healed, path := tmp_path / f"healed{suffix}", pictures(2)[0])
    if suffix == ".pt2":
        scores = torch.export.load(path).module()(mixed)
    else:
        session = onnxruntime.InferenceSession(path)
        scores = torch.tensor(session.run(None, {session.get_inputs()[0].name: mixed.numpy()})[0])
    torch.testing.assert_close(scores, healed(mixed), atol=0.05, rtol=0.01)


@pytest.mark.slow
def test_an_exported_file_takes_sizes_that_the_network_must_pad(small, tmp_path):
    small = copy.deepcopy(small)
    small.law.dead_band.edge.fill_(-torch.inf)
    small.law.chain.policies[-1][-2].bias.fill_(100)
    sh.export(small, path := tmp_path / "healed.pt2", pictures(2, 32)[0])
    exported = torch.export.load(path).module()
    for height, width in ((35, 45), (12, 12)):
        x = faded(pictures(3)[0][..., :height, :width])
        assert small.corrected(x).changes[:, -1].gt(0).any()
        torch.testing.assert_close(exported(x), small(x), atol=0.05, rtol=0.01)


def test_it_compiles_as_one_graph(healed, mixed):
    compiled = torch.compile(healed, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(mixed), healed(mixed), atol=0.05, rtol=0.01)


@pytest.mark.slow
def test_the_default_compiler_takes_steering_after_the_corrections(small):
    small, x = copy.deepcopy(small), faded(pictures(2, 32)[0])
    small.law.dead_band.edge.fill_(-torch.inf)
    with torch.no_grad():
        compiled = torch.compile(small, fullgraph=True)(x)
    torch.testing.assert_close(compiled, small(x), atol=0.05, rtol=0.01)


def test_a_report_shows_the_pictures_that_recovered(healed, model, command, tmp_path):
    x, y = pictures(30)
    sh.save(healed, tmp_path / "controller.safetensors")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    save_file({"x": x, "y": y}, tmp_path / "data.safetensors")
    (tmp_path / "run.toml").write_text(
        f"""
        data = {{ name = "arrays", path = "data.safetensors" }}
        model = {{ name = "factory", factory = "{__name__}:Direction", weights = "weights.pt" }}
        defences = [{{ saved = "controller.safetensors" }}]
        threats = [{{ name = "common-corruptions", corruptions = ["contrast"], severities = [4] }}]
        """
    )
    status, _, errors = command("run", tmp_path / "run.toml", "--out", tmp_path / "out")
    assert status == 0, errors
    assert "failures that were tried" in (tmp_path / "out/report.html").read_text()
    stored = load_file(tmp_path / "out/recovered.safetensors")
    assert model(stored["1/before"]).argmax(1).ne(stored["1/labels"]).all()
    assert healed(stored["1/before"]).argmax(1).eq(stored["1/labels"]).all()
    torch.testing.assert_close(
        healed.corrected(stored["1/before"]).after, stored["1/after"], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        ({"corrections": ["levls"]}, "levels"),
        ({"corrections": [], "steering": False}, "needs corrections"),
        ({"rank": 4, "steering": False}, "rank is for steering"),
    ],
)
def test_a_design_that_cannot_work_is_refused(controller, message, model):
    with pytest.raises(InputError, match=message):
        sh.heal(model, pictures(8), controller={"name": "feedback", **controller})


def test_training_the_steering_leaves_the_corrections_as_they_were(cnn, digits, monkeypatch):
    fitted, fit = {}, feedback_fit.fit_corrections

    def remembered(source, *arguments):
        seen = fit(source, *arguments)
        fitted.update(copy.deepcopy(source.chain.state_dict()))
        return seen

    monkeypatch.setattr(feedback_fit, "fit_corrections", remembered)
    monkeypatch.setattr(effort, "_corrections_work", lambda _: effort.Work(64, 64, 1))
    controller = {"name": "feedback", "corrections": ["levels", {"name": "network", "width": 4}]}
    healed = sh.heal(
        cnn, digits.train, controller=controller, trainer={"samples": 3000}, max_drop=0.05
    )
    assert len(healed.sites) > 1
    assert all(value.equal(fitted[key]) for key, value in healed.law.chain.state_dict().items())
    x, y = digits.test.take()
    assert accuracy(healed, faded(x), y) > accuracy(cnn, faded(x), y) + 0.2


def test_corrections_are_refused_for_a_table():
    controller = {"name": "feedback", "corrections": ["levels"]}
    with pytest.raises(InputError, match="one input is a picture"):
        sh.heal(nn.Linear(4, 2), (torch.rand(40, 4), torch.arange(40) % 2), controller=controller)


def test_bytes_are_pixels_for_a_published_image_model(model):
    published = Prepared(model, Preparation(shape=(3, SIDE, SIDE)))
    x = pictures(2)[0]
    assert next(any_batches((255 * x).round().byte(), published))[0].equal(x)


@pytest.mark.parametrize("exact", [[True, True], [True, False]])
def test_kept_pictures_come_back_exactly(exact):
    batches = [pictures(3)[0] + (0 if is_exact else 1e-3) for is_exact in exact]
    data = FittingData(lambda: ((batch, None) for batch in batches), None).thinned(10)
    assert data.samples.take()[0].equal(torch.cat(batches))
    assert (data.samples.source.dtype == torch.uint8) == all(exact)
