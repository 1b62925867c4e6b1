"""Constraints: what a model must satisfy."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl

_EXAMPLES: dict[str, dict[str, object]] = {
    "churn": {"level": 0.1, "previous": lambda inputs: inputs.flatten(1)[:, :2]},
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
        ("demographic-parity", "fairness:DemographicParity", "Groups get a class at similar rates"),
        ("equal-opportunity", "fairness:EqualOpportunity", "Similar true positive rates"),
        ("equalised-odds", "fairness:EqualisedOdds", "Similar true and false positive rates"),
        ("equalized-odds", "fairness:EqualisedOdds", "The same as equalised-odds"),
        (
            "rate-disparity",
            "fairness:RateDisparity",
            "Parity, opportunity or odds, by its `criterion`",
        ),
        (
            "four-fifths",
            "fairness:FourFifths",
            "No group's rate is far below another's, as a ratio",
        ),
        ("precision", "rates:Precision", "A floor on the precision"),
        ("recall", "rates:Recall", "A floor on the recall"),
        ("churn", "rates:PredictionChurn", "Few decisions differ from the previous model's"),
        ("mean-disparity", "groups:MeanDisparity", "Groups get similar predicted amounts"),
        ("group-loss", "groups:GroupLoss", "A bound on each group's loss"),
        ("loss-disparity", "groups:LossDisparity", "No group or client has a much higher loss"),
        ("counterfactual", "counterfactual:Counterfactual", "No prediction depends on a column"),
        ("adversarial-loss", "adversarial:AdversarialLoss", "A bound on the loss under attack"),
        ("dale", "adversarial:DALE", "A bound on the loss at Langevin samples"),
        ("invariance", "invariance:Invariance", "A bound on the loss under transformations"),
        ("smoothness", "smoothness:Smoothness", "A Lipschitz bound on a neighbourhood graph"),
        ("function", "function:Function", "Your own function of the model and a batch"),
    ):
        yield Ref(
            name, f"{__name__}.{target}", summary, example=_EXAMPLES.get(name, {"level": 0.1})
        )


@hookimpl
def register_corruptions() -> Iterator[Ref]:
    target = f"{__name__}.transformations:Transformed"
    yield Ref(
        "transformed",
        target,
        "A random rotation, translation, scaling or the like",
        example={"by": "rotation"},
    )
