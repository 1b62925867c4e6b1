"""Trainers: ways to fit a model's weights."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl

_BALL = {"eps": 0.05}
"""The example options of a trainer that needs a budget."""


@hookimpl
def register_trainers() -> Iterator[Ref]:
    yield Ref("erm", f"{__name__}.erm:ERM", "Plain training on cross-entropy")
    yield Ref(
        "pgd-at", f"{__name__}.adversarial:PGDTraining", "Training on PGD examples", example=_BALL
    )
    yield Ref(
        "guarded-at",
        f"{__name__}.guarded:GuardedTraining",
        "Short adversarial fine-tuning that recovers from collapse",
        example=_BALL,
    )
    yield Ref(
        "trades",
        f"{__name__}.adversarial:TRADES",
        "Cross-entropy plus a worst-case KL term",
        example=_BALL,
    )
    for name, target, summary in (
        ("lora", "LoRA", "Low-rank fine-tuning of a language model"),
        ("lora-at", "AttackTraining", "LoRA, on the outputs of an attack too"),
        ("freelb", "FreeLB", "LoRA, against perturbed token embeddings"),
    ):
        yield Ref(name, f"{__name__}.language:{target}", summary, ("peft",), extra("text"))
    yield Ref(
        "attack-rounds",
        f"{__name__}.text_control:AttackRounds",
        "Texts: trains a controller on attacks against it",
    )
    for name, target, summary in (
        ("log-sum-exp", "LogSumExp", "A soft maximum of the loss over random perturbations"),
        ("lp", "Lp", "The Lp norm of the loss over random perturbations"),
        ("cvar", "CVaR", "Probabilistic robustness: the mean loss of the worst perturbations"),
    ):
        yield Ref(name, f"{__name__}.soft:{target}", summary, example=_BALL)
    example = {"requirements": [{"name": "smoothness", "level": 1}], "epochs": 5}
    for name, target, summary in (
        ("primal-dual", "PrimalDual", "Meets stated requirements, by learning their multipliers"),
        ("resilient", "Resilient", "Relaxes each requirement as far as that is worth its cost"),
        ("penalty", "Penalty", "Adds the requirements to the loss, with fixed weights"),
    ):
        yield Ref(name, f"{__name__}.lagrangian.trainers:{target}", summary, example=example)
