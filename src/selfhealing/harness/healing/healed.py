"""The module that `heal` returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from selfhealing.api.control import DetectingLaw, Law, Site, Steer
from selfhealing.api.errors import InputError
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds
from selfhealing.harness.healing.folding import Folds
from selfhealing.harness.healing.hooks import in_eval_mode_for_a_pass
from selfhealing.harness.healing.model_methods import under_control
from selfhealing.harness.healing.rollout import bind, has_gaps
from selfhealing.harness.healing.traced import TraceableCache
from selfhealing.harness.inputs.batches import batches
from selfhealing.harness.inputs.published import read_shifted

_FEWEST_TO_DETECT = 20
"""The smallest p-value is one over one more than the number of samples that calibrate it."""


@dataclass(frozen=True)
class Recipe:
    """How a controller was made, and for which model."""

    embedding: Mapping[str, Any]
    controller: Mapping[str, Any]
    weights: str
    """The digest of the model's weights at the time."""
    input_shape: Sequence[int] | None
    """None for a model whose inputs aren't tensors of one shape."""
    tuning: Mapping[str, Any] = field(default_factory=dict)
    """What fitting chose and measured. `drop` is the clean accuracy that it costs."""
    threat: Mapping[str, Any] | None = None
    """The threat that it was fitted against."""
    bounds: Bounds = None
    """What smoothing clips its noisy inputs to."""
    smoothing: Mapping[str, Any] | None = None


class OuterControl(nn.Module):
    """Control around the model's pass: on its inputs, its scores, or how often it runs.

    Its public attributes are the healed model's too.
    """

    why_no_graph: ClassVar[str]
    """What `export` refuses it with."""
    _owner: tuple["Healed"]  # in a tuple, so that it doesn't become a submodule

    @property
    def healed(self) -> "Healed":
        return self._owner[0]

    def model_inputs(self, inputs: Any) -> Any:
        """What the model gets for `inputs`."""
        return inputs

    def description(self) -> list[str]:
        return []

    def stored(self) -> dict[str, Tensor]:
        """What `Healer.outer_control` rebuilds it from."""
        return {}


