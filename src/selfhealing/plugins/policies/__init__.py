"""Policies: ways to choose the model that is deployed at each step."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_policies() -> Iterator[Ref]:
    for name, target, summary in (
        ("erm", "retraining:EmpiricalRisk", "Retrain on the mean loss of the current users"),
        ("minimax", "retraining:Minimax", "Retrain on the loss of the worst-off group"),
        ("dro", "retraining:DRO", "Retrain on each group's χ² worst-case loss"),
        ("pg", "gradient:Reinforce", "REINFORCE with a learned baseline"),
        ("trpo", "trpo:TRPO", "Trust region policy optimisation"),
        ("ppo", "gradient:PPO", "Proximal policy optimisation"),
        ("msa", "msa:SuccessiveApproximation", "The dissertation's Algorithm 3, as printed"),
        (
            "optimal-control",
            "control:OptimalControl",
            "Optimal control on a learned model of users",
        ),
    ):
        yield Ref(name, f"{__name__}.{target}", summary)
