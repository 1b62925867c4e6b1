"""Constraints: what a model must satisfy."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl

_EXAMPLES: dict[str, dict[str, object]] = {
    "rate-disparity": {"level": 0.1},
    "loss-disparity": {"level": 0.1},
    "counterfactual": {"level": 0.1, "column": [0]},
    "adversarial-loss": {"level": 1, "eps": 0.1},
    "dale": {"level": 1, "eps": 0.1},
    "invariance": {"level": 1, "transformations": ["rotation"]},
    "smoothness": {"level": 1},
    "function": {"function": lambda model, x, y: model(x).square().mean()},
}


@hookimpl
def register_constraints() -> Iterator[Ref]:
    for name, target, summary in (
        ("rate-disparity", "groups:RateDisparity", "Groups get a prediction at similar rates"),
        ("loss-disparity", "groups:LossDisparity", "No group or client has a much higher loss"),
        ("counterfactual", "counterfactual:Counterfactual", "No prediction depends on a column"),
        ("adversarial-loss", "adversarial:AdversarialLoss", "A bound on the loss under PGD"),
        ("dale", "adversarial:DALE", "A bound on the loss at Langevin samples"),
        ("invariance", "invariance:Invariance", "A bound on the loss under transformations"),
        ("smoothness", "smoothness:Smoothness", "A Lipschitz bound on a neighbourhood graph"),
        ("function", "function:Function", "Your own function of the model and a batch"),
    ):
        yield Ref(name, f"{__name__}.{target}", summary, example=_EXAMPLES.get(name, {}))


@hookimpl
def register_corruptions() -> Iterator[Ref]:
    target = f"{__name__}.transformations:Transformed"
    yield Ref(
        "transformed",
        target,
        "A random rotation, translation, scaling or the like",
        example={"by": "rotation"},
    )