class Healed(nn.Module):
    """A frozen model under closed-loop control. Call it as you would call the model.

    The model is shared, not copied. It carries hooks only while a call is under way, and runs in
    eval mode then, since the controller was fitted to that. Its attributes are reachable here, and
    its methods run under control or raise an error.
    """

    def __init__(self, model: nn.Module, sites: Sequence[Site], law: Law, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.sites, self.law, self.recipe = model, tuple(sites), law.eval(), recipe
        self.training, self.traceable = False, TraceableCache()
        self.folds = Folds.found(model, self.sites, self.law, recipe.input_shape)
        self.outer: OuterControl | None = None

    def __getattr__(self, name: str) -> Any:
        # As `nn.Module` does it. Older releases of torch.compile can't follow `super()` here.
        for kind in ("_parameters", "_buffers", "_modules"):
            if name in self.__dict__.get(kind, ()):
                return self.__dict__[kind][name]
        if not name.startswith("_") and "model" in (parts := vars(self).get("_modules", {})):
            if "outer" in parts and hasattr(parts["outer"], name):
                return getattr(parts["outer"], name)
            with suppress(AttributeError):
                return under_control(parts["model"], name, self)
        raise AttributeError(f"neither the healed model nor the model has {name!r}")

    def can_generate(self) -> bool:
        """transformers' pipelines ask."""
        return False

    def with_outer(self, outer: OuterControl | None) -> "Healed":
        """The same law, inside `outer`."""
        healed = Healed(self.model, self.sites, self.law, self.recipe)
        if outer is not None:
            healed.outer, outer._owner = outer.eval(), (healed,)
        return healed

    def noting(self, **figures: float | str) -> "Healed":
        """Add `figures` to the summary and return self."""
        self.recipe = replace(self.recipe, tuning={**self.recipe.tuning, **figures})
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.outer or self.controlled)(*args, **kwargs)

    def controlled(self, *args: Any, **kwargs: Any) -> Any:
        """One pass of the model under the law."""
        if not torch.compiler.is_dynamo_compiling():
            return self._eager_pass(*args, **kwargs)
        if self.law.iterative:  # a solver's steps depend on the input, so it stays eager
            return torch.compiler.disable(self._eager_pass)(*args, **kwargs)
        from selfhealing.harness.healing.compiling import refresh

        refresh(self)
        return self.traceable.module(*args, **kwargs)

    def _eager_pass(self, *args: Any, **kwargs: Any) -> Any:
        with in_eval_mode_for_a_pass(model := self.model):
            # A sample with gaps passes every site uncontrolled, which a folded layer can't do.
            if self.folds.places and not has_gaps(self.sites, args, kwargs):
                return self.folds.run(model, self.sites, self.law, args, kwargs)
            return self.law(bind(model, self.sites, args, kwargs))

    def detect(self, *args: Any, **kwargs: Any) -> Tensor:
        """A p-value for each sample, which is small where it is unlike the clean data.

        On clean inputs it is at most 0.05 for 5% of them. It takes what the model takes, or data
        in any form that `heal` takes. A sample that holds NaN gets the smallest p-value.
        """
        law = self.detecting_law()
        if torch.compiler.is_dynamo_compiling():
            from selfhealing.harness.healing.compiling import refresh

            refresh(self)
            return self.traceable.module.with_p_values(*args, **kwargs)[1]
        with torch.no_grad(), in_eval_mode_for_a_pass(self.model):
            rollouts = (bind(self.model, self.sites, *call) for call in self._calls(args, kwargs))
            return torch.cat([law.with_p_values(rollout)[1] for rollout in rollouts])

    def detecting_law(self) -> DetectingLaw:
        """Return the law, if it can give a p-value of 0.05. Otherwise raise `InputError`."""
        if not isinstance(self.law, DetectingLaw):
            raise InputError("detect needs the feedback controller, which is heal's default")
        if (count := len(self.law.detector.calibration)) < _FEWEST_TO_DETECT:
            raise InputError(
                f"detect can't go below 0.05 with the {count} samples that were held out: heal "
                f"again on at least {2 * _FEWEST_TO_DETECT} distinct samples"
            )
        return self.law

    def _calls(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Sequence[Any], Mapping[str, Any]]]:
        """Yield the model's arguments: these, or each batch if the one argument is data."""
        if kwargs or len(args) != 1:
            yield args, kwargs
            return
        data = args[0]
        if isinstance(data, str | PathLike):
            data = read_shifted(self.model, data, self.recipe.input_shape or ())
        for inputs, _ in batches(data, self.model, gaps=True):
            yield [inputs.to(placement(self.model)[1] or inputs.dtype, copy=True)], {}

    def altered(self, inputs: Any, alter: Callable[[int, Tensor, Tensor], Tensor]) -> Any:
        """The output when `alter(index, state, steered)` has the last word at each site.

        It acts on the law's last rollout only, so a solver finds the controls that it always does.
        """
        args, kwargs = ([], inputs) if isinstance(inputs, Mapping) else ([inputs], {})
        rollout = bind(self.model, self.sites, args, kwargs)
        last: list[Steer] = []

        def noted(steer: Steer) -> Any:
            last[:] = [steer]
            return rollout(steer)

        with in_eval_mode_for_a_pass(self.model):
            if type(self.law).forward is Law.forward:
                last.append(self.law.steer)
            else:
                self.law(replace(rollout, run=noted))
            return rollout(lambda index, state: alter(index, state, last[0](index, state)))

    def unsolved(self, inputs: Tensor) -> Any:
        """The output under the controls that an iterative law's solver would start from."""
        return bind(self.model, self.sites, [inputs], {})(self.law.steer)

    def states(self, inputs: Any, controlled: bool = True) -> list[Tensor]:
        """The state that leaves each site, with the controller on or off."""
        seen: dict[int, Tensor] = {}

        def watch(index: int, state: Tensor, steered: Tensor) -> Tensor:
            seen[index] = (steered if controlled else state).detach().clone()
            return steered if controlled else state

        if isinstance(inputs, Tensor) and not self.sites[0].tokens:
            inputs = inputs.to(placement(self.model)[1] or inputs.dtype, copy=True)
        with torch.no_grad():
            self.altered(
                self.outer.model_inputs(inputs) if self.outer and controlled else inputs, watch
            )
        return [seen[index] for index in range(len(self.sites))]

    def describe(self) -> list[str]:
        """A line per site on its embedding."""
        pairs = zip(self.sites, self.law.projections, strict=False)
        lines = [projection.extra_repr() or site.name for site, projection in pairs]
        return [*(self.outer.description() if self.outer else ()), *lines]

    def summary(self) -> dict[str, Any]:
        """Return what fitting chose and measured, as JSON values.

        `drop` is the clean accuracy that was lost on held-out samples, and `drop_bound` its
        one-sided 95% bound. `worst_class` is the class that lost most.
        """
        recipe = self.recipe
        return {"sites": self.describe(), "controller": recipe.controller, **recipe.tuning}

    def extra_repr(self) -> str:
        figures, text = self.recipe.tuning, f"sites={[site.name for site in self.sites]}"
        if "drop" in figures:
            text += f", clean accuracy lost={figures['drop']:.1%}"
        if "drop_bound" in figures:
            text += f" (at most {figures['drop_bound']:.1%})"
        return text
