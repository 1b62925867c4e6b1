"""`Lagrangian` in a user's loop."""

import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import selfhealing as sh

PARITY = [{"name": "demographic-parity", "level": 0.02}]
NAMES = ["f", "m"]


def people(count, seed=0):
    random = torch.Generator().manual_seed(seed)
    groups = (torch.rand(count, generator=random) < 0.7).long()
    x = torch.randn(count, 3, generator=random) + groups[:, None] * torch.tensor([1.0, 0, 2])
    return x, (x[:, 0] + x[:, 1] + 0.5 * torch.randn(count, generator=random) > 0.7).long(), groups


def linear(outputs=2):
    torch.manual_seed(0)
    return nn.Linear(3, outputs)


def run(model, lagrangian, data, batches, optimiser=None, loss=functional.cross_entropy, parts=1):
    x, y, groups = data
    optimiser = optimiser or torch.optim.SGD(model.parameters(), 0.2)
    for batch in batches:
        for rows in batch.chunk(parts):
            scores = model(x[rows])
            ((loss(scores, y[rows]) + lagrangian(scores, y[rows], groups[rows])) / parts).backward()
        optimiser.step()
        optimiser.zero_grad()
        lagrangian.step()
    return model


def gap_and_accuracy(model, data):
    said = model(data[0]).argmax(1)
    gaps = [abs(said[data[2] == group].float().mean() - said.float().mean()) for group in (0, 1)]
    return float(max(gaps)), float(said.eq(data[1]).float().mean())


@pytest.mark.parametrize("parts", [1, 4])
def test_it_reaches_what_train_does_even_if_accumulated_batches_lack_a_group(parts):
    data, test = people(6000), people(20_000, 1)
    batches = [rows[data[2][rows].argsort()] for rows in torch.randint(6000, (300, 256))]
    model = run(linear(), sh.Lagrangian(PARITY, NAMES), data, batches, parts=parts)
    sh.train(theirs := linear(), data, PARITY, confidence=None)
    (gap, accuracy), (_, their_accuracy) = (gap_and_accuracy(own, test) for own in (model, theirs))
    assert gap < 0.06
    assert accuracy > their_accuracy - 0.02


def test_a_multiplier_is_the_closed_forms_for_a_gap_in_mean_predictions():
    """With x the group, the loss is (w − 1)²/4 and the gap w/2, so λ = 1 − 2·level."""
    groups = torch.arange(64) % 2
    lagrangian = sh.Lagrangian([{"name": "mean-disparity", "level": 0.1, "groups": ["m"]}], NAMES)
    data, model = (groups[:, None] - 0.5, groups.float(), groups), nn.Linear(1, 1)
    run(
        model,
        lagrangian,
        data,
        [torch.arange(64)] * 600,
        loss=lambda s, y: (s[:, 0] - y).square().mean(),
    )
    assert model.weight.item() == pytest.approx(0.2, abs=0.005)
    assert lagrangian.multipliers["mean prediction of m, above"] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("trainer", ["primal-dual", {"name": "resilient", "cost": 2}])
def test_it_resumes_exactly_from_its_state(trainer):
    data, batches = people(2000), torch.randint(2000, (24, 64))
    requirements = [*PARITY, {"name": "precision", "level": 0.95}]
    whole, first, second = (sh.Lagrangian(requirements, NAMES, trainer=trainer) for _ in range(3))
    expected, model = run(linear(), whole, data, batches), run(linear(), first, data, batches[:11])
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert run(model, second, data, batches[11:]).weight.equal(expected.weight)
    assert second.multipliers == whole.multipliers
    assert max(whole.multipliers.values()) > 0


