"""Watching or changing the torch operations that a model runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode


class Intercept(TorchFunctionMode):
    """Routes every torch operation inside the block through `handle`."""

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return the result of the operation `name`, which `run(*args)` computes."""
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `data`
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        name = name.partition(".")[0]  # an ATen overload, such as `relu.default`
        return self.handle(name, lambda *operands: func(*operands, **(kwargs or {})), args)
