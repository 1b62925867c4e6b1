"""What `heal` says about its cost, how it keeps to `minutes`, and what Ctrl-C leaves.

The clock is a count of the model's passes, so no test depends on the machine's speed.
"""

import re
import signal
from itertools import count

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import selfhealing as sh

SECONDS_PER_PASS = 0.01
CLOCKS = {
    "selfhealing.harness.healing.heal": ["monotonic"],
    "selfhealing.harness.healing.fitting": ["monotonic", "perf_counter"],
    "selfhealing.plugins.feedback.effort": ["perf_counter"],
    "selfhealing.plugins.trainers.erm": ["monotonic"],
}


@pytest.fixture
def clock(mlp, monkeypatch):
    """Return the seconds so far. A pass with gradients takes three times as long."""
    seconds = [1.0]

    def tick(_module, inputs):
        seconds[0] += SECONDS_PER_PASS * len(inputs[0]) * (3 if torch.is_grad_enabled() else 1)

    for module, names in CLOCKS.items():
        for name in names:
            monkeypatch.setattr(f"{module}.{name}", lambda: seconds[0])
    with next(mlp.children()).register_forward_pre_hook(tick):
        yield lambda: seconds[0] - 1


def test_the_forecast_is_near_the_time_that_the_fit_then_takes(
    clock, mlp, digits, capsys, monkeypatch
):
    monkeypatch.delenv("SELFHEALING_PROGRESS", raising=False)
    sh.heal(mlp, digits.train, trainer={"samples": 8000}, max_drop=0.05)
    said = re.search(r"task classes.* roughly (\d+) min and [\d.]+ GB", capsys.readouterr().err)
    assert int(said[1]) == pytest.approx(clock() / 60, rel=0.2)


@pytest.mark.filterwarnings("ignore:with the settings")
def test_no_time_is_promised_for_an_embedding_that_trains_its_own_networks(
    clock, mlp, digits, capsys, monkeypatch
):
    monkeypatch.delenv("SELFHEALING_PROGRESS", raising=False)
    sh.heal(mlp, digits.train, embedding={"name": "autoencoder", "epochs": 2})
    assert clock() > 60 and "roughly" not in capsys.readouterr().err


def test_the_forecast_changes_no_result(mlp, digits, monkeypatch):
    loader, outputs = DataLoader(TensorDataset(*digits.train.take()), 64, shuffle=True), []
    for shown in "01":
        monkeypatch.setenv("SELFHEALING_PROGRESS", shown)
        healed = sh.heal(mlp, loader, trainer={"samples": 1000}, max_drop=0.1)
        outputs.append(healed.with_p_values(digits.test.take()[0] / 3))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize("minutes", [1, 4])
@pytest.mark.parametrize("options", [{"max_drop": 0.05}, {"eps": 0.05}], ids=["feedback", "threat"])
def test_minutes_bounds_the_whole_call_to_within_a_fifth(minutes, options, clock, mlp, digits):
    sh.heal(mlp, digits.train, minutes=minutes, **options)
    assert clock() / 60 == pytest.approx(minutes, rel=0.2)


def pressing_ctrl_c(*at):
    """Return a disturbance that sends the signal on those of its calls."""
    calls = count(1)

    def dimmed(x):
        if next(calls) in at:
            signal.raise_signal(signal.SIGINT)
        return x / 4

    return dimmed


@pytest.fixture
def quiet(monkeypatch):
    monkeypatch.setenv("SELFHEALING_PROGRESS", "0")  # a rehearsal would call the disturbance
    # A process that was started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield {"trainer": {"samples": 100 * 32}, "max_drop": 0.05}
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_returns_what_was_learned_after_the_clean_check(quiet, cnn, digits):
    healed = sh.heal(cnn, digits.train, disturbances=pressing_ctrl_c(70), **quiet)
    x, y = digits.test.take()
    before, after = (model(x / 4).argmax(1).eq(y).float().mean() for model in (cnn, healed))
    assert after > before + 0.3
    assert healed.summary()["interrupted"]
    assert healed.summary()["drop_bound"] <= 0.05
    assert all(weight.grad is None for weight in healed.parameters())


def test_a_second_ctrl_c_aborts(quiet, mlp, digits):
    with pytest.raises(KeyboardInterrupt):
        sh.heal(mlp, digits.train, disturbances=pressing_ctrl_c(5, 6), **quiet)


def test_one_ctrl_c_during_the_checks_loses_nothing(quiet, mlp, digits):
    whole = sh.heal(mlp, digits.train, disturbances=pressing_ctrl_c(), **quiet)
    late = sh.heal(mlp, digits.train, disturbances=pressing_ctrl_c(106), **quiet)
    assert late.summary() == whole.summary()
    with pytest.raises(KeyboardInterrupt):
        sh.heal(mlp, digits.train, disturbances=pressing_ctrl_c(106, 107), **quiet)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
