"""Fitting a text controller against attacks: its lexicon, then its weights, then its votes.

- The words: A spelling is read as the likeliest known word within one slip. So is a real word, if
  that neighbour is a hundred times likelier. A spelling near no word may be left out. The known
  words are the tokenizer's, and those of the training texts that are in an English dictionary or in
  five different texts.
- The states: A small learned correction follows the embeddings and every block. It is fitted on the
  threat's attacks on the closed loop.
- The scores: Each word adds a vote for a class. The votes are fitted on the worst edits of each
  training text, which are known exactly because votes add up.

A fifth of the texts, up to 2,000, is held out, or up to half of a small set. With 95% confidence,
the three controls together cost at most `max_drop` of the accuracy on those, which is 2 points by
default. If the learned correction costs more, it is moved back towards its untrained weights, with
a warning. A model is harder to outvote on its own training texts than on new ones, so the votes
must keep the measured loss within `max_drop` at twice their weight too. A larger `max_drop` gives
them more weight, and so buys robustness. `healed.summary()` says what was chosen.

`threat` is any attack on texts, or a list. Training attacks at most 2,048 texts, with 2 queries
each for `edits` and `synonyms`, and 50 for any other attack. Change that with `minutes=20`, or with
`trainer={"samples": 10000, "queries": 10}`. The votes are fitted against every change that those
two can make, or against `edits` if the threat has neither. A trainer with an `attack` of its own
that differs from the threat is refused, as are `bounds`, `batch_size` and `smoothing`.

It needs a fast tokenizer. It mends no word of a script without spaces and, under a byte-level
tokenizer, only words in English letters.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from math import inf
from typing import Any, ClassVar

from torch import Tensor

from selfhealing._internal.registry.lookup import build, name_of
from selfhealing._internal.torch.batches import joined
from selfhealing.api.allowance import (
    MOST_HELD,
    shrink_to_allowance,
    warn_of_nothing,
    warn_of_too_few,
)
from selfhealing.api.closed_loop import ClosedLoop, OuterControl, Recipe
from selfhealing.api.control import Site
from selfhealing.api.cost import NO_COST, Allowance
from selfhealing.api.errors import InputError, NotInstalledError
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.held_out import HeldOut
from selfhealing.api.hooks import extra
from selfhealing.api.method import Fitting, Method
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.api.text import AttackingTextTrainer, Texts, TextTrainer, WordChanger
from selfhealing.api.words import most_edits
from selfhealing.harness.text.lexicon import Lexicon, word_weights
from selfhealing.harness.text.speller import Pieces, Speller
from selfhealing.harness.text.votes import Ballots, best_scale, reach_of, robust_votes
from selfhealing.harness.text.word_control import WordControl

_STRICTNESS = ((100.0, True), (100.0, False), (inf, False))
"""A lexicon's `capture` and `drop`, from the most protective to the mildest."""
_FOR_WORDS = 1 / 3
"""The share of `max_drop` that a strict lexicon may cost. The votes gain more by the rest."""
_MOST_VOTERS = 20_000
"""The votes are fitted on at most this many texts, which bounds their time and memory."""
_TRAINER = "attack-rounds"
_CORRECTION = {"name": "residual", "hidden": 32}
"""So narrow that it adds about 1% to the work of a model of BERT's width."""
_SCALE_SAMPLES = 128
"""Texts whose states set the scale of a learned correction."""
_LEAST_SHARE = 0.99
"""An embedding whose size is open keeps at least this share of the variance."""
_ALLOWANCE = Allowance(0.02)
"""Mending words costs little, so the wide allowance of a threat to tensors isn't needed."""
_HELD_OUT_PASSES = 6
"""Choosing the lexicon and measuring each cost run the held-out texts about this many times."""


class TextThreatMethod(Method):
    """Mends a text's words, corrects its states and lets its words vote, against an attack."""

    arguments: ClassVar[frozenset[str]] = frozenset({"threat", "trainer", "minutes"})
    how_to_ask: ClassVar[str] = "give a threat"
    example: ClassVar[Mapping[str, Any]] = {"threat": "edits"}

    @classmethod
    def serves(cls, modality: str) -> bool:
        return modality == "texts"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        return "threat" in given

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        if "threat" not in given:
            raise InputError("the method text-threat needs a threat to fit against, such as edits")
        if not (attacks := list(given["threat"].attacks)):
            raise InputError("a fixed set of texts is no threat to fit against: name an attack")
        trainer = given.get("trainer", {})
        table = {"name": trainer} if isinstance(trainer, str) else trainer
        if isinstance(table, Mapping) and table.get("name", _TRAINER) == _TRAINER:
            trainer = {
                "name": _TRAINER,
                "attack": attacks,
                "minutes": given.get("minutes"),
                **table,
            }
            if given.get("minutes") not in (None, trainer["minutes"]):
                raise InputError("minutes and the trainer's own minutes differ: give one")
        elif "minutes" in given:
            raise InputError(f"minutes is for the trainer {_TRAINER}, given by name or as a table")
        return {"embedding": _CORRECTION, "controller": "learned", **given, "trainer": trainer}

    def check(self, settings: HealSettings) -> None:
        if find_spec("lemminflect") is None:
            raise NotInstalledError(f"fitting against a threat needs lemminflect: {extra('text')}")
        trainer, name = settings.trainer, name_of("trainer", settings.trainer)
        if not (isinstance(trainer, AttackingTextTrainer) and isinstance(trainer, TextTrainer)):
            raise InputError(f"the trainer {name} attacks no texts, so it would ignore the threat")
        specs = trainer.attack if isinstance(trainer.attack, list) else [trainer.attack]
        if [build("attack", spec) for spec in specs] != list(settings.threat.attacks):
            raise InputError(f"the trainer {name} has an attack of its own: give it as the threat")

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        training = fitting.training_passes()
        held = min(len(fitting.data.samples) / 2, MOST_HELD)
        return training and training + _HELD_OUT_PASSES * held

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        allowance = fitting.settings.allowance(_ALLOWANCE)
        held = fitting.hold_out(allowance)
        batches = fitting.data.batches()
        if fitting.settings.embedding.sized:
            few = fitting.data.samples.split(_SCALE_SAMPLES, fitting.seed)[0]
            batches = few.batches(_SCALE_SAMPLES)
        start = fitting.close_loop(sites, batches, _LEAST_SHARE)
        return _with_three_controls(fitting, start, held, allowance)

    def outer_control(self, recipe: Recipe, stored: Mapping[str, Tensor]) -> OuterControl | None:
        return WordControl.restored(stored)


