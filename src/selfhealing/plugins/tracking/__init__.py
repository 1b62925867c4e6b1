"""Tracking control: it steers a faulty model's states back to those of its healthy original.

`method.py` has the fit, from top to bottom. `control.py` is the control at one site, and
`regression.py` gives it in closed form. `budget.py` shares the bytes among the sites. `targets.py`
says what a state should have been, from the original or from its stored statistics, and `check.py`
whether the result is better than no control.
"""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_methods() -> Iterator[Ref]:
    summary = "Steers a quantised, pruned or aged model's states back to the original's"
    yield Ref("reference", f"{__name__}.method:ReferenceMethod", summary)


@hookimpl
def register_embeddings() -> Iterator[Ref]:
    summary = "A linear estimate of a reference model's state"
    yield Ref("tracking", f"{__name__}.control:Tracking", summary)
