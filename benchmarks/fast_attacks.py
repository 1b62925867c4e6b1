"""Adaptive Auto Attack (Liu et al., 2022) and the minimum-margin attack (Gao et al., 2022).

Both run from their authors' repositories, liuye6666/adaptive_auto_attack and Sjtubrian/MM-attack,
which `--outside` must hold. They are written for CUDA, folders of pictures and an older NumPy, so
only those are replaced as their source is read.
"""

import ast
import contextlib
import io
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

_FOR_THIS_MACHINE = {
    ".cuda()": "",
    "'cuda'": "'cpu'",
    '"cuda"': '"cpu"',
    "torch.cuda.random.manual_seed": "torch.manual_seed",
    "np.bool)": "bool)",
    "np.int)": "int)",
}


def _definitions(file, **names):
    """Run a file's functions and classes, without its imports or its script."""
    source = file.read_text("utf-8")
    for old, new in _FOR_THIS_MACHINE.items():
        source = source.replace(old, new)
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    usual = {name: __import__(name) for name in ("datetime", "math", "os", "random", "time")}
    names = {**usual, "np": np, "torch": torch, "nn": torch.nn, "F": torch.nn.functional, **names}
    exec(compile(tree, str(file), "exec"), names)
    return names


def minimum_margin(outside, model, x, y, eps):
    """Return (CPU seconds, robust accuracy) for the authors' MM3, MM9 and MM+."""
    folder = outside / "MM-attack"
    attack = _definitions(folder / "attack_apgd.py")["APGDAttack_targeted"]
    run = _definitions(folder / "attack_generator.py", APGDAttack_targeted=attack)
    loader, points = DataLoader(TensorDataset(x, y), len(x)), []
    for steps, targets in ((20, 3), (20, 9), (100, 9)):
        start = time.process_time()
        _, robust, _ = run["eval_robust_mm_sequential"](model, loader, steps, eps, "mm", targets)
        points.append((time.process_time() - start, robust))
    return points


def adaptive_auto(outside, model, x, y, eps):
    """Return (CPU seconds, robust accuracy) after each of its restarts, with its own settings."""
    import pandas as pd

    def loader(batch_size, dataframe, **_):
        rows = torch.tensor(dataframe.index.to_numpy())
        return ({"img": x[part], "lab": y[part]} for part in rows.split(batch_size) if len(part))

    def note(line, *_):
        if isinstance(line, str) and "robust acc:" in line:
            robust = float(line.partition("robust acc:")[2].split()[0])
            points.append((time.process_time() - start, robust))

    files = SimpleNamespace(
        glob=lambda _: [f"{label}/{row}" for row, label in enumerate(y.tolist())]
    )
    names = _definitions(
        outside / "adaptive_auto_attack/Adaptive_Auto_Attack_main.py",
        Dataset=object,
        Variable=torch.autograd.Variable,
        optim=torch.optim,
        device="cpu",
        glob=files,
        pd=pd,
        trange=range,
        print=note,
    )
    names["mytest_loader"], points, start = loader, [], time.process_time()
    data = {28: "mnist", 32: "cifar10", 224: "imagenet"}[x.shape[-1]]
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        names["Adaptive_Auto_white_box_attack"](model, "cpu", eps, True, 128, 1000, "", data)
    return points
