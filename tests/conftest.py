"""Fixtures that several test modules share."""

import os
from pathlib import Path

import pytest
import torch

from selfhealing._internal.torch.state import seeded
from selfhealing.cli.main import main
from selfhealing.datasets.digits import Digits
from selfhealing.plugins.models.small import CNN, MLP
from selfhealing.plugins.trainers.erm import ERM

pytest_plugins = ["tests.language_models"]

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SELFHEALING_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    with seeded(0):
        yield


@pytest.fixture
def device():
    """The device that SELFHEALING_TEST_DEVICE names, as `tox -e gpu` sets it, or else the CPU."""
    return torch.device(os.environ.get("SELFHEALING_TEST_DEVICE", "cpu"))


@pytest.fixture(params=[False, True], ids=["eager", "scripted"])
def scripted(request):
    """Whether to test on TorchScript, which torch 2.16 can no longer make."""
    if request.param and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")
    return request.param


@pytest.fixture
def command(capsys):
    """Run the command line in this process; returns (exit status, stdout, stderr)."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(each) for each in arguments])
        return (stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def real_data():
    """Returns a path in SELFHEALING_DATA, or skips the test when it isn't there."""

    def find(name):
        path = Path(os.environ.get("SELFHEALING_DATA", "unset")) / name
        if not path.exists():
            pytest.skip(f"SELFHEALING_DATA has no {name}")
        return path

    return find


@pytest.fixture
def real_models():
    """The folder SELFHEALING_MODELS, or skips the test when it isn't there."""
    path = Path(os.environ.get("SELFHEALING_MODELS", "unset"))
    return path if path.is_dir() else pytest.skip("SELFHEALING_MODELS is no folder")


@pytest.fixture(scope="session")
def digits():
    return Digits().load()


def _trained(architecture, data):
    with seeded(0):
        model = architecture.build(data)
        ERM(epochs=25, learning_rate=0.01).train(model, data)
    return model


@pytest.fixture(scope="session")
def mlp(digits):
    """A trained model that tests share: copy it before changing it."""
    return _trained(MLP(hidden=(48, 32)), digits)


@pytest.fixture(scope="session")
def cnn(digits):
    """A trained model that tests share: copy it before changing it."""
    return _trained(CNN(width=8, hidden=32), digits)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("device")
        if {"real_data", "real_models"} & {*item.fixturenames}:
            item.add_marker("slow")
