"""What healing costs in clean accuracy on held-out samples, and keeping that within `max_drop`.

Without labels, `max_drop` limits the share of the model's answers that change. That is stricter,
since an answer that is mended then counts as lost, so give labels if you have them. Below 80
samples (40 texts) none can be spared, and the cost is judged on the training samples themselves.

- Feedback, with the default 0.01: The controller is moved back towards its start, until the
  one-sided 95% limit of the cost is within `max_drop`. A tenth of the data is held out for that, up
  to 2,000 samples.
- Against a threat, with the default 0.15: The same as for feedback, with a warning. Robustness to a
  large budget costs more than this on some data, such as 8/255 on CIFAR-10: raise it there.
- Subspaces, and all fits on texts, with the default 0.02: Larger ranks are kept, or less of the
  training.
- A fixed `rank` or a `smoothing`: There is no limit by default. `heal` states the cost, and refuses
  if you gave a `max_drop` that it breaks.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from math import sqrt
from typing import Any

import torch
from scipy import stats
from torch import Tensor, nn

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.tasks import criterion_for
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.batches import AnyBatch
from selfhealing.harness.inputs.task_labels import fitting_labels

_HALVINGS = 5
"""Training that costs too much is taken back to within 1/32 of the most that can be kept."""
_ONE_SIDED_95 = float(stats.norm.ppf(0.95))


class HeldOut:
    """Samples that fitting doesn't see, with the undefended model's answers on them."""

    def __init__(
        self,
        scorer: Callable[[nn.Module, Any], Callable[[Any], Tensor]],
        model: nn.Module,
        batches: Sequence[AnyBatch],
        samples: Samples | None = None,
    ) -> None:
        self.scorer, self.model, self.samples = scorer, model, samples
        self.inputs = [inputs for inputs, _ in batches]
        scores, given = self.scores(model), [each for _, each in batches if each is not None]
        known = torch.cat(given).cpu() if given else None
        self.labels = fitting_labels(known, scorer(model, self.inputs[0]), scores)
        self.criterion = criterion_for(self.labels)
        self.before = self.right(scores)

    def __len__(self) -> int:
        return len(self.labels)

    def scores(self, model: nn.Module, batches: Sequence[Any] | None = None) -> Tensor:
        return torch.cat([*map(self.scorer(model, self.inputs[0]), batches or self.inputs)]).cpu()

    def right(self, scores: Tensor) -> Tensor:
        """For each of the first samples: 1 if `scores` gets it right, or its pixels' share."""
        return self.criterion.credit(scores, self.labels[: len(scores)])

    def lost(self, healed: nn.Module) -> Tensor:
        """Per sample: 1 where `healed` spoils the model's answer, -1 where it mends it."""
        return self.before - self.right(self.scores(healed))

    def drop(self, scores: Tensor) -> float:
        return float((self.before - self.right(scores)).double().mean())


def likely_most(lost: Tensor) -> float:
    """The one-sided 95% limit of the mean of `lost`, by the normal approximation."""
    values = lost.double()
    return float(values.mean() + _ONE_SIDED_95 * values.std(correction=0) / sqrt(len(values)))


def taken_back(
    healed: Healed,
    start: Mapping[str, Tensor],
    held: HeldOut,
    allowance: float,
    cost: Callable[[Tensor], float] = likely_most,
    warn: bool = True,
) -> dict[str, float]:
    """Move the law back towards its weights at the `start`, until its cost is within `allowance`.

    Returns the clean accuracy that is then lost, and the share of the training that is kept.
    """
    trained = {name: each.clone() for name, each in healed.law.state_dict().items()}

    def lost_at(share: float) -> Tensor:
        floats = {name: each for name, each in trained.items() if each.is_floating_point()}
        mixed = {name: start[name].lerp(each, share) for name, each in floats.items()}
        healed.law.load_state_dict(mixed, strict=False)
        return held.lost(healed)

    kept, lost = 1.0, held.lost(healed)
    if (whole := cost(lost)) > allowance:
        kept = 0.0
        for step in range(1, _HALVINGS + 1):
            kept += 2**-step * (cost(lost_at(kept + 2**-step)) <= allowance)
        if cost(lost := lost_at(kept)) > allowance:
            raise too_costly(cost(lost), allowance)
    if kept < 1 and warn:
        warnings.warn(
            f"the fitted controller would cost up to {whole:.1%} of clean accuracy, and max_drop "
            f"allows {allowance:.1%}, so {kept:.0%} of its training is kept: give it more time "
            "or data, or a larger max_drop",
            stacklevel=1,
        )
    return {"drop": float(lost.double().mean()), "trained": kept}


def stated_cost(lost: Tensor, max_drop: float | None, usual: float) -> dict[str, float]:
    """The cost of a controller whose size the user fixed. Only their own `max_drop` refuses it."""
    drop = float(lost.double().mean())
    if max_drop is not None and likely_most(lost) > max_drop:
        raise too_costly(likely_most(lost), max_drop)
    if max_drop is None and drop > usual:
        message = f"with the settings that were given, healing costs {drop:.1%} of clean accuracy"
        warnings.warn(message, stacklevel=1)
    return {"drop": drop}


def too_costly(cost: float, allowance: float) -> InputError:
    return InputError(
        f"with these settings healing costs up to {cost:.1%} of clean accuracy on held-out "
        f"samples, and max_drop allows {allowance:.1%}: change one or the other"
    )
