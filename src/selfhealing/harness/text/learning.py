"""Fitting a text controller against attacks: its lexicon, then its weights, then its votes.

- The words: A spelling is read as the likeliest known word within one slip. So is a real word, if
  that neighbour is a hundred times likelier. A spelling near no word may be left out. The known
  words are those of the training texts and the tokenizer.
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
from dataclasses import replace
from math import inf
from typing import Any

from torch import Tensor

from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.batches import joined
from selfhealing.api.cost import NO_COST, Allowance
from selfhealing.api.data import Samples
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.api.text import Texts
from selfhealing.api.words import most_edits
from selfhealing.harness.healing.allowance import (
    shrink_to_allowance,
    warn_of_nothing,
    warn_of_too_few,
)
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.held_out import HeldOut
from selfhealing.harness.healing.settings import HealSettings
from selfhealing.harness.text.lexicon import Lexicon, word_weights
from selfhealing.harness.text.speller import Pieces, Speller
from selfhealing.harness.text.votes import Ballots, best_scale, reach_of, robust_votes
from selfhealing.harness.text.word_control import WordControl

_STRICTNESS = ((100.0, True), (100.0, False), (inf, False))
"""A lexicon's `capture` and `drop`, from the most protective to the mildest."""
_FOR_WORDS = 1 / 3
"""The share of `max_drop` that a strict lexicon may cost. The votes gain more by the rest."""
_MOST_VOTERS = 20_000


def fitted_to_attacks(
    start: Healed,
    reader: Reader,
    samples: Samples,
    held: HeldOut,
    settings: HealSettings,
    allowance: Allowance,
) -> Healed:
    """Fit the three controls within `allowance`. `start` has the law before training."""
    assert settings.trainer is not None
    data = Texts.of(*samples.take())
    speller = _speller(start, reader, data, held, allowance)
    healed = start.with_outer(WordControl(speller))
    if warn_of_too_few(len(held), allowance):
        return healed.noting(**NO_COST, trained=0.0)
    closed, untrained = replace(reader, model=healed), copy.deepcopy(healed.law.state_dict())
    if list(healed.law.requires_grad_(True).parameters()):
        settings.trainer.train(closed, data)
    healed.law.requires_grad_(False)
    healed.noting(**shrink_to_allowance(healed, untrained, held, allowance))
    votes = _votes(closed, speller, data, held, settings, allowance)
    healed = healed.with_outer(WordControl(speller, votes))
    if healed.recipe.tuning["trained"] or votes is not None or speller.lexicon.mend:
        return healed.noting(**held.cost(healed).figures(allowance.max_drop))
    warn_of_nothing(
        f"every control cost over {allowance.max_drop:.1%} of the accuracy on held-out texts",
        "give more texts, or a larger max_drop",
    )
    return healed


def _speller(
    start: Healed, reader: Reader, data: Texts, held: HeldOut, allowance: Allowance
) -> Speller:
    """The strictest lexicon that costs little, or else one that mends nothing."""
    pieces, plain = Pieces.of(reader.plain_tokenizer), TextTarget(reader)
    words = (pieces.words(row["input_ids"]) for row in reader.encode(data.texts))
    weights = word_weights(words, data.labels.tolist(), pieces.whole_words())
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
    attacks: list[Any] = [each for each in settings.threat.attacks if hasattr(each, "spellings")]
    attacks = attacks or [build("attack", "edits")]
    sources = [attack.spellings(closed, data.texts) for attack in attacks]
    lexicon, share = speller.lexicon, max(attack.words for attack in attacks)

    def spellings(word: str) -> list[str]:
        return [each for source in sources for each in source(word)]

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
