"""Checks on attacks, threats, corruptions and modalities."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.attack import Attack, Target
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Modality
from selfhealing.api.reader import TextTarget
from selfhealing.api.scores import margin
from selfhealing.api.text import Rewriter
from selfhealing.api.threat import Ball, Corruption, Region, Threat
from selfhealing.harness.evaluation.evaluate import evaluate
from selfhealing.harness.evaluation.judge import guarded
from selfhealing.harness.evaluation.proposals import validate_proposals
from selfhealing.testing import toys

_BALLS = (Ball(eps=0.3), Ball(norm="l2", eps=2), Ball(norm="l1", eps=10))


def check_attack(attack: Any) -> Iterator[str]:
    toys.expect(attack, Attack, Rewriter)
    if isinstance(attack, Rewriter):
        yield from _check_rewriter(attack)
        return
    model, inputs = toys.network().requires_grad_(False), toys.pictures().test.take(slice(6))[0]
    target, refusals = Target(model), []
    labels = target.scores(inputs).argmax(1)

    def propose(region: Region) -> list[Tensor]:
        found = guarded("under test", lambda: attack.propose(target, region, labels))
        return [validate_proposals("under test", region, found)]

    for ball in _BALLS:
        region = ball.around(inputs.clone(), (0, 1))
        try:
            (points,) = propose(region)
        except InputError as refusal:  # it may serve some norms only, if it says so
            refusals.append(str(refusal))
            continue
        if not region.centre.equal(inputs):
            yield "It changes region.centre in place: work on a clone."
        if margin(model(points), labels).mean() <= margin(model(inputs), labels).mean():
            yield f"In {ball.norm}, it leaves the model no worse off: check its gradient's sign."
        if ball is _BALLS[0] and not toys.repeats(partial(propose, region)):
            yield toys.UNSEEDED
    yield from refusals if len(refusals) == len(_BALLS) else ()


def _check_rewriter(attack: Rewriter) -> Iterator[str]:
    attack.check()
    reader, texts = toys.language_model(), toys.sentences().texts
    data = texts, reader.scores(reader.encode(texts)).argmax(1)
    asked = []

    class Watched:
        words, check = attack.words, attack.check

        def rewrite(self, target: TextTarget, texts: Any, labels: Tensor) -> Any:
            found = attack.rewrite(target, texts, labels)
            asked.append(target.forward)
            return found

    evaluate(reader.model, data, tokenizer=reader.tokenizer, attacks=[Watched()])
    if not any(asked):
        yield "It never asks the model: score its candidates with target.scores."


def check_threat(threat: Any) -> Iterator[str]:
    toys.expect(threat, Threat)
    inputs = toys.pictures().test.take(slice(6))[0]
    region, direction = threat.around(inputs.clone(), (0, 1)), torch.randn_like(inputs)
    points = {"random": region.random(), "furthest": region.furthest(direction)}
    points |= {"project": region.project(inputs + direction), "uniform": region.uniform()}
    for name, each in points.items():
        validate_proposals(f"`{name}`", region, each)
    gains = {name: ((each - inputs) * direction).flatten(1).sum(1) for name, each in points.items()}
    if (torch.stack(list(gains.values())).amax(0) > gains["furthest"] + 1e-4).any():
        yield "`furthest` is beaten by another point of the region, so attacks would be too weak."
    if not torch.allclose(region.project(points["random"]), points["random"], atol=1e-5):
        yield "`project` moves points that are in the region already."


def check_modality(modality: Any) -> Iterator[str]:
    if not isinstance(modality, Modality):
        yield "It must be a subclass of selfhealing.api.modality.Modality."
        return
    for name in ("accepts", "scorer", "validate_proposals", "search"):
        if not any(name in vars(each) for each in type(modality).__mro__ if each is not Modality):
            yield f"It must define `{name}`."
            return
    if modality.accepts(toys.network()):
        yield "`accepts` claims a plain network of tensors: go by something that marks your models."


def check_corruption(corruption: Any) -> Iterator[str]:
    toys.expect(corruption, Corruption)
    inputs = toys.pictures().test.take()[0]
    changed = corruption.apply(inputs.clone(), (0, 1))
    if not isinstance(changed, Tensor) or (changed.shape, changed.dtype) != (
        inputs.shape,
        inputs.dtype,
    ):
        yield "`apply` must return a tensor of the inputs' shape and type."
    elif not torch.isfinite(changed).all():
        yield "`apply` returns NaN or infinity."
    elif not toys.repeats(lambda: [corruption.apply(inputs.clone(), (0, 1))]):
        yield toys.UNSEEDED
