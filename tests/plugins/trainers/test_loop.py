"""Checkpoints and progress, which every trainer gets from the one loop."""

import re
import sys
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

import selfhealing as sh
from selfhealing._internal.progress import display as progress
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.harness.training.cache import train_once
from selfhealing.harness.training.checkpoints import checkpointing
from selfhealing.plugins.trainers import loop
from selfhealing.plugins.trainers.loop import TrainingLoop
from selfhealing.testing import toys

SHORT = {"epochs": 3, "batch_size": 260}  # five steps in each epoch of the digits
BOUND = {"name": "adversarial-loss", "eps": 0.05, "steps": 1, "level": 1}
TRAINERS = [
    {"name": "erm", "augment": True},
    {"name": "trades", "eps": 0.05, "steps": 1, "optimiser": "sgd"},
    {"name": "primal-dual", "requirements": [BOUND], "overtime": 0, "checked": 50},
]


def network():
    with seeded(1):
        layers = [nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 10)]
        return nn.Sequential(nn.Flatten(), *layers)


@pytest.fixture
def steps(monkeypatch):
    """Counts the optimiser's steps, and presses Ctrl-C before the one numbered `stop_at`."""

    class Steps:
        taken, stop_at = 0, None

    def before_step(*_):
        if Steps.taken == Steps.stop_at:
            Steps.taken, Steps.stop_at = 0, None
            raise KeyboardInterrupt
        Steps.taken += 1

    def watched(self, run=TrainingLoop.run):
        self.optimiser.register_step_pre_hook(before_step)
        run(self)

    monkeypatch.setattr(TrainingLoop, "run", watched)
    monkeypatch.setattr(
        loop, "SNAPSHOT_SPACING", float("inf")
    )  # so that no count follows the clock
    return Steps


def trained(spec, data, folder, model=None, seed=0):
    model = model or network()
    with checkpointing(folder), seeded(seed):
        build("trainer", {**SHORT, **spec}).train(model, data)
        return {**model.state_dict(), "next number": torch.rand(())}


@pytest.mark.filterwarnings("ignore:not met")
@pytest.mark.parametrize("spec", TRAINERS, ids=lambda spec: spec["name"])
@pytest.mark.parametrize(
    ("seconds", "snapshots", "left"),
    [(240, False, 5), (-1, False, 2), (240, True, 2)],
    ids=["killed after an epoch", "killed in a long epoch", "Ctrl-C"],
)
def test_a_stopped_run_resumes_to_the_same_weights(
    spec, seconds, snapshots, left, digits, steps, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "SAVE_SECONDS", seconds)
    monkeypatch.setattr(loop, "SNAPSHOT_SPACING", 0 if snapshots else float("inf"))
    whole = trained(spec, digits, None)
    steps.taken, steps.stop_at = 0, 13
    with pytest.raises(KeyboardInterrupt):
        trained(spec, digits, tmp_path)
    torch.testing.assert_close(trained(spec, digits, tmp_path), whole, rtol=0, atol=0)
    assert steps.taken == left
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_of_other_work_is_never_resumed(digits, steps, tmp_path):
    class Wrapped(nn.Module):  # as a controller is: what it calls is no part of its weights
        def __init__(self, scale):
            super().__init__()
            self.inner, self.after = network(), lambda scores: scale * scores

        def forward(self, inputs):
            return self.after(self.inner(inputs))

    erm, steps.stop_at = {"name": "erm"}, 13
    with pytest.raises(KeyboardInterrupt):
        trained(erm, digits, tmp_path, Wrapped(1))
    trained(erm, digits, tmp_path, Wrapped(2))
    trained(erm, digits, tmp_path, Wrapped(1), seed=1)
    trained({**erm, "weight_decay": 0}, digits, tmp_path, Wrapped(1))
    assert steps.taken == 3 * 15
    trained(erm, digits, tmp_path, Wrapped(1))
    assert steps.taken == 3 * 15 + 5


