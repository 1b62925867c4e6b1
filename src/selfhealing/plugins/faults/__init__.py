"""Faults in a model's weights, for `with_fault`, `evaluate` and experiments."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_faults() -> Iterator[Ref]:
    compression, hardware = f"{__name__}.compression", f"{__name__}.hardware"
    yield Ref("rounding", f"{compression}:Rounding", "Rounds weights, and perhaps activations")
    yield Ref("pruning", f"{compression}:Pruning", "Sets each layer's smallest weights to zero")
    yield Ref("weight-noise", f"{hardware}:WeightNoise", "Adds Gaussian noise to the weights")
    yield Ref("stuck-weights", f"{hardware}:StuckWeights", "Holds weights at zero or an extreme")
    yield Ref("bit-flips", f"{hardware}:BitFlips", "Flips bits of weights that are whole numbers")
    yield Ref("drift", f"{hardware}:Drift", "Lets each weight decay as an analogue memory's does")
