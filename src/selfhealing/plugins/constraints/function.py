"""A plain function as a constraint."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from pydantic import ImportString
from torch import Tensor

from selfhealing._internal.models.probabilities import AsLogits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.requirements import Batch, Requirement, Task
from selfhealing.api.tensors import as_given
from selfhealing.plugins.constraints.capped import Capped


class Function(Capped):
    """function(model, x, y) ≤ level. With a parameter called `groups`, it gets their numbers."""

    function: ImportString[Callable[..., Any]]
    """A function or "module:name". It returns a value for each sample, or one for the batch."""
    level: Number = 0.0
    """The most that its value may be."""
    per_sample: bool = False
    """Whether the level binds every sample, or else the mean."""
    title: str = ""
    """Its name in results. The default is the function's."""

    def requirement(self, task: Task) -> Requirement:
        name = self.title or getattr(self.function, "__name__", "function").strip("<>")
        form = signature(self.function)
        grouped = "groups" in form.parameters
        if grouped and not task.groups:
            raise InputError(f"{name} takes groups, but the data has none: give (x, y, groups)")
        try:
            form.bind(None, None, None, **({"groups": None} if grouped else {}))
        except TypeError:
            raise InputError(f"{name} must take (model, x, y), not {form}") from None

        def values(batch: Batch) -> Tensor:
            more = {"groups": batch.groups} if grouped else {}
            model = batch.model.unprepared if isinstance(batch.model, AsLogits) else batch.model
            found = self.function(model, as_given(batch.inputs), batch.labels, **more)
            if not isinstance(found, Tensor):
                raise InputError(f"{name} must return a tensor, not {type(found).__name__}")
            if found.numel() == len(batch.rows):
                return found.reshape(-1)
            if found.numel() == 1 and not self.per_sample:
                return found.reshape(())
            wanted = "a value for each sample" + ("" if self.per_sample else ", or one in all")
            raise InputError(f"{name} must return {wanted}, not shape {(*found.shape,)}")

        return self.capped(Requirement((name,), self.level, values, per_sample=self.per_sample))
