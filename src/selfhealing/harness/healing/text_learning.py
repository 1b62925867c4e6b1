"""Fitting a text controller against attacks: its lexicon, then its weights, then its votes."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

from torch import Tensor

from selfhealing._registry.lookup import build
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.api.text import Rewriter, Texts
from selfhealing.api.words import most_edits
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.holdout import warn_of_nothing
from selfhealing.harness.healing.text_healed import Respelled
from selfhealing.harness.healing.text_lexicon import Lexicon, word_weights
from selfhealing.harness.healing.text_settings import TextHealing
from selfhealing.harness.healing.text_speller import Pieces, Speller
from selfhealing.harness.healing.text_votes import Ballots, best_scale, reach_of, robust_votes

_STRICTNESS = ((100.0, True), (100.0, False), (inf, False))
"""A lexicon's `capture` and `drop`, from the most protective to the mildest."""
_FOR_WORDS = 1 / 3
"""The share of `max_drop` that a strict lexicon may cost. The votes gain more by the rest."""
_MOST_VOTERS = 20_000


@dataclass(frozen=True)
class _HeldOut:
    texts: Texts
    right: int
    """How many the plain model gets right."""

    def drop(self, answers: Tensor) -> float:
        return (self.right - int((answers == self.texts.labels).sum())) / len(self.texts)


def fitted_to_attacks(
    start: Healed, reader: Reader, data: Texts, held: Texts, how: TextHealing
) -> Healed:
    """`start` has the law before training. In all, the `held` texts lose at most `max_drop`."""
    assert how.trainer is not None
    plain = TextTarget.rough(reader)
    before = _HeldOut(held, int((plain.scores(held.texts).argmax(1) == held.labels).sum()))
    healed = Respelled(start, _speller(start, plain, data, before, how.max_drop))
    closed = replace(reader, model=healed)
    untrained = {name: each.clone() for name, each in healed.law.state_dict().items()}
    if list(healed.law.requires_grad_(True).parameters()):
        how.trainer.fine_tune(closed, data, partial(build, "attack", protocol=Rewriter))
    healed.law.requires_grad_(False)
    scores, trained = _within_drop(closed, healed, untrained, before, how.max_drop)
    votes, tally = _votes(closed, healed.speller, data, scores, before, how)
    if not (trained or votes is not None or healed.speller.lexicon.mend):
        warn_of_nothing(
            f"every control cost over {how.max_drop:.1%} of the accuracy on held-out texts",
            "give more texts, or a larger max_drop",
        )
    tuning = {"drop": before.drop((scores + tally).argmax(1)), "trained": trained}
    healed.recipe = replace(healed.recipe, tuning=tuning)
    return Respelled(healed, healed.speller, votes)


def _speller(
    start: Healed, plain: TextTarget, data: Texts, held: _HeldOut, max_drop: float
) -> Speller:
    """The strictest lexicon that costs little, or else one that mends nothing."""
    reader = plain.reader
    pieces = Pieces.of(reader.plain_tokenizer)
    words = (pieces.words(row["input_ids"]) for row in reader.encode(data.texts))
    weights = word_weights(words, data.labels.tolist(), pieces.whole_words())
    for capture, drop in _STRICTNESS:
        speller = Speller(pieces, Lexicon(weights, capture, drop))
        # The copy shares the cache, so only texts that this lexicon changes are run again.
        target = replace(plain, reader=replace(reader, model=Respelled(start, speller)))
        share = 1 if (capture, drop) == _STRICTNESS[-1] else _FOR_WORDS
        if held.drop(target.scores(held.texts.texts).argmax(1)) <= share * max_drop:
            return speller
    return Speller(pieces, Lexicon(weights, mend=False))


def _within_drop(
    closed: Reader, healed: Healed, untrained: dict[str, Tensor], held: _HeldOut, max_drop: float
) -> tuple[Tensor, float]:
    """Take training back until it costs no more than allowed. Gives scores and the share kept."""
    trained = {name: each.clone() for name, each in healed.law.state_dict().items()}
    for kept in (1.0, 0.5, 0.0):
        healed.law.load_state_dict(
            {
                name: untrained[name] + kept * (each - untrained[name])
                for name, each in trained.items()
            }
        )
        scores = TextTarget.rough(closed).scores(held.texts.texts)
        if held.drop(scores.argmax(1)) <= max_drop:
            break
    return scores, kept


def _votes(
    closed: Reader, speller: Speller, data: Texts, scores: Tensor, held: _HeldOut, how: TextHealing
) -> tuple[Tensor | None, Tensor]:
    """The scaled votes, if they help, and their sums on the held-out texts."""
    attacks: list[Any] = [each for each in how.threat or () if hasattr(each, "spellings")]
    attacks = attacks or [build("attack", "edits")]
    sources = [attack.spellings(closed, data.texts) for attack in attacks]
    lexicon, share = speller.lexicon, max(attack.words for attack in attacks)

    def spellings(word: str) -> list[str]:
        return [each for source in sources for each in source(word)]

    def ballots(texts: Texts) -> Ballots:
        rows = (closed.seen(row["input_ids"])[0] for row in closed.encode(texts.texts))
        budgets = [most_edits(text, share) for text in texts.texts]
        return Ballots.of(lexicon, map(speller.pieces.words, rows), texts.labels, budgets)

    fitting, checking = ballots(data.split(_MOST_VOTERS, 0)[0]), ballots(held.texts)
    reach = reach_of(lexicon, [fitting, checking], spellings)
    votes = robust_votes(fitting, reach, len(lexicon.weights), scores.shape[1])
    tallies = checking.tallies(votes, reach)
    scale = best_scale(tallies, scores, checking.labels, lambda a: held.drop(a) <= how.max_drop)
    return scale * votes if scale else None, scale * tallies[0]
