"""Faults of memory that varies and ages (the dissertation's §1.2.1)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.fault import Fault
from selfhealing.api.options import Number


class WeightNoise(Fault):
    """Independent Gaussian noise on each weight."""

    strength: ClassVar[str] = "std"
    std: Number = Field(default=0.3, ge=0)
    """The noise's standard deviation, over that of the layer's weights."""

    def damaged(self, weight: Tensor) -> Tensor:
        return weight + self.std * weight.std(correction=0) * torch.randn_like(weight)


class StuckWeights(Fault):
    """Cells that no longer take a value. Each holds zero, or the layer's largest magnitude."""

    strength: ClassVar[str] = "share"
    share: Number = Field(default=0.01, ge=0, le=1)
    """The chance that a weight is stuck."""
    high: Number = Field(default=0.2, ge=0, le=1)
    """The chance that a stuck weight has the largest magnitude, with either sign."""

    def damaged(self, weight: Tensor) -> Tensor:
        is_high = torch.rand_like(weight) < self.high
        stuck = is_high * torch.randn_like(weight).sign() * weight.abs().max()
        return stuck.where(torch.rand_like(weight) < self.share, weight)


class BitFlips(Fault):
    """Stores each layer in two's complement with one step, and flips each bit independently."""

    strength: ClassVar[str] = "share"
    share: Number = Field(default=0.004, ge=0, le=1)
    """The chance that a bit flips."""
    bits: int = Field(default=8, ge=2, le=16)
    """Bits for each weight."""

    def damaged(self, weight: Tensor) -> Tensor:
        half = 2 ** (self.bits - 1)
        step = weight.abs().max().clamp(min=1e-30) / (half - 1)
        # Adding `half` only inverts the sign bit, so flips act on the sum as on the number.
        codes = (weight / step).round().int() + half
        for bit in range(self.bits):
            codes ^= (torch.rand_like(weight) < self.share).int() << bit
        return torch.mul(codes - half, step)


class Drift(Fault):
    """Conductance drift in phase-change memory: a weight decays as (t/t₀)^−ν, with its own ν.

    See Joshi et al. (2020) for the law. Here t₀ is one second.
    """

    strength: ClassVar[str] = "seconds"
    seconds: Number = Field(default=3600, ge=1)
    """The time since the weights were written."""
    exponent: Number = Field(default=0.06, ge=0)
    """The mean of ν."""
    spread: Number = Field(default=0.02, ge=0)
    """Its standard deviation. No ν is negative."""

    def damaged(self, weight: Tensor) -> Tensor:
        exponents = (self.exponent + self.spread * torch.randn_like(weight)).clamp(min=0)
        return weight * torch.pow(self.seconds, -exponents)