def test_autocast_names_one_logit_evaluation_and_an_overflow():
    (x, y, groups), model = people(500), linear(1)
    plain, other = sh.Lagrangian(PARITY, NAMES), sh.Lagrangian(PARITY, NAMES)
    for _ in range(3):
        plain(model(x).bfloat16(), y, groups)
        with torch.autocast("cpu", torch.bfloat16):
            term = other(
                model.weight.sum() * 0 + model_scores(model, x), y.float(), np.array(NAMES)[groups]
            )
        with torch.no_grad():
            assert other(model(x[:9]), y[:9], groups[:9]) == 0
        other(model(x) * torch.nan, y, groups)
        plain.step()
        other.step()
    assert term.dtype == torch.float32
    assert other.multipliers == plain.multipliers


def model_scores(model, x):
    with torch.autocast("cpu", enabled=False):
        return model(x).bfloat16()


WORKER = """
import sys, torch, selfhealing as sh
from tests.plugins.trainers.lagrangian.test_own_loop import *
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
model, lagrangian = nn.parallel.DistributedDataParallel(linear()), sh.Lagrangian(PARITY, NAMES)
run(model, lagrangian, people(2560), torch.arange(2560).view(-1, 2, 32)[:, rank])
torch.save(lagrangian.multipliers, f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="gloo's loopback is named differently")
def test_two_processes_give_the_multipliers_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = ([sys.executable, "-c", WORKER, rank, str(tmp_path)] for rank in "01")
    workers = [subprocess.Popen(command, cwd=Path(__file__).parents[4]) for command in commands]
    run(
        linear(),
        alone := sh.Lagrangian(PARITY, NAMES),
        people(2560),
        torch.arange(2560).view(-1, 64),
    )
    assert [worker.wait(300) for worker in workers] == [0, 0]
    assert max(alone.multipliers.values()) > 0.05
    for rank in "01":
        assert torch.load(tmp_path / f"{rank}.pt") == pytest.approx(alone.multipliers, abs=1e-6)


def test_the_guides_hugging_face_trainer_closes_the_gap(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Network(nn.Linear):
        def forward(self, x, labels):
            return {
                "logits": (logits := super().forward(x)),
                "loss": functional.cross_entropy(logits, labels),
            }

    guide = (Path(__file__).parents[4] / "docs/requirements.md").read_text("utf-8")
    names, data = {"lagrangian": sh.Lagrangian(PARITY, NAMES)}, people(3000)
    exec(re.search(r"```python\n(import transformers.*?)```", guide, re.S)[1], names)
    options = {"learning_rate": 0.05, "per_device_train_batch_size": 64, "save_strategy": "no"}
    options |= {"gradient_accumulation_steps": 2, "num_train_epochs": 15, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        tmp_path, remove_unused_columns=False, report_to=[], **options
    )
    rows = [
        dict(zip(("x", "labels", "groups"), row, strict=True)) for row in zip(*data, strict=True)
    ]
    model = Network(3, 2)
    names["FairTrainer"](
        model, arguments, train_dataset=rows, callbacks=[names["Ascent"]()]
    ).train()
    gap, accuracy = gap_and_accuracy(lambda x: model(x, data[1])["logits"], data)
    assert gap < 0.05
    assert accuracy > 0.75


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sh.Lagrangian([{"name": "smoothness", "level": 1}]), "runs the model"),
        (lambda: sh.Lagrangian(PARITY, "sex"), "list of the groups' names"),
        (
            lambda: sh.Lagrangian(PARITY, NAMES, trainer={"name": "resilient", "epochs": 3}),
            "epochs",
        ),
        (lambda: sh.Lagrangian(PARITY, NAMES).step(), "before its first step"),
        (
            lambda: sh.Lagrangian(PARITY, NAMES)(linear()(torch.ones(2, 3)), [0, 1]),
            "each sample's group",
        ),
        (lambda: sh.Lagrangian(PARITY, NAMES)(linear()(torch.ones(2, 3)), [0, 1], [0, 2]), "group"),
        (lambda: sh.Lagrangian(PARITY, NAMES)(torch.ones(2, 2), [0, 1], [0, 1]), "no gradient"),
        (lambda: sh.Lagrangian(PARITY, NAMES).load_state_dict({}), "other requirements"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(sh.InputError, match=message):
        make()