def test_fine_tuning_on_attacks_resumes_within_an_epoch(steps, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(loop, "SAVE_SECONDS", -1)
    first, texts = toys.language_model(), toys.sentences()
    trainer = build("trainer", {"name": "lora-at", "epochs": 2, "batch_size": 8})

    def tuned():
        reader = deepcopy(first)
        with checkpointing(tmp_path), seeded(0):
            trainer.train(reader, texts)
        return reader.model.state_dict()

    whole = tuned()
    steps.taken, steps.stop_at = 0, steps.taken - 1
    with pytest.raises(KeyboardInterrupt):
        tuned()
    torch.testing.assert_close(tuned(), whole, rtol=0, atol=0)
    assert steps.taken == 1


def test_a_runs_training_resumes_by_default(digits, steps):
    def run():
        trainer, model = build("trainer", {"name": "erm", **SHORT}), network()
        train_once(model, partial(trainer.train, model, digits), 0, trainer, digits.train)

    steps.stop_at = 14
    with pytest.raises(KeyboardInterrupt):
        run()
    run()
    assert steps.taken == 5


def test_training_finishes_without_a_cache_that_can_be_written(digits, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # no user can make a folder below a file, not even root
    monkeypatch.setenv("SELFHEALING_CACHE", str(tmp_path / "file"))
    trainer, model = build("trainer", {"name": "erm", **SHORT}), network()
    with pytest.warns(UserWarning, match="the trained weights aren't cached"):
        train_once(model, partial(trainer.train, model, digits), 0, trainer, digits.train)
    assert model[1].weight.equal(trained({"name": "erm"}, digits, None)["1.weight"])


def test_train_takes_any_trainer(digits):
    model, options = network(), {"name": "pgd-at", "eps": 0.05, "steps": 2}
    result = sh.train(model, digits, trainer=options, **SHORT)
    assert result.accuracy["held_out"].n == len(digits.test)
    assert not model[1].weight.equal(network()[1].weight)
    assert model[1].weight.equal(trained(options, digits, None)["1.weight"])


def test_train_fine_tunes_a_language_model():
    pytest.importorskip("peft")
    reader, texts = toys.language_model(), toys.sentences()
    given = {"model": reader.model, "data": texts, "tokenizer": reader.tokenizer}
    with pytest.raises(sh.InputError, match="needs the trainer 'lora'"):
        sh.train(**given)
    before = reader.scores(reader.encode(texts.texts))
    result = sh.train(**given, trainer="lora", held_out=texts, learning_rate=0.01)
    after = reader.scores(reader.encode(texts.texts))
    losses = [nn.functional.cross_entropy(each, texts.labels).item() for each in (before, after)]
    assert losses[0] > losses[1] == pytest.approx(result.loss["held_out"].value)


@pytest.fixture
def slow(monkeypatch):
    """Any work counts as long."""
    for name in ("QUIET_SECONDS", "TERMINAL_SECONDS", "LOG_SECONDS"):
        monkeypatch.setattr(progress, name, 0)


def test_long_training_logs_its_step_loss_and_time_left_in_whole_lines(digits, slow, capsys):
    trained({"name": "erm"}, digits, None)
    out, err = capsys.readouterr()
    assert not out
    assert "\r" not in err
    assert re.search(r"\nTraining: 2/15, epoch 1 of 3, loss 2\.\d+, .+, \d\d:\d\d left\n", err)


def test_a_terminal_keeps_one_line_and_clears_it(slow, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(progress.track(range(9), "Work")) == list(range(9))
    *drawn, blank, end = capsys.readouterr().err.split("\r")
    assert drawn[-1].startswith("Work: 9/9")
    assert (blank.strip(), end) == ("", "")


def test_quick_work_and_silenced_work_show_nothing(capsys, monkeypatch):
    list(progress.track(range(100), "Quick"))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("SELFHEALING_PROGRESS", "0")
    list(progress.track(range(1000), "Silenced"))
    assert not capsys.readouterr().err
