"""Healing a language model with no threat named: against slips that have no attacker.

The slips are typing errors, spellings by ear, OCR confusions, lost spaces and wrong letter case.
The controller is a noisy-channel corrector (Kernighan, Church and Gale, 1990) on the tokens, and
leaves the model's states alone. It is fitted in three steps, of which none needs labels:

- The words: Words and pairs of words are counted in up to two million tokens of the texts, and
  mixed with SymSpell's English dictionary and the tokenizer's own words. A pair, or a word that
  neither of those has, is kept only if it is in five different texts.
- The dead band: A text is mended only if slips explain it better than names, rare words or another
  language do, and better than they explain 95% of the held-out texts. The band is then widened
  until the controller costs at most `max_drop` on those, 2 points by default, with 95% confidence.
- The trial: Up to 256 held-out texts get random slips. Unless mending brings the model's outputs
  significantly nearer to the clean ones, the controller does nothing, and `heal` says so.

`healed.summary()` has the `dead_band`'s edge in log odds, the share of the held-out texts that are
`changed`, and the share of the slips' distance that was `won_back` in the trial. `detect` ranks a
text's odds of having slips, many unknown words or an odd case among the held-out texts' odds.

It needs a fast tokenizer that marks where words start. It mends no word of a script without spaces
and, under a byte-level tokenizer, only words in English letters. It joins no word that a stray
space has cut in two. Outside English it knows only the words of your texts and of the tokenizer.
"""

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from math import inf
from typing import Any, ClassVar

import torch
from torch import Tensor

from selfhealing._internal.progress.display import track
from selfhealing.api.allowance import MOST_HELD, warn_of_nothing, warn_of_too_few
from selfhealing.api.closed_loop import ClosedLoop, OuterControl, Recipe
from selfhealing.api.control import Site
from selfhealing.api.cost import NO_COST, Allowance, CleanCost
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError, NotInstalledError
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.hooks import extra
from selfhealing.api.method import Fitting, Method
from selfhealing.api.options import parse
from selfhealing.api.reader import Reader
from selfhealing.api.text import STATE_ARGUMENTS
from selfhealing.harness.inputs.labels import check_order
from selfhealing.harness.text.slips.control import SlipControl
from selfhealing.harness.text.slips.corrector import Corrector
from selfhealing.harness.text.slips.trial import TRIAL_TEXTS, share_won_back
from selfhealing.harness.text.speller import Pieces

_NO_STATE_CONTROL = {
    "sites": ("word-embeddings",),
    "embedding": {"name": "residual", "hidden": 1},
    "controller": "learned",
}
"""A closed loop needs a law. This one is the identity, and is neither trained nor run: a learned
correction after every block added nothing to the mended words on SST-2."""
_ALLOWANCE = Allowance(0.02)
_MOST_TOKENS = 2_000_000
"""Words are counted in this many tokens, which bounds the time and the memory."""
_TOKENS_PER_SECOND = 15_000
"""With `minutes`, so many are counted for each second of it, which takes about a fifth."""
_FEWEST_KEPT = 600
"""However long the texts are, enough are kept for the allowance."""
_LENGTH_SAMPLES = 64
"""The mean length of the texts is taken on this many."""
_INSIDE = 0.95
"""At least this share of the held-out texts lie inside the dead band."""


