"""Fitting a text controller against attacks: its lexicon, then its weights, then its votes.

- The words: A spelling is read as the likeliest known word within one slip. So is a real word, if
  that neighbour is a hundred times likelier. A spelling near no word may be left out. The known
  words are those of the training texts and the tokenizer.
- The states: A small learned correction follows the embeddings and every block. It is fitted on the
  threat's attacks on the closed loop.
- The scores: Each word adds a vote for a class. The votes are fitted on the worst edits of each
  training text, which are known exactly because votes add up.

A fifth of the texts, up to 1,000, is held out. The three controls together may cost `max_drop` of
the accuracy on those, which is 2 points by default. That is the measured loss, not a bound on it.
If the learned correction costs more, it is moved back towards its untrained weights, with a
warning. A larger `max_drop` gives the votes more weight, and so buys robustness. `healed.summary()`
says what was chosen.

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

from selfhealing._registry.lookup import build
from selfhealing.api.data import Samples
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.api.text import Texts
from selfhealing.api.words import most_edits
from selfhealing.harness.healing.allowance import HeldOut, taken_back
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.holdout import warn_of_nothing
from selfhealing.harness.healing.settings import HealSettings
from selfhealing.harness.inputs.batches import joined
from selfhealing.harness.modalities.text.lexicon import Lexicon, word_weights
from selfhealing.harness.modalities.text.speller import Pieces, Speller
from selfhealing.harness.modalities.text.votes import Ballots, best_scale, reach_of, robust_votes
from selfhealing.harness.modalities.text.word_control import WordControl

_STRICTNESS = ((100.0, True), (100.0, False), (inf, False))
"""A lexicon's `capture` and `drop`, from the most protective to the mildest."""
_FOR_WORDS = 1 / 3
"""The share of `max_drop` that a strict lexicon may cost. The votes gain more by the rest."""
_MOST_VOTERS = 20_000


def fitted_to_attacks(
    start: Healed, reader: Reader, samples: Samples, held: HeldOut, settings: HealSettings
) -> Healed:
    """`start` has the law before training. In all, the `held` texts lose at most `max_drop`."""
    assert settings.trainer is not None
    data, allowance = Texts.of(*samples.take()), settings.allowance()
    speller = _speller(start, reader, data, held, allowance)
    healed = start.with_outer(WordControl(speller))
    closed, untrained = replace(reader, model=healed), copy.deepcopy(healed.law.state_dict())
    if list(healed.law.requires_grad_(True).parameters()):
        settings.trainer.train(closed, data)
    healed.law.requires_grad_(False)
    kept = taken_back(healed, untrained, held, allowance, lambda lost: float(lost.double().mean()))
    scores = held.scores(healed)
    votes, tally = _votes(closed, speller, data, scores, held, settings)
    if not (kept["trained"] or votes is not None or speller.lexicon.mend):
        warn_of_nothing(
            f"every control cost over {allowance:.1%} of the accuracy on held-out texts",
            "give more texts, or a larger max_drop",
        )
    healed.noting(drop=held.drop(scores + tally), trained=kept["trained"])
    return healed.with_outer(WordControl(speller, votes))


def _speller(
    start: Healed, reader: Reader, data: Texts, held: HeldOut, allowance: float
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
        if held.drop(target.scores(joined(held.inputs))) <= share * allowance:
            return speller
    return Speller(pieces, Lexicon(weights, mend=False))


def _votes(
    closed: Reader,
    speller: Speller,
    data: Texts,
    scores: Tensor,
    held: HeldOut,
    settings: HealSettings,
) -> tuple[Tensor | None, Tensor]:
    """The scaled votes, if they help, and their sums on the held-out texts."""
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
    allowance = settings.allowance()
    scale = best_scale(tallies, scores, held.labels, lambda voted: held.drop(voted) <= allowance)
    return scale * votes if scale else None, scale * tallies[0]
