import hashlib
import json
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from selfhealing.harness.core.identity import digest, weights_digest
from selfhealing.harness.training.cache import train_once

CODE = """
import functools
import numpy as np
import helper
from torch import nn

LIMITS = {"most": [1, 2]}

@functools.cache
def inner():
    return 3

class Net(nn.Module):
    scale = 4

    def __init__(self):
        super().__init__()
        self.table, self.order, self.kinds = np.arange(5), [6, 0], {"a", "b", "c"}
        self.act = lambda x: x * 7
        self.register_forward_hook(lambda *given: given[2] + 8)

    def forward(self, x, shift=9):
        from late import extra
        return x * LIMITS["most"][0] * inner() * helper.factor() * extra + np.loadtxt("cut.txt")
"""
FILES = {
    "helper.py": "BASE = 10\ndef factor():\n    return BASE\n",
    "late.py": "extra = 11\n",
    "cut.txt": "12\n",
}


@pytest.fixture
def identity_of(tmp_path, monkeypatch):
    """The hash of the model in CODE, run as a notebook's cell is, after one edit to any file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edited(old="", new=""):
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        names = {"__name__": "notebook"}
        try:
            exec(CODE.replace(old, new), names)
            return digest(names["Net"]())
        finally:
            del sys.modules["helper"]
            sys.modules.pop("late", None)

    return edited


@pytest.mark.parametrize(
    "old", ["[1", "n 3", "= 4", "(5", "[6", "* 7", "+ 8", "=9", "= 10", "= 11", "12"]
)
def test_any_change_in_code_attributes_or_files_is_seen(identity_of, old):
    assert identity_of() == identity_of() != identity_of(old, old + "0")


def test_closures_and_arguments_count():
    def scaled(factor):
        return lambda x: x * factor

    assert digest(scaled(np.ones(2))) == digest(scaled(np.ones(2))) != digest(scaled(np.zeros(2)))
    assert digest(partial(torch.clamp, min=0)) != digest(partial(torch.clamp, min=1))
    assert digest(torch.relu) != digest(torch.tanh)


def test_what_cannot_be_identified_matches_nothing():
    model = nn.Linear(1, 1)
    model.lock = threading.Lock()
    with pytest.warns(UserWarning, match="lock can't be identified"):
        assert digest(model) != digest(model)


@pytest.mark.slow
def test_another_process_finds_the_same_identity(identity_of, tmp_path):
    script = f"names = {{'__name__': 'notebook'}}\nexec({CODE!r}, names)\n"
    script += "from selfhealing.harness.core.identity import digest\nprint(digest(names['Net']()))"
    here = identity_of()
    there = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert there.stdout.strip() == here, there.stderr


def test_the_weights_digest_is_the_one_that_stored_controllers_hold():
    model = nn.Linear(2, 1, bias=False)
    raw = hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest()
    text = json.dumps([{"weight": ["torch.float32", [1, 2], raw]}])
    assert weights_digest(model) == hashlib.sha256(text.encode()).hexdigest()


def test_the_weights_cache_tells_functions_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFHEALING_CACHE", str(tmp_path))

    def trained(function):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        train_once(model, lambda: function(model.weight), 0, function)
        return model.weight.item()

    assert trained(lambda weight: nn.init.constant_(weight, 1)) == 1
    assert trained(lambda weight: nn.init.constant_(weight, 2)) == 2


@pytest.mark.filterwarnings("error:.*can't be identified")
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_layer_is_known_by_its_weights(layer):
    def made(seed):
        torch.manual_seed(seed)
        return layer(3, 4)

    assert digest(made(0)) == digest(made(0)) != digest(made(1))