def _with_three_controls(
    fitting: Fitting, start: ClosedLoop, held: HeldOut, allowance: Allowance
) -> ClosedLoop:
    """Fit the words, the states and the scores within `allowance`, from an untrained law."""
    settings, reader = fitting.settings, fitting.reader()
    assert settings.trainer is not None
    data = Texts.of(*fitting.data.samples.take())
    speller = _speller(start, reader, data, held, allowance)
    healed = start.with_outer(WordControl(speller))
    if warn_of_too_few(len(held), allowance):
        return healed.add_to_summary(**NO_COST, trained=0.0)
    closed, untrained = replace(reader, model=healed), copy.deepcopy(healed.law.state_dict())
    if list(healed.law.requires_grad_(True).parameters()):
        settings.trainer.train(closed, data)
    healed.law.requires_grad_(False)
    healed.add_to_summary(**shrink_to_allowance(healed, untrained, held, allowance))
    votes = _votes(closed, speller, data, held, settings, allowance)
    healed = healed.with_outer(WordControl(speller, votes))
    if healed.recipe.tuning["trained"] or votes is not None or speller.lexicon.mend:
        return healed.add_to_summary(**held.cost(healed).figures(allowance.max_drop))
    warn_of_nothing(
        f"every control cost over {allowance.max_drop:.1%} of the accuracy on held-out texts",
        "give more texts, or a larger max_drop",
    )
    return healed


def _speller(
    start: ClosedLoop, reader: Reader, data: Texts, held: HeldOut, allowance: Allowance
) -> Speller:
    """Return the strictest lexicon that costs little, or else one that mends nothing."""
    pieces, plain = Pieces.of(reader.plain_tokenizer), TextTarget(reader)
    words = (pieces.words(row["input_ids"]) for row in reader.encode(data.texts))
    weights = word_weights(words, data.labels.tolist(), map(str.lower, pieces.whole_words()))
    for capture, drop in _STRICTNESS:
        speller = Speller(pieces, Lexicon(weights, capture, drop))
        # The copy shares the cache, so only texts that this lexicon changes are run again.
        target = replace(
            plain, reader=replace(reader, model=start.with_outer(WordControl(speller)))
        )
        share = 1 if (capture, drop) == _STRICTNESS[-1] else _FOR_WORDS
        cost = held.cost_of(target.scores(joined(held.inputs)))
        if cost.drop <= share * allowance.max_drop and allowance.accepts(cost):
            return speller
    return Speller(pieces, Lexicon(weights, mend=False))


def _votes(
    closed: Reader,
    speller: Speller,
    data: Texts,
    held: HeldOut,
    settings: HealSettings,
    allowance: Allowance,
) -> Tensor | None:
    """Return the scaled votes, if they help."""
    scores = held.scores(closed.model)
    attacks = [attack for attack in settings.threat.attacks if isinstance(attack, WordChanger)]
    attacks = attacks or [build("attack", "edits")]
    sources = [attack.spellings(closed, data.texts) for attack in attacks]
    lexicon, share = speller.lexicon, max(attack.words for attack in attacks)

    def spellings(word: str) -> list[str]:
        return [spelling for source in sources for spelling in source(word)]

    def ballots(texts: Texts) -> Ballots:
        rows = (closed.seen(row["input_ids"])[0] for row in closed.encode(texts.texts))
        budgets = [most_edits(text, share) for text in texts.texts]
        return Ballots.of(lexicon, map(speller.pieces.words, rows), texts.labels, budgets)

    fitting = ballots(data.split(_MOST_VOTERS, 0)[0])
    checking = ballots(Texts.of(joined(held.inputs), held.labels))
    reach = reach_of(lexicon, [fitting, checking], spellings)
    votes = robust_votes(fitting, reach, len(lexicon.weights), scores.shape[1])
    tallies = checking.tallies(votes, reach)
    scale = best_scale(tallies, scores, held.labels, held.cost_of, allowance)
    return scale * votes if scale else None
