"""Fitting a controller to a language model's states on the texts that it gets right."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from selfhealing._progress.display import track
from selfhealing._registry.lookup import describe
from selfhealing.api.control import Controller, Embedding, Learnable, SignalController, System
from selfhealing.api.errors import InputError
from selfhealing.api.reader import Reader, Tokens
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.text import Texts
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.identity import digest, weights_digest
from selfhealing.harness.healing.fitting import Fitting
from selfhealing.harness.healing.healed import Healed, Recipe
from selfhealing.harness.healing.holdout import fewest_held, smallest_share, warn_if_idle
from selfhealing.harness.healing.loop import bind
from selfhealing.harness.healing.text_healed import served
from selfhealing.harness.healing.text_learning import fitted_to_attacks
from selfhealing.harness.healing.text_settings import TextHealing
from selfhealing.harness.healing.text_sites import text_sites
from selfhealing.harness.healing.text_tuning import tuned
from selfhealing.harness.inputs.labels import check_order
from selfhealing.harness.inputs.texts import labelled_texts, reader_of, token_rows

LEAST_SHARE = 0.99
"""Unless it tunes, `heal` keeps at least this share. Thin complements make control cheap."""
_HELD_SHARE, _MOST_HELD = 0.2, 1000
_SCALED = 128
"""Texts whose states set the scale of a learned correction."""


@dataclass(frozen=True)
class _Data:
    rows: Sequence[Tokens]
    labels: Tensor | None

    def take(self, chosen: Sequence[int]) -> "_Data":
        labels = None if self.labels is None else self.labels[list(chosen)]
        return _Data([self.rows[row] for row in chosen], labels)


def fit_text(
    model: nn.Module,
    data: Any,
    tokenizer: Any,
    how: TextHealing,
    seed: int,
    latest: MutableMapping[str, Fitting] | None = None,
) -> Healed:
    """`latest` keeps the last fit, for defences that differ only in their gains or threshold."""
    if isinstance(how.embedding, Learnable):
        _unsupported()
    with frozen(model, seed):
        if how.threat is not None:
            return served(_against_threat(reader_of(model, tokenizer), data, how), {})
        return served(_on_clean_states(model, data, tokenizer, how, latest), {})


def _against_threat(reader: Reader, data: Any, how: TextHealing) -> Healed:
    model = reader.model
    texts, labels = labelled_texts(data, reader.names)
    rows = reader.encode(texts)
    everything = Texts.of(texts, reader.scores(rows).argmax(1) if labels is None else labels)
    sites = text_sites(model, how.sites, max(len(row["input_ids"]) for row in rows))
    make_law = how.controller.prepare(System(sites, _unsupported, _unsupported, _unsupported))
    if len(rows) <= (count := _held_out(len(rows))):
        raise InputError("too few texts to fit against a threat: give more")
    held, rest = everything.split(count, int(torch.randint(2**31, ())))
    some = rest.split(_SCALED, 0)[0]
    fitting = Fitting.start(sites, how.embedding, how.controller)
    _absorb(reader, fitting, _Data(reader.encode(some.texts), some.labels))
    law = make_law(fitting.projections(1.0)).to(placement(model)[0])
    made = describe("embedding", how.embedding), describe("controller", how.controller)
    threat = {"attacks": [describe("attack", each) for each in how.threat or ()]}
    healed = Healed(model, sites, law, Recipe(*made, weights_digest(model), None, threat=threat))
    return fitted_to_attacks(healed, reader, rest, held, how)


def _held_out(count: int) -> int:
    return min(_MOST_HELD, max(3, int(_HELD_SHARE * count)))


def _on_clean_states(
    model: nn.Module,
    data: Any,
    tokenizer: Any,
    how: TextHealing,
    latest: MutableMapping[str, Fitting] | None,
) -> Healed:
    everything, reader = _Data(*token_rows(data, model, tokenizer)), Reader(model, tokenizer)
    sites = text_sites(model, how.sites, max(len(r["input_ids"]) for r in everything.rows))
    system = System(sites, _unsupported, _unsupported, _unsupported)
    embedding, share = _opened(how.embedding)
    order = torch.randperm(len(everything.rows)).tolist()
    choosing = how.tune is not None or not how.embedding.sized
    count = _held_out(len(order)) * choosing
    if len(order) <= count:
        raise InputError("too few texts to choose ranks: give more, or the embedding's rank")
    rest = everything.take(order[count:])
    how.controller.prepare(system)  # which refuses early what can't run on texts
    derives = type(how.controller).__name__ if isinstance(how.controller, SignalController) else ""
    fitting = Fitting.start(sites, embedding, how.controller)
    if latest is None:
        _absorb(reader, fitting, rest)
    else:
        key = digest(model, [s.name for s in sites], embedding, derives, vars(rest))
        if key not in latest:
            latest.clear()
            latest[key] = _absorb(reader, fitting, rest)
        fitting = latest[key]

    def healed(share: float, controller: Controller = how.controller) -> Healed:
        law = controller.prepare(system)(fitting.projections(share))
        made = describe("embedding", how.embedding), describe("controller", controller)
        recipe = Recipe(*made, weights, None)
        return Healed(model, sites, law.to(placement(model)[0]).requires_grad_(False), recipe)

    weights = weights_digest(model)
    if not choosing:
        return healed(share)
    loss = _accuracy_loss(reader, everything.take(order[:count]))
    if how.tune is None:
        tuning = smallest_share(lambda each: loss(healed(each)), how.max_drop, LEAST_SHARE)
        best = healed(tuning["share"])
    else:
        texts, labels = labelled_texts(data, reader.names)
        chosen = order[: min(count, how.tune.samples)]
        held = [texts[row] for row in chosen], None if labels is None else labels[chosen]
        best, tuning = tuned(reader_of(model, tokenizer), *held, how, share, healed, loss)
    if count >= fewest_held(how.max_drop):  # with fewer, that has been named as the cause
        warn_if_idle(best.law, how.max_drop)
    best.recipe = replace(best.recipe, tuning=tuning)
    return best


def _unsupported(*_: object) -> NoReturn:
    raise InputError("texts take the pca or tucker embedding, with pid, pmp, riccati or greedy")


def _opened(embedding: Embedding) -> tuple[Embedding, float]:
    """The embedding without its `variance`, which one fit can then be asked for many of."""
    share = getattr(embedding, "variance", None)
    if share is None or not isinstance(embedding, BaseModel):
        return embedding, 1.0
    return embedding.model_copy(update={"variance": None}), share


def _absorb(reader: Reader, fitting: Fitting, data: _Data) -> Fitting:
    """Texts of equal length go together, so that no padding is ever seen."""
    predictions = torch.zeros(len(data.rows), dtype=torch.long)
    for group in track(list(reader.batches(data.rows, padded=False)), "Fitting subspaces"):
        batch = reader.collate([data.rows[row] for row in group])
        states, output = fitting.states(bind(reader.model, fitting.sites, [], batch))
        if data.labels is not None:
            predictions[group] = class_scores(output).argmax(1).cpu()
            right = (predictions[group] == data.labels[group]).to(states[0].device)
            states = [state[right] for state in states]
        if len(states[0]):
            fitting.absorb(states)
    if data.labels is not None:
        check_order(predictions, data.labels, reader.names)
        if not (predictions == data.labels).any():
            raise InputError("the model gets no training text right, so there is nothing to fit")
    return fitting


def _accuracy_loss(reader: Reader, held: _Data) -> Callable[[Healed], Tensor]:
    before = reader.scores(held.rows).argmax(1)
    labels = before if held.labels is None else held.labels

    def loss(healed: Healed) -> Tensor:
        after = replace(reader, model=healed).scores(held.rows).argmax(1)
        return (before == labels).int() - (after == labels).int()

    return loss
