"""`heal`: fit embeddings to a model's clean states, and close the loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from selfhealing.api.control import Controller, Embedding, Fit, Law, Rollout, System
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Options, parse
from selfhealing.api.progress import track
from selfhealing.api.scores import placement
from selfhealing.harness.batches import Batch, batches, check_labels
from selfhealing.harness.classifier import Classifier
from selfhealing.harness.digest import weights_digest
from selfhealing.harness.guard import borrowed, seeded
from selfhealing.harness.healing.healed import Healed, Recipe
from selfhealing.harness.healing.holdout import Holdout, smallest_share
from selfhealing.harness.healing.loop import run_steered
from selfhealing.harness.healing.sites import find_sites
from selfhealing.harness.registry import Built, Spec, describe

_FEWEST_HELD_OUT = 3


class Healing(Options):
    """The settings of `heal`, which are also those of a defence in an experiment."""

    sites: tuple[str, ...] | None = None
    embedding: Annotated[Embedding, Built("embedding"), Field(default="pca")]
    controller: Annotated[Controller, Built("controller"), Field(default="riccati")]
    max_drop: Number = Field(default=0.02, ge=0, lt=1)
    batch_size: int = Field(default=128, ge=1)


def heal(
    model: nn.Module,
    data: Any,
    *,
    sites: Sequence[str] | None = None,
    embedding: Spec = "pca",
    controller: Spec = "riccati",
    max_drop: float = 0.02,
    batch_size: int = 128,
    seed: int = 0,
) -> Healed:
    """Return `model` under closed-loop control, fitted on clean training `data`.

    Args:
        model: Any module. It is shared with the result and left unchanged.
        data: A pair of tensors or arrays, a Dataset or a DataLoader. Without labels, the
            model's own predictions stand in for them.
        sites: `"input"` and submodules' names. The default is the input and top-level blocks.
        embedding: The model of clean states that is fitted at each site.
        controller: The rule that steers states towards their embedding.
        max_drop: Where the embedding's options leave its rank open, the most clean accuracy
            (0 to 1) that the choice may cost, judged on held-out training data.
        batch_size: Samples per pass, unless `data` is a DataLoader.
        seed: Decides which samples are held out.
    """
    given = {
        "sites": [sites] if isinstance(sites, str) else sites,
        "embedding": embedding,
        "controller": controller,
        "max_drop": max_drop,
        "batch_size": batch_size,
    }
    return fit_controller(model, data, parse(Healing, given), seed)


def fit_controller(model: nn.Module, data: Any, how: Healing, seed: int) -> Healed:
    """`heal`, from settings that are already checked."""

    def stream() -> Iterator[Batch]:
        return batches(data, model, how.batch_size)

    with borrowed(model, seed):
        passing = stream()
        first = next(passing)
        with seeded(seed):
            sites = find_sites(model, first[0], how.sites)
        dtype = placement(model)[1] or first[0].dtype

        def rollout(inputs: Tensor) -> Rollout:
            return partial(run_steered, model, sites, [inputs.to(dtype, copy=True)], {})

        system = System(sites, rollout, stream)
        fits = [how.embedding.start(site) for site in sites]
        make_law = how.controller.prepare(system)
        recipe = Recipe(
            describe("embedding", how.embedding),
            describe("controller", how.controller),
            weights_digest(model),
            list(first[0].shape[1:]),
        )

        def law(share: float) -> Law:
            return make_law([fit.projection(share) for fit in fits])

        everything = track(chain([first], passing), "Fitting embeddings")
        if how.embedding.sized:
            _absorb(system, fits, (inputs for inputs, _ in everything))
            return Healed(model, sites, law(1.0), recipe)
        held = Holdout()
        if not _absorb(system, fits, held.rest(everything)) or len(held) < _FEWEST_HELD_OUT:
            raise InputError("too few samples to choose ranks: give more, or the embedding's rank")
        loss = _accuracy_loss(model, held, how.batch_size)
        tuning = smallest_share(lambda s: loss(Healed(model, sites, law(s), recipe)), how.max_drop)
        return Healed(model, sites, law(tuning["share"]), replace(recipe, tuning=tuning))


def _absorb(system: System, fits: Sequence[Fit], stream: Iterable[Tensor]) -> int:
    """Show every site's clean states to its fit, and count the samples."""

    def watch(index: int, state: Tensor) -> Tensor:
        if not state.isfinite().all():
            raise InputError(f"the model gives NaN or infinity at {system.sites[index].name!r}")
        fits[index].update(state)
        return state

    count = 0
    for inputs in stream:
        system.rollout(inputs)(watch)
        count += len(inputs)
    return count


def _accuracy_loss(model: nn.Module, held: Holdout, size: int) -> Callable[[Healed], Tensor]:
    plain = Classifier.probe(model, next(held.batches(size))[0])

    def predictions(classifier: Classifier) -> Tensor:
        return torch.cat([classifier(inputs).argmax(1) for inputs, _ in held.batches(size)])

    before = predictions(plain)
    given = [labels for _, labels in held.batches(size) if labels is not None]
    labels = torch.cat(given) if given else before
    check_labels(labels, plain.classes)
    right = (before == labels).int()
    return lambda healed: right - (predictions(replace(plain, model=healed)) == labels).int()
