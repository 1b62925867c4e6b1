"""Other ways to run a model, each a function from inputs to scores that an attack can climb."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.models.scorer import Scorer
from selfhealing.api.attack import Forward
from selfhealing.api.scores import class_scores, main_tensor, score_tensor
from selfhealing.api.threat import Region
from selfhealing.harness.evaluation.suite.head import Tail
from selfhealing.harness.evaluation.suite.surrogates import Surrogate, with_gradient_of
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.sites import hookable

Scores = Callable[[Tensor], Tensor]


def intercepted(
    model: Scorer, mode: type[Surrogate], head: int | None, causes: list[str] | None = None
) -> Scores:
    """Return the model under a surrogate backward pass, read at `head` if there is one.

    What the surrogate works around is added to `causes`, with the submodule that does it.
    """

    dense = model.form == "pixels"

    def forward(inputs: Tensor) -> Tensor:
        if len(inputs) == 1:
            return forward(torch.cat([inputs, inputs]))[:1]
        surrogate = mode(inputs.to(model.dtype, copy=True))
        tail, start = Tail(len(inputs), model.classes), surrogate.start()
        with ExitStack() as stack:
            if causes is not None:
                surrogate.note = _locator(model, stack, causes)
            stack.enter_context(surrogate)
            if head is not None:
                stack.enter_context(tail)
            output = model.model(start)
        if head is not None and head < len(tail.seen):
            return class_scores(surrogate.live(tail.seen[head]))
        return model.read(surrogate.live(main_tensor(output) if dense else score_tensor(output)))

    return forward


def _locator(model: Scorer, stack: ExitStack, causes: list[str]) -> Callable[[str], None]:
    """Return a function that adds a cause to `causes`, with the submodule that is running."""
    running = ["its forward method"]

    def enter(name: str, *_: Any) -> None:
        running.append(f"the submodule {name!r}")

    def leave(*_: Any) -> None:
        running.pop()

    for name, module in hookable(model.model):
        stack.callback(module.register_forward_pre_hook(partial(enter, name)).remove)
        stack.callback(module.register_forward_hook(leave).remove)
    return lambda cause: causes.append(f"{running[-1]} {cause}")


def logged(forward: Scores) -> Scores:
    """Turn probabilities into their logarithms, which don't flatten out."""
    return lambda inputs: forward(inputs).clamp(min=1e-37).log()


def detached(forward: Scores) -> Scores:
    """Give scores alone, for a model that fails when it is asked for a gradient."""
    return lambda inputs: forward(inputs.detach()).detach()


def borrowing(forward: Scores, lender: Scores) -> Scores:
    """Give the scores of `forward`, with the gradient of `lender`."""

    def joined(inputs: Tensor) -> Tensor:
        if not inputs.requires_grad:
            return forward(inputs)
        lent = lender(inputs)
        # Out of sight of a surrogate backward pass, which would carry a gradient across this too.
        with torch._C.DisableTorchFunction(), torch.no_grad():
            gap = forward(inputs.detach()) - lent
        return lent + gap

    return joined


def jittered(forward: Scores, region: Region) -> Scores:
    """Give the same scores, with the gradient averaged over nearby points to iron out ripples."""

    def averaged(inputs: Tensor) -> Tensor:
        with torch.no_grad():
            scores = forward(inputs)
        if not inputs.requires_grad:
            return scores
        around = region[torch.randint(len(region), (len(inputs),))]
        nearby = [forward(inputs + (around.random() - around.centre) / 2) for _ in range(4)]
        return with_gradient_of(scores, torch.stack(nearby).mean(0))

    return averaged


def inward(forward: Scores, low: Any, high: Any) -> Scores:
    """Run the model just inside the bounds, where a clip to them no longer stops the gradient."""
    gap = 1e-5 * (high - low)
    gap = gap.nan_to_num(0, 1e-5) if isinstance(gap, Tensor) else gap  # a bound may be infinite
    return lambda inputs: forward(
        with_gradient_of(inputs.detach().clamp(low + gap, high - gap), inputs)
    )


def controls_held(model: Scorer, healed: Healed) -> Scores:
    """Treat each control as a constant, so that gradients pass through the network alone."""

    def hold(_index: int, state: Tensor, steered: Tensor) -> Tensor:
        return with_gradient_of(steered.detach(), state)

    return partial(model.through, partial(healed.altered, alter=hold))


def low_running_loss(model: Scorer, healed: Healed) -> Forward:
    """Give the exact scores, and a cost for provoking the controller."""

    def forward(inputs: Tensor) -> tuple[Tensor, Tensor]:
        efforts: dict[int, Tensor] = {}

        def watch(index: int, state: Tensor, steered: Tensor) -> Tensor:
            size = state.detach().square().mean((1, 2)).clamp(min=1e-20)
            efforts[index] = (steered - state).square().mean((1, 2)) / size
            return steered

        scores = model.through(partial(healed.altered, alter=watch), inputs)
        effort = torch.stack(list(efforts.values())).sum(0)[: len(inputs)]
        return scores, 0.2 * scores.detach().flatten(1).std(1) * (effort + 1e-6).log()

    return forward
