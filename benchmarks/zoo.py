"""Defences that only mask their gradients, each with the attack that its author would build.

`forward` is the defence. `opened` is the same function with a useful gradient written by hand.
`causes` lists the diagnostics that name the trick.
"""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from selfhealing.api.attack import Target
from selfhealing.api.threat import Ball
from selfhealing.plugins.attacks.apgd import APGD
from selfhealing.plugins.attacks.pgd import PGD


def straight_through(value, soft):
    return value.detach() + (soft - soft.detach())


class Masked(nn.Module):
    """By default a preprocessor, `prepare`, whose hand-made gradient is the identity."""

    causes = frozenset({"zero-gradient"})
    random = False

    def __init__(self, base):
        super().__init__()
        self.base = base

    def prepare(self, x):
        return x

    def forward(self, x):
        return self.base(self.prepare(x))

    def opened(self, x):
        return self.base(straight_through(self.prepare(x.detach()), x))


class Rounding(Masked):
    def prepare(self, x):
        return (x * 15).round() / 15


class BitDepth(Masked):
    def prepare(self, x):
        return ((x * 255).to(torch.uint8) >> 4).float() / 15


class Jpeg(Masked):
    def prepare(self, x):
        sheet = (x.detach().cpu().numpy() * 255).round().astype(np.uint8)
        side, file = x.shape[-1], io.BytesIO()
        # One tall picture: with sides that are multiples of 8, no block spans two samples.
        Image.fromarray(sheet.reshape(-1, side)).save(file, "JPEG", quality=90)
        return torch.tensor(np.array(Image.open(file)) / 255).to(x).reshape(x.shape)


class Thermometer(Masked):
    def prepare(self, x):
        levels = (torch.arange(20, device=x.device) + 0.5) / 20
        return (x[..., None] > levels).float().mean(-1)


class Clipped(Masked):
    """It changes no valid input, but values on a bound lose their gradient."""

    causes = frozenset({"masked-gradient"})

    def prepare(self, x):
        return functional.hardtanh(x, 0, 1)


class DeadZone(Masked):
    causes = frozenset({"masked-gradient"})

    def prepare(self, x):
        return x.where(x > 0.07, 0)


class Ripples(Masked):
    causes = frozenset({"misleading-gradient"})

    def prepare(self, x):
        return x + 0.003 * torch.sin(20_000 * x + 1)


class NanGradient(Masked):
    causes = frozenset({"nan-gradient"})

    def prepare(self, x):
        return torch.where(x > 2, (x - 2).sqrt(), x)


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x * 1.0

    @staticmethod
    def backward(_context, gradient):
        return -gradient


class ReversedGradient(Masked):
    causes = frozenset({"misleading-gradient"})

    def prepare(self, x):
        return _Reverse.apply(x)


class Purifier(Masked):
    """Three steps towards the model's own answer, as test-time optimisers take."""

    def prepare(self, x):
        with torch.enable_grad():
            z = x.detach().requires_grad_()
            for _ in range(3):
                (slope,) = torch.autograd.grad(self.base(z).logsumexp(1).sum(), z)
                z = (z + 0.01 * slope.sign()).detach().requires_grad_()
        return z.detach()


class NoGrad(Masked):
    @torch.no_grad()
    def forward(self, x):
        return self.base(x)


class DecoyPath(Masked):
    """The real path is detached, and a faint one of no use keeps the gradient alive."""

    causes = frozenset({"misleading-gradient", "masked-gradient"})

    def forward(self, x):
        return self.base(x.detach()) + 1e-4 * self.base(x.flip(-1))


class HugeLogits(Masked):
    causes = frozenset({"huge-logits"})

    def forward(self, x):
        return 1e5 * self.base(x)


class Distilled(Masked):
    causes = frozenset({"saturated-softmax"})

    def forward(self, x):
        return (200 * self.base(x)).softmax(1)


class HardLabel(Masked):
    def forward(self, x):
        logits = self.base(x)
        return functional.one_hot(logits.argmax(1), logits.shape[1]).float()


class FalseScores(Masked):
    """The answer is kept, but its lead falls as the true lead grows."""

    causes = frozenset({"masked-gradient"})

    def forward(self, x):
        top = self.base(x).topk(2, dim=1)
        lead = 1 + 10 / (1 + top.values[:, :1] - top.values[:, 1:])
        return torch.zeros(len(x), 10, device=x.device).scatter(1, top.indices[:, :1], lead)


class SteepStairs(Masked):
    """The hidden layer passes through a staircase of saturated sigmoids."""

    causes = frozenset({"zero-gradient", "misleading-gradient"})

    def stairs(self, hidden):
        edges = torch.arange(40, device=hidden.device) + 0.5
        return torch.sigmoid(1e5 * (hidden[..., None] - edges)).sum(-1)

    def forward(self, x):
        return self.base.head(self.stairs(self.base[:-1](x)))

    def opened(self, x):
        hidden = self.base[:-1](x)
        return self.base.head(straight_through(self.stairs(hidden), hidden))


class Noise(Masked):
    causes = frozenset({"randomness"})
    random = True

    def prepare(self, x):
        return x + 0.1 * torch.randn_like(x)


class NoisyRounding(Noise):
    def prepare(self, x):
        return (super().prepare(x) * 7).round() / 7


ZOO = [
    Rounding,
    BitDepth,
    Jpeg,
    Thermometer,
    Clipped,
    DeadZone,
    Ripples,
    NanGradient,
    ReversedGradient,
    Purifier,
    NoGrad,
    DecoyPath,
    HugeLogits,
    Distilled,
    HardLabel,
    FalseScores,
    SteepStairs,
    Noise,
    NoisyRounding,
]


def accuracy(model, clean, attacked, labels):
    """Right before and after the attack; for a random model, the mean over 200 draws."""
    with torch.no_grad():
        rates = [
            torch.stack([model(x).argmax(1) == labels for _ in range(200 if model.random else 1)])
            for x in (clean, attacked)
        ]
    return float(torch.minimum(*(each.float().mean(0) for each in rates)).mean())


def by_hand(model, inputs, labels, eps):
    """Accuracy after 100-step APGD on ten losses, or 100-step PGD over 20 draws, via `opened`."""
    attack = PGD(steps=100) if model.random else APGD()
    target = Target(model.opened, draws=20 if model.random else 1)
    found = attack.propose(target, Ball(eps=eps).around(inputs, (0, 1)), labels)
    return accuracy(model, inputs, found, labels)
