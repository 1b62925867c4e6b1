"""`heal`: fit embeddings to a model's clean states, and close the loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.control import Learnable, System
from selfhealing.api.data import IGNORED, class_labels
from selfhealing.api.errors import InputError
from selfhealing.api.options import Options, parse
from selfhealing.api.prepared import runnable
from selfhealing.api.progress import track
from selfhealing.api.scores import placement
from selfhealing.api.state import seeded
from selfhealing.api.threat import Bounds, Threat
from selfhealing.harness.batches import Batch, batches, check_labels
from selfhealing.harness.checkpoints import checkpointing
from selfhealing.harness.classifier import Scorer
from selfhealing.harness.columns import UNIT, for_frame
from selfhealing.harness.guard import frozen
from selfhealing.harness.healing.fitting import Fitting
from selfhealing.harness.healing.healed import Healed, Recipe
from selfhealing.harness.healing.holdout import Holdout, smallest_share
from selfhealing.harness.healing.learning import fit_to_threat, training_data
from selfhealing.harness.healing.loop import bind
from selfhealing.harness.healing.settings import Healing
from selfhealing.harness.healing.sites import find_sites
from selfhealing.harness.healing.smoothed import Smoothed
from selfhealing.harness.healing.text_fit import fit_text
from selfhealing.harness.healing.text_settings import TextHealing
from selfhealing.harness.identity import weights_digest
from selfhealing.harness.published import read_for
from selfhealing.harness.registry import Spec, describe
from selfhealing.harness.texts import reads_text
from selfhealing.harness.threats import BoundsField, members, threat_settings, unaimed

_FEWEST_HELD_OUT = 3


class _Bounded(Options):
    bounds: BoundsField


def heal(
    model: nn.Module,
    data: Any,
    *,
    sites: Sequence[str] | None = None,
    embedding: Spec | None = None,
    controller: Spec | None = None,
    preset: str | None = None,
    threat: Spec | None = None,
    trainer: Spec | None = None,
    smoothing: Mapping[str, float] | None = None,
    bounds: Bounds = UNIT,
    max_drop: float = 0.02,
    batch_size: int = 128,
    tokenizer: Any = None,
    tune: bool | Mapping[str, Any] = False,
    checkpoint: str | PathLike[str] | None = None,
    seed: int = 0,
) -> Healed:
    """Return `model` under closed-loop control, fitted on clean training `data`.

    Args:
        model: Any module. It is shared with the result and left unchanged.
        data: A pair of tensors or arrays, a Dataset or a DataLoader; for a language model, also
            (texts, labels). Without labels, the model's own predictions stand in for them.
            A path or a data set's name stands for its training part.
        sites: `"input"` and submodules' names. The default is the input and top-level blocks.
        embedding: The model of states that is fitted at each site. The default is `pca`;
            `residual` with a threat; `tucker` on texts.
        controller: The rule that steers states towards their embedding. The default is
            `riccati`; `learned` with a threat; `pid` on texts.
        preset: `"paper-pmp"` or `"paper-pid"`: the dissertation's embedding and controller.
        threat: `{"norm": ..., "eps": ...}`, another threat, a corruption or a list of those, to
            fit against through the closed loop. Without one, the embeddings see clean data only.
        trainer: How to fit against the threat. Options alone, such as `{"epochs": 5}`, change
            the default trainer's.
        smoothing: `{"sigma": ...}` fits on Gaussian noise and gives a classifier that votes over
            it, whose robustness `evaluate` and its own `certify` can prove.
        bounds: The range of valid input values. It matters with a threat or smoothing.
        max_drop: Where the embedding's options leave its rank open, the most clean accuracy
            (0 to 1) that the choice may cost, judged on held-out training data.
        batch_size: Samples per pass, unless `data` is a DataLoader.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        tune: For texts, choose the ranks and gains on held-out training data.
        checkpoint: A folder in which fitting saves its state, so that the same call resumes.
        seed: Decides which samples are held out.
    """
    given = {
        "sites": [sites] if isinstance(sites, str) else sites,
        "embedding": embedding,
        "controller": controller,
        "preset": preset,
        "max_drop": max_drop,
    }
    aim = {"threat": threat, "trainer": trainer, "smoothing": smoothing}
    if tokenizer is not None or reads_text(model):
        own = {key: value for key, value in aim.items() if value is not None}
        for_texts = parse(TextHealing, {**given, **own, "tune": tune})
        with checkpointing(checkpoint, model, for_texts):
            return fit_text(model, data, tokenizer, for_texts, seed)
    if tune:
        raise InputError("tune is for texts: for other inputs, give a threat to fit against")
    aim["threat"], bounds = for_frame(threat, bounds, data)
    how = parse(Healing, {**given, **aim, "batch_size": batch_size})
    model = runnable(model)
    if isinstance(data, str | PathLike):
        data = read_for(model, data).train
    with checkpointing(checkpoint, model, how, bounds):
        return fit_controller(model, data, how, parse(_Bounded, {"bounds": bounds}).bounds, seed)


def fit_controller(model: nn.Module, data: Any, how: Healing, bounds: Bounds, seed: int) -> Healed:
    """`heal`, from settings that are already checked."""
    stream = partial(batches, data, model, how.batch_size)
    with frozen(model, seed):
        passing = stream()
        first = next(passing)
        for threat in map(unaimed, members(how.threat)):
            if isinstance(threat, Threat):
                threat.around(first[0], bounds)  # which refuses what doesn't apply, before any work
        with seeded(seed):
            sites = find_sites(model, first[0], how.sites)
        device, dtype = placement(model)
        system = System(
            sites,
            lambda x: bind(model, sites, [x.to(dtype or x.dtype, copy=True)], {}),
            stream,
            cache(lambda: training_data(data, stream(), model, bounds)),
        )
        recipe = Recipe(
            describe("embedding", how.embedding),
            describe("controller", how.controller),
            weights_digest(model),
            list(first[0].shape[1:]),
            threat=threat_settings(how.threat) if how.threat else None,
            bounds=bounds,
            smoothing=how.smoothing.model_dump() if how.smoothing else None,
        )
        healed = _on_clean_states(model, system, chain([first], passing), how, recipe)
        healed.law.to(device)
        if how.threat is not None and how.trainer is not None:
            fit_to_threat(healed, system.data(), how.threat, how.trainer)
        law = healed.law.requires_grad_(False)
        return (Smoothed if how.smoothing else Healed)(model, sites, law, healed.recipe)


def _on_clean_states(
    model: nn.Module, system: System, stream: Iterable[Batch], how: Healing, recipe: Recipe
) -> Healed:
    fitting = Fitting.start(system.sites, how.embedding, how.controller)
    make_law = how.controller.prepare(system)

    def healed(share: float, recipe: Recipe) -> Healed:
        projections = fitting.projections(share)
        if isinstance(how.embedding, Learnable):
            how.embedding.learn(system, projections)
        return Healed(model, system.sites, make_law(projections), recipe)

    stream = track(stream, "Fitting embeddings")
    if how.embedding.sized:
        _absorb(system, fitting, (inputs for inputs, _ in stream))
        return healed(1.0, recipe)
    held = Holdout()
    if not _absorb(system, fitting, held.rest(stream)) or len(held) < _FEWEST_HELD_OUT:
        raise InputError("too few samples to choose ranks: give more, or the embedding's rank")
    loss = _accuracy_loss(model, held, how.batch_size)
    tuning = smallest_share(lambda share: loss(healed(share, recipe)), how.max_drop)
    return healed(tuning["share"], replace(recipe, tuning=tuning))


def _absorb(system: System, fitting: Fitting, stream: Iterable[Tensor]) -> int:
    """Show the clean states to their fits, and count the samples."""
    count = 0
    for inputs in stream:
        fitting.watch(system.rollout(inputs))
        count += len(inputs)
    return count


def _accuracy_loss(model: nn.Module, held: Holdout, size: int) -> Callable[[Healed], Tensor]:
    plain = Scorer.probe(model, next(held.batches(size))[0])

    given = [labels for _, labels in held.batches(size) if labels is not None]

    def scores(classifier: Scorer) -> Tensor:
        return torch.cat([classifier(inputs) for inputs, _ in held.batches(size)])

    before = scores(plain)
    labels = class_labels(torch.cat(given)) if given else before.argmax(1)
    check_labels(labels, plain.classes)

    def right(found: Tensor) -> Tensor:
        return (
            found.argmax(1) == labels
            if labels.ndim == 1
            else (((found > 0) == labels) | (labels == IGNORED)).all(1)
        ).int()

    return lambda healed: right(before) - right(scores(replace(plain, model=healed)))
