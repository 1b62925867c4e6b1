"""What a controller costs on clean held-out samples, with exact confidence bounds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile
from math import ceil, inf, log, sqrt

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import Tensor

from selfhealing._internal.models.classes import are_rare
from selfhealing.api.task import OutputLoss

RISK = 0.05
"""The chance that a stated bound is too low."""
_FALSE_OBJECTION = 0.3
"""The chance of objecting to some class, if each loses exactly what it may. It is large because a
needless objection only weakens the controller a little, and a class has few samples."""
_FALSE_RARE_OBJECTION = 0.5
"""The same among the rare classes, whose loss the overall bound hardly notices."""
_NODES = (np.arange(400) + 0.5) / 400
"""The quantiles at which the rate of mended samples is integrated over."""


@dataclass(frozen=True)
class Allowance:
    """The most that healing may cost on clean data."""

    max_drop: float
    class_factor: float = 1.0
    """No class may be seen to lose more than `max_drop` times this."""
    risk: float = RISK
    """The chance of accepting a controller that costs more than `max_drop`."""

    @property
    def fewest_samples(self) -> float:
        """The number of held-out samples that it takes to show this, if none is spoiled."""
        return ceil(log(self.risk) / log(1 - self.max_drop)) if self.max_drop else inf

    def needed_for(self, cost: "CleanCost") -> float:
        """Return the smallest `max_drop` that would accept `cost`."""
        return max(self._demands(cost).values())

    def accepts(self, cost: "CleanCost") -> bool:
        return self.needed_for(cost) <= self.max_drop

    def last_accepted(self, costs: Iterable["CleanCost"]) -> int:
        """Return the index before that of the first cost that is too high, and at least 0.

        The tests come in a fixed order and stop at the first failure, so they share one risk.
        """
        return max(0, len(list(takewhile(self.accepts, costs))) - 1)

    def objection(self, cost: "CleanCost") -> str:
        """Say what the controller's largest cost is, to follow the word "costs"."""
        demands = self._demands(cost)
        return max(demands, key=demands.__getitem__)

    def _demands(self, cost: "CleanCost") -> dict[str, float]:
        overall = upper_confidence_bound(cost.lost, self.risk)
        demands = {f"up to {overall:.1%} of {cost.unit_on_clean_data}": overall}
        for name, output in cost.outputs.items():
            bound = upper_confidence_bound(output.lost, self.risk)
            demands[f"up to {bound:.1%} on the output {name!r}, in {output.unit}"] = bound
        if len((classes := cost.by_class()).names):
            shown = classes.least_loss()
            worst = int(shown.argmax())
            words = f"{classes.drops[worst]:.1%} of class {classes.names[worst]}'s accuracy"
            demands[words] = float(shown[worst]) / self.class_factor
        return demands


