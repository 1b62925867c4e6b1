"""Trainers whose objective lies between the average perturbation and the worst."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_trainers() -> Iterator[Ref]:
    for name, target, summary in (
        ("log-sum-exp", "LogSumExp", "A soft maximum of the loss over random perturbations"),
        ("lp", "Lp", "The Lp norm of the loss over random perturbations"),
        ("cvar", "CVaR", "Probabilistic robustness: the mean loss of the worst perturbations"),
    ):
        yield Ref(name, f"{__name__}.soft:{target}", summary, example={"eps": 0.05})
