"""The module that `heal` returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.closed_loop import ClosedLoop, DetectingControl, OuterControl, Recipe
from selfhealing.api.control import CorrectingLaw, DetectingLaw, Law, Site, Steer
from selfhealing.api.correction import Corrected
from selfhealing.api.errors import InputError
from selfhealing.api.scores import placement
from selfhealing.api.tensors import as_arguments
from selfhealing.harness.healing.folding import Folds
from selfhealing.harness.healing.hooks import in_eval_mode_for_a_pass
from selfhealing.harness.healing.model_methods import under_control
from selfhealing.harness.healing.rollout import bind, has_gaps
from selfhealing.harness.healing.traced import LIVING, TraceableCache
from selfhealing.harness.inputs.batches import any_batches
from selfhealing.harness.inputs.published import read_shifted

_FEWEST_TO_DETECT = 20
"""The smallest p-value is one over one more than the number of samples that calibrate it."""


class Healed(ClosedLoop):
    """A frozen model under closed-loop control. Call it as you would call the model.

    The model is shared, not copied. It carries hooks only while a call is under way, and runs in
    eval mode then, since the controller was fitted to that. Its attributes are reachable here, and
    its methods run under control or raise an error.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "Healed":
        healed = super().__new__(cls)
        LIVING[id(healed)] = healed  # here, since a copy is made without `__init__`
        return healed

    def __init__(self, model: nn.Module, sites: Sequence[Site], law: Law, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.sites, self.law, self.recipe = model, tuple(sites), law.eval(), recipe
        self.training, self.traceable = False, TraceableCache()
        self.folds = Folds.find(model, self.sites, self.law, recipe.input_shape)
        self.outer = None

    def __getattr__(self, name: str) -> Any:
        # As `nn.Module` does it. Older releases of torch.compile can't follow `super()` here.
        for kind in ("_parameters", "_buffers", "_modules"):
            if name in self.__dict__.get(kind, ()):
                return self.__dict__[kind][name]
        parts = vars(self).get("_modules", {})
        if not name.startswith("_") and "model" in parts:
            if "outer" in parts:
                with suppress(AttributeError):
                    return getattr(parts["outer"], name)
            with suppress(AttributeError):
                return under_control(parts["model"], name, self)
        raise AttributeError(f"neither the healed model nor the model has {name!r}")

    def can_generate(self) -> bool:
        """Tell transformers' pipelines that this is no generative model."""
        return False

    def with_outer(self, outer: OuterControl | None) -> "Healed":
        healed = Healed(self.model, self.sites, self.law, self.recipe)
        if outer is not None:
            healed.outer, outer._owner = outer.eval(), (healed,)
        return healed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.outer or self.controlled)(*args, **kwargs)

    def controlled(self, *args: Any, **kwargs: Any) -> Any:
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
        """Return a p-value for each sample, which is small where it is unlike the clean data.

        On clean inputs it is at most 0.05 for 5% of them. It takes what the model takes, or data
        in any form that `heal` takes. A sample that holds NaN gets the smallest p-value.
        """
        if isinstance(self.outer, DetectingControl):
            return self.outer.p_values(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return self.with_p_values(*args, **kwargs)[1]
        self.detecting_law()  # which refuses before any data is read
        with torch.no_grad():
            calls = self._calls(args, kwargs)
            return torch.cat([self.with_p_values(*args, **kwargs)[1] for args, kwargs in calls])

    def with_p_values(self, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        """Return `healed(...)` and `healed.detect(...)` of one batch, from one pass."""
        if isinstance(self.outer, DetectingControl):
            return self(*args, **kwargs), self.outer.p_values(*args, **kwargs)
        law = self.detecting_law()
        if torch.compiler.is_dynamo_compiling():
            from selfhealing.harness.healing.compiling import refresh

            refresh(self)
            return self.traceable.module.with_p_values(*args, **kwargs)
        with in_eval_mode_for_a_pass(self.model):
            return law.with_p_values(bind(self.model, self.sites, args, kwargs))

    def detecting_law(self) -> DetectingLaw:
        """Return the law, if it can give a p-value of 0.05. Otherwise raise `InputError`."""
        if not isinstance(self.law, DetectingLaw) or not len(self.law.detector.calibration):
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
        for inputs, _ in any_batches(data, self.model, gaps=True):
            yield as_arguments(inputs.to(placement(self.model)[1] or inputs.dtype, copy=True))

    def altered(self, inputs: Any, alter: Callable[[int, Tensor, Tensor], Tensor]) -> Any:
        """Return the output when each site's state is `alter(index, state, steered)`.

        It acts on the law's last rollout only, so a solver finds the controls that it always does.
        """
        args, kwargs = ([], inputs) if isinstance(inputs, Mapping) else as_arguments(inputs)
        rollout = bind(self.model, self.sites, args, kwargs)
        last_steer: Steer = self.law.steer

        def remember(steer: Steer) -> Any:
            nonlocal last_steer
            last_steer = steer
            return rollout(steer)

        with in_eval_mode_for_a_pass(self.model):
            if type(self.law).forward is not Law.forward:
                self.law(replace(rollout, run=remember))
            return rollout(lambda index, state: alter(index, state, last_steer(index, state)))

    def unsolved(self, inputs: Tensor) -> Any:
        """Return the output under the controls that an iterative law's solver would start from."""
        return bind(self.model, self.sites, [inputs], {})(self.law.steer)

    def states(self, inputs: Any, controlled: bool = True) -> list[Tensor]:
        """Return the state that leaves each site, with the controller on or off."""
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

    @property
    def corrections(self) -> list[str]:
        """The names of the corrections that a picture may get, in order."""
        return self.law.corrections if isinstance(self.law, CorrectingLaw) else []

    def corrected(self, *args: Any, **kwargs: Any) -> Corrected:
        """Return a batch of pictures before and after the corrections, and which of those acted.

        It takes what the model takes, and doesn't run the model.
        """
        if not self.corrections or not isinstance(self.law, CorrectingLaw):
            raise InputError(
                "this controller has no corrections, which feedback gives to large pictures: "
                "`states` shows what it does"
            )
        with torch.no_grad():
            return self.law.corrected(bind(self.model, self.sites, args, kwargs))

    def describe(self, *args: Any, **kwargs: Any) -> list[str]:
        """Return a line for each site, which describes its embedding, and one for any corrections.

        Given a batch of pictures, it instead says for each which corrections acted on it.
        """
        if args or kwargs:
            corrected = self.corrected(*args, **kwargs)
            return [corrected.acted(row) for row in range(len(corrected.before))]
        if self.outer and not self.outer.uses_law:
            return self.outer.description()
        pairs = zip(self.sites, self.law.projections, strict=False)
        lines = [projection.extra_repr() or site.name for site, projection in pairs]
        if self.corrections:
            lines.append(f"corrections: {', '.join(self.corrections)}")
        return [*(self.outer.description() if self.outer else ()), *lines]

    def summary(self) -> dict[str, Any]:
        """Return what fitting chose and measured, as JSON values.

        `drop` is what was lost on clean held-out samples, as a share of `unit`, and `drop_bound`
        is its one-sided 95% bound. `worst_class` is the class that lost most.
        """
        parts = {"method": self.recipe.method["name"], "controller": self.recipe.controller}
        if self.outer and not self.outer.uses_law:
            del parts["controller"]
        return {"sites": self.describe(), **parts, **self.recipe.tuning}

    def extra_repr(self) -> str:
        figures, text = self.recipe.tuning, f"sites={[site.name for site in self.sites]}"
        if "drop" in figures:
            is_accuracy = figures.get("unit", "accuracy") == "accuracy"
            lost = "clean accuracy lost" if is_accuracy else "lost on clean data"
            text += f", {lost}={figures['drop']:.1%}"
        if "drop_bound" in figures:
            text += f" (at most {figures['drop_bound']:.1%})"
        return text