@dataclass(frozen=True)
class CleanCost:
    """How a controller changed the answers on held-out samples."""

    lost: Tensor
    """For each uniformly drawn sample: 1 if it is spoiled, -1 if it is mended, and otherwise 0.
    An image of a segmenter counts by the share of its pixels."""
    class_rows: Tensor
    """The samples that count for a class. Further samples of rare classes follow the others."""
    classes: Tensor
    class_lost: Tensor
    """As `lost`, for each of `class_rows` and the class beside it."""
    outputs: Mapping[str, OutputLoss] = field(default_factory=dict)
    """If the model has several outputs, what each of them loses."""
    unit: str = "accuracy"
    """What `lost` is a share of."""

    @property
    def unit_on_clean_data(self) -> str:
        return "clean accuracy" if self.unit == "accuracy" else f"{self.unit} on clean data"

    @property
    def drop(self) -> float:
        return float(self.lost.double().mean())

    def where(self, controlled: Tensor) -> "CleanCost":
        """Return the cost if the controller acts on the `controlled` samples alone."""
        uniform = controlled[: len(self.lost)]
        return replace(
            self,
            lost=self.lost * uniform,
            class_lost=self.class_lost * controlled[self.class_rows],
            outputs={
                name: OutputLoss(lost * uniform, unit)
                for name, (lost, unit) in self.outputs.items()
            },
        )

    def by_class(self) -> "ClassCounts":
        names, index = self.classes.unique(return_inverse=True)
        lost = self.class_lost.double()
        spoiled, mended = (index.bincount(part.relu(), len(names)) for part in (lost, -lost))
        samples = index.bincount(minlength=len(names))
        return ClassCounts(names.tolist(), spoiled.numpy(), mended.numpy(), samples.numpy())

    def figures(self, least_bound: float = -inf) -> dict[str, float | str]:
        """Return the figures for a healed model's summary.

        Where the allowance decided how strong the controller is, these same samples chose it, and
        they show no more than that allowance. It is then the `least_bound`.
        """
        figures: dict[str, float | str] = {
            "unit": self.unit,
            "drop": self.drop,
            "drop_bound": max(least_bound, upper_confidence_bound(self.lost)),
        }
        if len((classes := self.by_class()).names):
            drops = classes.drops
            counts = zip(classes.spoiled, classes.mended, classes.samples, strict=True)
            figures["worst_class"] = classes.names[int(drops.argmax())]
            figures["worst_class_drop"] = float(drops.max())
            # The largest of the bounds is at least that of the class that truly loses most.
            figures["class_drop_bound"] = max(least_bound, *(_bound(*n, RISK) for n in counts))
        if self.outputs:
            bounds = {
                name: upper_confidence_bound(lost) for name, (lost, _) in self.outputs.items()
            }
            figures["worst_output"] = worst = max(bounds, key=bounds.__getitem__)
            figures["worst_output_change"] = float(self.outputs[worst].lost.mean())
            figures["worst_output_unit"] = self.outputs[worst].unit
            figures["output_change_bound"] = max(least_bound, bounds[worst])
        return figures


NO_COST: Mapping[str, float] = {"drop": 0.0, "drop_bound": 0.0, "class_drop_bound": 0.0}
"""The figures of a controller that does nothing."""


@dataclass(frozen=True)
class ClassCounts:
    names: list[int]
    spoiled: np.ndarray
    mended: np.ndarray
    samples: np.ndarray

    @property
    def drops(self) -> np.ndarray:
        drops: np.ndarray = (self.spoiled - self.mended) / self.samples
        return drops

    def least_loss(self) -> np.ndarray:
        """Return Clopper and Pearson's lower bound on each class's net loss."""
        rare = are_rare(torch.from_numpy(self.samples)).numpy()
        risk = np.where(
            rare, _FALSE_RARE_OBJECTION / max(1, rare.sum()), _FALSE_OBJECTION / len(rare)
        )
        net = self.spoiled - self.mended
        bounds = stats.beta.ppf(risk, net.clip(min=1e-9), self.samples - net + 1)
        return np.where(net > 0, bounds, 0.0)


def is_significant(gains: Tensor) -> bool:
    """Return whether the mean gain is above 0 with 95% confidence, by the normal approximation."""
    return bool(gains.mean() > stats.norm.isf(RISK) * gains.std() / sqrt(len(gains)))


def upper_confidence_bound(lost: Tensor, risk: float = RISK) -> float:
    """Bound the mean of `lost`, whose values lie from -1 to 1, for any number of samples.

    It is the quantile of (spoiled rate − mended rate) when the rates have Dirichlet's distribution
    of the counts, with one spoiled sample added. Where nothing is mended, that is Clopper and
    Pearson's bound. A value between the ends counts as that fraction of a sample.
    """
    values = lost.to("cpu", torch.float64)
    return _bound(float(values.relu().sum()), float((-values).relu().sum()), len(values), risk)


@cache
def _bound(spoiled: float, mended: float, samples: int, risk: float) -> float:
    unchanged = samples - spoiled - mended
    if mended < 1e-9:
        return float(stats.beta.isf(risk, spoiled + 1, unchanged)) if unchanged > 1e-9 else 1.0
    if unchanged < 1e-9:
        return 1 - 2 * float(stats.beta.ppf(risk, mended, spoiled + 1))
    mended_rates = stats.beta.ppf(_NODES, mended, samples + 1 - mended)

    def chance_above(bound: float) -> float:
        spoiled_of_the_rest = ((bound + mended_rates) / (1 - mended_rates)).clip(0, 1)
        return float(special.betaincc(spoiled + 1, unchanged, spoiled_of_the_rest).mean())

    return float(optimize.brentq(lambda bound: chance_above(bound) - risk, -1, 1, xtol=1e-7))