class TextSlipsMethod(Method):
    """Mends the slips in a text that looks damaged. It is what `heal` does to a language model."""

    arguments: ClassVar[frozenset[str]] = frozenset({"minutes"})
    takes_any_model: ClassVar[bool] = True
    uses_law: ClassVar[bool] = False
    how_to_ask: ClassVar[str] = "give no threat, preset, sites, embedding or controller"

    @classmethod
    def serves(cls, modality: str) -> bool:
        return modality == "texts"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        return "threat" not in given and STATE_ARGUMENTS.isdisjoint(given)

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        return {**_NO_STATE_CONTROL, **given}

    def check(self, settings: HealSettings) -> None:
        usual = parse(HealSettings, {"method": self, **_NO_STATE_CONTROL})
        for key in _NO_STATE_CONTROL:
            if getattr(settings, key) != getattr(usual, key):
                raise InputError(f"{key} doesn't apply to text-slips, which mends words alone")
        if find_spec("symspellpy") is None:
            raise NotInstalledError(f"mending slips needs symspellpy's words: {extra('text')}")

    def sites(self, fitting: Fitting) -> list[Site]:
        fitting.data = fitting.data.with_samples(_kept(fitting))
        return fitting.usual_sites()

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        """Both models run about a quarter of the texts as they are, and some with slips."""
        held = min(len(fitting.data.samples) / 4, MOST_HELD)
        return 2 * (held + min(held, TRIAL_TEXTS))

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        reader, allowance = fitting.reader(), fitting.settings.allowance(_ALLOWANCE)
        pieces = Pieces.of(reader.plain_tokenizer)
        held = fitting.hold_out(allowance)
        if fitting.data.labelled and held.labels.ndim == 1:
            check_order(held.plain_scores.argmax(1), held.labels, reader.names)
        items = fitting.data.samples.take()[0]
        start = fitting.close_loop(sites, [(items[:2], None)])
        corrector = Corrector.fitted(pieces, _ids(reader, items))
        held_items = [item for batch in held.inputs for item in batch]
        held_ids = list(_ids(reader, held_items))
        odds = [corrector.odds(ids) for ids in track(held_ids, "Reading words")]
        damaged, unlike = torch.tensor(odds, dtype=torch.float64).T

        def with_edge(edge: float) -> ClosedLoop:
            control = SlipControl(corrector.with_edge(edge), unlike[: len(held)], reader.longest)
            return start.with_outer(control)

        if warn_of_too_few(len(held), allowance):
            return with_edge(inf).add_to_summary(**NO_COST, changed=0.0)
        narrowest = max(0.0, float(damaged[: len(held)].quantile(_INSIDE, interpolation="higher")))
        cost = held.cost(with_edge(narrowest))
        edge = _edge(narrowest, damaged, cost, allowance)
        healed = with_edge(edge)
        won_back = share_won_back(fitting, healed, held, held_items)
        if won_back is None:
            warn_of_nothing(
                "on texts with slips, mending brought the outputs no nearer to the clean ones",
                "give more texts, which must be clean and in a script with spaces",
            )
            return with_edge(inf).add_to_summary(**NO_COST, changed=0.0)
        final = corrector.with_edge(edge)
        changed = sum(map(final.changes, held_ids[: len(held)])) / len(held)
        figures = cost.where(damaged > edge).figures(allowance.max_drop if edge > narrowest else 0)
        return healed.add_to_summary(**figures, dead_band=edge, changed=changed, won_back=won_back)

    def outer_control(self, recipe: Recipe, stored: Mapping[str, Tensor]) -> OuterControl | None:
        return SlipControl.restored(stored)


def _kept(fitting: Fitting) -> Samples:
    """Return a uniform sample of the texts. Without labels each has 0, so that no model is run."""
    data = fitting.data
    if data.labelled:
        samples = data.samples
    else:
        items = [item for batch, _ in data.batches() for item in batch]
        rows = torch.arange(len(items))
        samples = Samples(Listed(items), torch.zeros_like(rows), rows, data.task)
    few = samples.split(_LENGTH_SAMPLES, fitting.seed)[0].take()[0]
    length = sum(map(len, _ids(fitting.reader(), few))) / len(few)
    tokens = min(_MOST_TOKENS, _TOKENS_PER_SECOND * 60 * (fitting.settings.minutes or inf))
    return samples.split(max(_FEWEST_KEPT, int(tokens / length)), fitting.seed)[0]


def _ids(reader: Reader, items: Sequence[Any]) -> Iterator[list[int]]:
    """Yield the ids of each text, which the user may have tokenized already."""
    rows = items if isinstance(items[0], Mapping) else reader.encode(items)
    return (list(row["input_ids"]) for row in rows)


def _edge(narrowest: float, damaged: Tensor, cost: CleanCost, allowance: Allowance) -> float:
    """Narrow the band, one held-out text at a time, until the next would cost too much."""
    edges = sorted({narrowest, *damaged[damaged > narrowest].tolist()}, reverse=True)
    return float(edges[allowance.last_accepted(cost.where(damaged > edge) for edge in edges)])
