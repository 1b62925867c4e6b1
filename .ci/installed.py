"""Use an installed selfhealing as a new user would, from an empty folder."""

import json
import subprocess
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from sklearn.datasets import load_digits

import selfhealing as sh

NETWORK = """\
from torch import nn

def build():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
"""
SUBJECT = "--model net.py:build --weights net.safetensors --data clean.npz"


def command(words, status=0):
    done = subprocess.run(["selfhealing", *words.split()], stdout=subprocess.PIPE, text=True)
    assert done.returncode == status, f"`selfhealing {words}` ended with {done.returncode}"
    return done.stdout


assert "site-packages" in sh.__file__, f"{sh.__file__} is not an installed copy"
Path("net.py").write_text(NETWORK)
x, y = load_digits(return_X_y=True)
x = np.float32(x / 16)
torch.manual_seed(0)
sh.train(model := sh.pretrained("net.py:build"), (x[:600], y[:600]), learning_rate=0.01)
safetensors.torch.save_model(model, "net.safetensors")
np.savez("clean.npz", x=x[600:], y=y[600:])
np.save("faded.npy", 0.4 + 0.2 * x[:200])

command("run digits")
assert Path("runs/digits/report.html").is_file()
command(f"heal {SUBJECT} --out controller.safetensors")
sh.load("controller.safetensors", model)
assert json.loads(command(f"monitor {SUBJECT} faded.npy --json", status=1))["alarm"]
command("verify")
