import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from selfhealing.harness.core import stats

EXPERIMENT = """
kind = "robustness"
samples = 40
effort = "quick"
data = "set.npz"
model = { name = "own_network:make", weights = "weights.safetensors", arguments = { width = 10 } }

[[defences]]
embedding = { name = "pca", rank = 20 }

[[threats]]
norm = "linf"
eps = "16/255"
"""
NETWORK = """
from torch import nn
def make(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width))
"""


@pytest.fixture
def project(tmp_path, digits, monkeypatch):
    """A user's folder: their data, code, weights and experiment."""
    monkeypatch.setattr(stats, "_MOST_PAIRS", 3)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "own_network", raising=False)
    x, y = digits.train.take(slice(400))
    np.savez(tmp_path / "set.npz", x=x, y=y)
    weight = torch.linalg.lstsq(
        x.flatten(1), nn.functional.one_hot(y).float(), driver="gelsd"
    ).solution
    state = {"1.weight": weight.T.contiguous(), "1.bias": torch.zeros(10)}
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    (tmp_path / "own_network.py").write_text(NETWORK)
    (tmp_path / "exp.toml").write_text(EXPERIMENT)
    return tmp_path


@pytest.fixture
def run(project, command):
    def started(*arguments, out="out"):
        status, stdout, stderr = command(
            "run", project / "exp.toml", "--out", project / out, "--json", *arguments
        )
        assert status == 0, stderr
        return [{**row, "overhead": None} for row in json.loads(stdout)["rows"]]

    return started
