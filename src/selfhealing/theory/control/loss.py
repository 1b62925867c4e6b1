"""The running loss of Equation 3.2, and the projections that it measures distance with."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, equal
from selfhealing.api.control import Embedding, Site
from selfhealing.plugins.embeddings.pca import PCA
from selfhealing.plugins.embeddings.tucker import Tucker
from selfhealing.theory.control.draws import SAMPLERS, Array, off
from selfhealing.theory.control.networks import INVERTIBLE, Network
from selfhealing.theory.control.optimum import minimiser
from selfhealing.theory.control.shipped import ControlledNetwork, spanning


def _minimises(network: Network, weight: float = 1, price: float = 1) -> Comparisons:
    """Greedy's first control against the minimiser of weight·‖Q(x + u)‖² + price·c‖u‖²."""

    def residuals(controls: Array) -> Array:
        strayed = (network.clean + network.z + controls) @ off(network.bases[0])
        return np.hstack([np.sqrt(weight) * strayed, np.sqrt(price * network.c) * controls])

    control = ControlledNetwork(network, "greedy").controls[0]
    yield equal("an entry of the control", control, minimiser(residuals, network.size))


@dataclass(frozen=True)
class TensorSamples:
    """Clean states are mean + U·core·Vᵀ for any core."""

    mean: Array
    position_basis: Array
    feature_basis: Array
    state: Array


@st.composite
def _grids(draw: st.DrawFn) -> TensorSamples:
    sampler, shape = draw(SAMPLERS), (draw(st.integers(1, 4)), draw(st.integers(1, 4)))
    bases = [sampler.basis(size, draw(st.integers(0, size))) for size in shape]
    return TensorSamples(sampler.array(*shape), bases[0], bases[1], sampler.array(*shape))


def _nearest(case: TensorSamples, centred: bool = True, fewer: int = 0) -> Comparisons:
    span = np.kron(case.position_basis, case.feature_basis)
    mean, shape = case.mean.flatten(), case.mean.shape
    core = np.linalg.lstsq(span, case.state.flatten() - mean, rcond=None)[0]
    ranks = (case.position_basis.shape[1], max(0, case.feature_basis.shape[1] - fewer))
    embeddings: dict[str, Embedding] = {
        "pca": PCA(rank=ranks[0] * ranks[1], centred=centred),
        "tucker": Tucker(rank=ranks, centred=centred),
    }
    for name, embedding in embeddings.items():
        fit = embedding.start(Site("input", shape[:1], shape[1]))
        for batch in torch.tensor(spanning(mean, span)).reshape(-1, *shape).split(3):
            fit.update(batch)
        projected = fit.projection(1)(torch.tensor(case.state)[None]).flatten().numpy()
        yield equal(f"an entry of {name}'s projection", projected, mean + span @ core)


class RunningLoss:
    source = "Equations 3.2, 3.5, 3.12"

    def checks(self) -> Checks:
        yield Check(
            "The greedy control minimises ½‖Q(x + u)‖² + (c/2)‖u‖²",
            INVERTIBLE,
            _minimises,
            wrong={"c² for c": lambda network: _minimises(network, price=network.c)},
        )
        yield Misprint(
            "The greedy control minimises Equation 3.5's ‖Q(x + u)‖² + (c/2)‖u‖²",
            INVERTIBLE,
            partial(_minimises, weight=2),
            "Restore the ½ of Equation 3.2. Without it, α is c/(2 + c).",
        )


class Projection:
    source = "Equation 3.3, Algorithm 2"

    def checks(self) -> Checks:
        yield Check(
            "The pca and tucker embeddings return the nearest point of the clean states' span",
            _grids(),
            _nearest,
            wrong={
                "without centring": partial(_nearest, centred=False),
                "with one direction fewer": partial(_nearest, fewer=1),
            },
        )
