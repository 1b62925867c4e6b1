"""Keeping what healing costs on clean data within `max_drop`.

The cost is judged on samples that the fit didn't see. Copies of a sample are held out with it, and
count once. A controller is accepted only if all of these hold:

- An exact one-sided 95% bound on the accuracy that it loses is within `max_drop`.
- No class loses more than `max_drop`, beyond what chance explains. Against a threat to tensors it
  may lose twice that, since robustness costs the hard classes most. About 100 samples of each rare
  class, or half of it, are held out for this. Subspaces need labels to tell which classes are rare.
- Every other output of the model keeps the same bound on its mean change, in units of its standard
  deviation. One value counts for at most one unit, and a whole number counts as 1 if it changes.

`healed.summary()` has the measured `drop`, its `unit` and its `drop_bound`, the `worst_class` with
its `worst_class_drop`, and a `class_drop_bound` that holds for every class that was held out. With
several outputs it has the `worst_output`, its `worst_output_change` in the `worst_output_unit`, and
`output_change_bound`. Under feedback, each of up to 32 amounts counts as an output.

Without labels, `max_drop` limits the share of the model's answers that change. That is stricter,
since an answer that is mended then counts as lost, so give labels if you have them.

| method | default | where it costs too much | fewest samples at the default |
|---|---|---|---|
| Feedback | 0.01 | Its dead band is widened. | 598 |
| Against a threat to tensors | 0.15 | It is moved back towards its untrained weights. | 38 |
| Slips in texts | 0.02 | Its dead band is widened. | 298 |
| Against a threat to texts | 0.02 | The same, with a milder lexicon and lighter votes | 298 |
| Subspaces, with 99% confidence | 0.02 | Larger ranks are kept. | about 1,140 |

With fewer samples the controller does nothing, and `heal` says so. Robustness to a large budget
costs more than 0.15 on some data, such as 8/255 on CIFAR-10: raise `max_drop` there.

A fixed `rank` or a `smoothing` has no limit by default. `heal` states the cost, and refuses if you
gave a `max_drop` that it breaks. Without one, a fixed rank is fitted on every sample, so its `drop`
is measured on samples that it has seen, and has no bound.
"""

import warnings
from collections.abc import Mapping
from math import ceil, isfinite

import torch
from torch import Tensor

from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import Law, LinearProjection
from selfhealing.api.cost import NO_COST, Allowance, CleanCost
from selfhealing.api.errors import InputError
from selfhealing.api.held_out import HeldOut

RANK_ALLOWANCE = Allowance(0.02, risk=0.01)
"""The default where ranks are chosen. Its risk is small because many ranks and sets of sites are
tried on the same samples."""
STREAM_SHARE = 0.2
"""The share of a stream that is held out to choose ranks on."""
MOST_HELD = 2000
"""The most samples to hold out. The bound is then within about a point of the measured loss."""
_HALVINGS = 5
"""Training that costs too much is taken back to within 1/32 of the most that can be kept."""
_FOR_CLEAN_FITS = (
    "give a threat to fit against, or choose the sites and the embedding's rank yourself"
)


def shrink_to_allowance(
    healed: ClosedLoop, start: Mapping[str, Tensor], held: HeldOut, allowance: Allowance
) -> dict[str, float | str]:
    """Move the law back towards its weights at the `start`, until `allowance` accepts its cost.

    Returns the figures of that cost, with the share of the training that is kept.
    """
    trained = {name: weights.clone() for name, weights in healed.law.state_dict().items()}

    def keep(share: float) -> None:
        mixed = {
            name: start[name].lerp(weights, share)
            for name, weights in trained.items()
            if weights.is_floating_point()
        }
        healed.law.load_state_dict(mixed, strict=False)

    full_cost = held.cost(healed)
    if allowance.accepts(full_cost):
        return {**full_cost.figures(), "trained": 1.0}
    kept, kept_cost = 0.0, None
    for step in range(1, _HALVINGS + 1):
        keep(kept + 2**-step)
        if allowance.accepts(cost := held.cost(healed)):
            kept, kept_cost = kept + 2**-step, cost
    keep(kept)
    if kept_cost is None and not _answers_alike(healed, held):
        kept_cost = held.cost(healed)
        if not allowance.accepts(kept_cost):
            raise _too_costly(kept_cost, allowance)
    if not warn_of_too_few(len(held), allowance):
        warnings.warn(
            f"the fitted controller would cost {allowance.objection(full_cost)}, and max_drop "
            f"allows {allowance.max_drop:.1%}, so {kept:.0%} of its training is kept: give it more "
            f"time or data, or {larger_max_drop(full_cost, allowance)} to keep all of it",
            stacklevel=1,
        )
    figures = NO_COST if kept_cost is None else kept_cost.figures(allowance.max_drop)
    return {**figures, "trained": kept}


def _answers_alike(healed: ClosedLoop, held: HeldOut) -> bool:
    """Return whether `healed` has the model's own scores, up to rounding."""
    scores, plain = held.scores(healed), held.plain_scores
    rounding = 1e-3 * float(plain.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(scores, plain, rtol=0, atol=rounding, equal_nan=True)


def check_fixed_size(cost: CleanCost, max_drop: float | None, usual: Allowance) -> None:
    """Refuse a controller of the user's size for their own `max_drop`, or warn of a large cost."""
    if max_drop is not None:
        if not (allowance := Allowance(max_drop, usual.class_factor)).accepts(cost):
            raise _too_costly(cost, allowance)
    elif cost.drop > usual.max_drop:
        warnings.warn(
            f"with the settings that were given, healing costs {cost.drop:.1%} of clean accuracy",
            stacklevel=1,
        )


def _too_costly(cost: CleanCost, allowance: Allowance) -> InputError:
    return InputError(
        f"with these settings healing costs {allowance.objection(cost)} on held-out samples, and "
        f"max_drop allows {allowance.max_drop:.1%}: change one or the other"
    )


def larger_max_drop(cost: CleanCost, allowance: Allowance) -> str:
    """Return the argument that would accept `cost`, as the user would type it."""
    return f"max_drop={min(0.99, ceil(100 * allowance.needed_for(cost)) / 100):g}"


def warn_of_too_few(held: int, allowance: Allowance, held_share: float = 0.5) -> bool:
    """Say so, and return True, if `held` samples can't show any controller to be safe."""
    if held >= (needed := allowance.fewest_samples):
        return False
    more = f"about {needed / held_share:,.0f} distinct samples, or " if isfinite(needed) else ""
    warn_of_nothing(
        f"too few samples: {held} held-out ones can't show that healing costs at most "
        f"{allowance.max_drop:.1%} of accuracy",
        f"give {more}a larger max_drop",
    )
    return True


def is_idle(law: Law) -> bool:
    """Return whether every projection keeps all dimensions, and so changes nothing."""
    return all(
        isinstance(projection, LinearProjection) and projection.idle
        for projection in law.projections
    )


def warn_if_idle(law: Law, allowance: Allowance) -> None:
    if is_idle(law):
        warn_of_nothing(f"every dimension is kept, as fewer cost over {allowance.max_drop:.1%}")


def warn_of_nothing(cause: str, remedy: str = _FOR_CLEAN_FITS) -> None:
    """Tell the user that the controller does nothing, why, and what they can do."""
    warnings.warn(f"{cause}, so the controller does nothing: {remedy}", stacklevel=1)
