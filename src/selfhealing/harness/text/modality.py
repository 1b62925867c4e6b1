"""Texts and pairs of texts, as a language model reads them.

An attack has `queries`, its passes for each text, and `words`, the share of words that it may
replace, add or remove. One word may always change, and the judge enforces the rest. In a script
without spaces, each character counts as a word. `edits` begins with every single slip if all of
them fit in `queries`. `effort="quick"` and `"thorough"` set 30 and 500 queries for each attack that
names no number of its own.

`edits`, `synonyms` and `single-slip` know the tokenizer and the controller. They read every edit in
its context and through the lexicon first, and spend queries only on those that the model would read
differently. They also know each edit's effect on the votes. TextAttack's attacks query the healed
model, but choose their slips blindly.

A gradient can mislead, as that of a bag of tokens does, which is the same for every word. So the
survivors of those three attacks meet the same search again by scores alone, with a fresh budget of
queries. It takes an eighth of them or at least eight, and goes on for as long as it breaks any.

A defence is first tried on the undefended model's examples, and then attacked directly on the texts
that are left. No row's figures depend on the other defences in a run. For the verdict alone, the
undefended model also meets that defence's examples, so that both have faced the same search.

A text for which no attack had an edit, such as a bare number, counts as robust. A diagnostic counts
and quotes such texts, and the result is untrusted if they are over 5% of all. For a fixed set,
`oblivious` and `robust` are both the accuracy on it, and `clean` is that on the test texts.

An attack can't see inside a function, so it ranks words by queries. It tries every single deletion
of a character if those fit in the budget, unless they would take over a third of it and the scores
respond to most words. In a longer text it finds the deciding words by bisection, with about ten
queries for one word in a thousand. If its first slips leave the scores unchanged, it turns to the
slips that are most like real words, and `tokenizer=` lends it a vocabulary for that. If most
queries still only repeat a score, the result is marked as untrusted.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import pandas as pd
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from selfhealing._internal.language.text_function import FunctionReader, TextFunction
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import AttackError, InputError
from selfhealing.api.modality import Evidence, Finding, Judging, Modality, ModelAndData, Trace
from selfhealing.api.reader import Reader, Text, TextTarget, Tokens
from selfhealing.api.text import GuidedRewriter, QueryLimited, Rewriter, TextSource
from selfhealing.api.words import within_share
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.evaluation.judge import Judge, guarded
from selfhealing.harness.evaluation.settings import Effort, with_effort
from selfhealing.harness.inputs.labels import as_trained, check_order
from selfhealing.harness.inputs.texts import labelled_texts, reader_of, reads_text
from selfhealing.harness.text import experiments
from selfhealing.harness.text.healer import TextHealer
from selfhealing.harness.text.reading import as_samples, matched_texts
from selfhealing.harness.text.slips.threat import Slips
from selfhealing.harness.text.threat import TextThreat, attack_name

_QUERIES = {"quick": 30, "standard": 100, "thorough": 500}
_ORDER_CHECKED = 200
"""The texts on which the order of the labels is checked."""
_PROBED = 16
"""The texts on which bfloat16's error is measured."""
_TIMED_TEXTS = 16
_UNTOUCHED, _MOST_NAMED = "untouched: ", 3
_MOST_UNTOUCHED = 0.05
"""If more than this share of the texts survive unattacked, `robust` isn't trusted."""
_FEWEST_AGAIN, _SHARE_AGAIN = 8, 8
"""A round of the search by scores alone takes an eighth of the survivors, or at least eight."""
_SLACK = 8
"""Scores within this many times bfloat16's error of each other are computed again in full."""
_RANDOM = Finding(
    "random-texts",
    "The model's answers change between calls, which attacks on texts don't allow for.",
    trusted=False,
)


class TextModality(Modality):
    """Each attack is a `Rewriter`, with its own limit on the words that it may change."""

    tokenizer: Any = None
    """The default is the one that was published with the model."""
    attacks: Any = None
    """The threat, if none is given."""
    effort: Effort = "standard"
    """Other than standard, it sets the queries of attacks whose own table gives none."""
    batch_size: PositiveInt | None = None
    """Texts per pass."""
    default_threats: ClassVar[Sequence[Any]] = ("edits",)
    takes_defence_plugins: ClassVar[bool] = False
    traced_samples: ClassVar[int] = 48
    timed_seconds: ClassVar[float] = 8

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return reads_text(model)

    def bound(self, model: nn.Module) -> "TextModality":
        reader = reader_of(model, self.tokenizer)
        displaced = self.tokenizer is not None and self.tokenizer is not reader.tokenizer
        if displaced and self.tokenizer.get_vocab() != reader.tokenizer.get_vocab():
            raise InputError("this model carries its template and tokenizer: leave out tokenizer")
        return self.model_copy(update={"tokenizer": reader.tokenizer})

    def _reader(self, model: nn.Module) -> Reader:
        return replace(reader_of(model, self.tokenizer), batch_size=self.batch_size)

    def healer(self) -> TextHealer:
        return TextHealer(self, self.tokenizer)

    def read(self, data: Any, model: nn.Module) -> Samples:
        reader = reader_of(model, self.tokenizer)
        texts, labels = labelled_texts(data, reader.names)
        if labels is None:
            raise InputError("evaluate needs labels: give (texts, labels)")
        return as_trained(Samples.of(Listed(texts), labels), model)

    def threat(self, spec: Any) -> TextThreat:
        if spec is not None and self.attacks is not None:
            raise InputError("on texts the threat is its attacks: give one of the two")
        if spec is None:
            spec = "edits" if self.attacks is None else self.attacks
        threat = TextThreat.of(spec)
        if self.effort == "standard":
            return threat
        attacks = with_effort(threat.attacks, "queries", _QUERIES[self.effort])
        return threat.model_copy(update={"attacks": attacks})

    def is_corruption(self, threat: TextThreat | None) -> bool:
        attacks = threat.attacks if threat else ()
        return bool(attacks) and all(isinstance(attack, Slips) for attack in attacks)

    def fixed_set(self, model: nn.Module, threat: Any, classes: Sequence[str]) -> Samples | None:
        if (source := _fixed_source(threat)) is None:
            return None
        texts = matched_texts(source.texts(), classes or reader_of(model, self.tokenizer).names)
        return as_samples(texts.undivided or texts.test)

    def check(self, model: nn.Module, samples: Samples, threat: Any) -> None:
        """Refuse labels in the wrong order.

        A fixed adversarial set is made to put the model under chance, so that says nothing of an
        order that its labels' names give.
        """
        fixed = _fixed_source(threat)
        if fixed is not None and not all(map(str.isdecimal, fixed.texts().classes)):
            return
        texts, labels = samples.split(_ORDER_CHECKED, seed=0)[0].take()
        if labels.ndim != 1:
            return
        with frozen(model, 0):
            predictions = self.scorer(model, texts)(texts).argmax(1)
        check_order(predictions, labels, reader_of(model, self.tokenizer).names)

    def scorer(self, model: nn.Module, inputs: Any) -> Callable[[Sequence[Text]], Tensor]:
        reader = self._reader(model)
        return lambda texts: reader.scores(reader.encode(texts))

    def validate_proposals(
        self, threat: TextThreat, source: str, originals: Any, proposals: Any
    ) -> Any:
        forms = list(map(_form, proposals)) if isinstance(proposals, list) else None
        if forms != list(map(_form, originals)):
            raise AttackError(f"the attack {source} must return one tuple of strings for each text")
        # Transferred texts come from no attack of that name, and get the widest limit of all.
        named = [attack for attack in threat.attacks if attack_name(attack) == source]
        share = max((attack.words for attack in named or threat.attacks), default=0)
        if not all(within_share(*pair, share) for pair in zip(originals, proposals, strict=True)):
            raise AttackError(f"the attack {source} changed over {share:.0%} of a text's words")
        return proposals

    def search(self, model: nn.Module, threat: TextThreat, judge: Judging, seed: int) -> Evidence:
        target = TextTarget(self._reader(model), criterion=judge.criterion)
        if threat.attacks and not judge.random:
            target.slack = _slack(target.reader, judge.inputs[:_PROBED])
        searched_again: set[int] = set()
        for attack in threat.attacks:
            backward_before = target.backward
            if len(rows := judge.alive):
                _attack(attack, target, judge, rows)
            used_gradients = target.backward > backward_before
            if used_gradients and isinstance(attack, GuidedRewriter) and attack.works_by_scores:
                searched_again |= _by_scores_alone(attack, target, cast(Judge, judge))
        judge.counter.forward += target.forward
        judge.counter.backward += target.backward
        alive = judge.alive.tolist() if threat.attacks else []
        untouched = [row for row in alive if judge.inputs[row] not in target.reached]
        counts = Counter(_UNTOUCHED + judge.inputs[row][-1][:30] for row in untouched)
        counts.update(survivors=len(alive), queries=target.forward, repeats=target.repeats)
        counts["searched again"] = len(searched_again.intersection(alive))
        flags = torch.isin(torch.arange(len(judge.inputs)), torch.tensor(untouched).long())
        return Evidence([_RANDOM] if judge.random else [], counts, {"untouched": flags})

    def restore(self, stored: list[Any]) -> list[Text]:
        return [tuple(text) for text in stored]

    def present(self, inputs: Sequence[Text]) -> list[Any]:
        return [text if len(text) > 1 else text[0] for text in inputs]

    def columns(self, threat: Any, samples: Samples, worst: Samples) -> dict[str, Sequence[Any]]:
        return {
            "text": self.present(samples.take()[0]),
            "adversarial": self.present(worst.take()[0]),
        }

    def conclude(
        self, threat: TextThreat, counts: Counter[str], samples: int
    ) -> tuple[str, list[Finding]]:
        if not (threat.attacks and counts["survivors"]):
            return "", []
        if self.is_corruption(threat):
            return "The slips were drawn at random, so this says nothing about an attacker.", []
        limits = [_with_limits(attack) for attack in threat.attacks]
        texts = "one text" if counts["survivors"] == 1 else f"{counts['survivors']} texts"
        sentence = f"The {texts} that survived met {' and '.join(limits)}."
        if again := counts["searched again"]:
            sentence += f" The search was repeated by scores alone on {again} of them."
        return sentence, [*_untouched(counts, samples), *_wasted_queries(counts)]

    def timed_batch(self, model: nn.Module, test: Samples) -> list[Tokens]:
        return self._reader(model).encode(test.take(slice(_TIMED_TEXTS))[0])

    def row_details(
        self, trace: Trace, samples: pd.DataFrame, classes: Sequence[str]
    ) -> dict[str, Any]:
        """Return some texts that an attack broke, and the errors that Theorem 4.2.1 predicts."""
        errors = experiments.predicted_errors(trace)
        return {
            "texts": experiments.broken_texts(samples, classes),
            "layers": {"predicted": errors} if errors else {},
        }

    @classmethod
    def accepts_dataset(cls, dataset: type) -> bool:
        return issubclass(dataset, TextSource)

    @classmethod
    def experiment_model(cls, spec: Any) -> Any:
        return experiments.language_model(spec)

    @classmethod
    def experiment_threat(cls, spec: Any) -> TextThreat:
        return TextThreat.of(spec)

    @classmethod
    def check_experiment(cls, experiment: Any) -> None:
        experiments.check_experiment(experiment)

    @classmethod
    def load_experiment(
        cls, experiment: Any, device: torch.device, cache: dict[str, Any]
    ) -> ModelAndData:
        return experiments.load_experiment(cls, experiment, device)


def _fixed_source(threat: Any) -> TextSource | None:
    """Return the threat's own set of adversarial texts, if it has one."""
    return threat.data if isinstance(threat, TextThreat) else None


def _with_limits(attack: Rewriter) -> str:
    """Name the attack with its limits, as in "edits (100 queries, 20% of the words)"."""
    queries = attack.queries if isinstance(attack, QueryLimited) else None
    words = f"{attack.words:.0%} of the words" if attack.words else "one word"
    return f"{attack_name(attack)} ({queries or 'unlimited'} queries, {words})"


def _attack(attack: Rewriter, target: TextTarget, judge: Judging, rows: Tensor) -> int:
    """Run `attack` on `rows`, and return how many of them fell."""
    texts, name = [judge.inputs[row] for row in rows.tolist()], attack_name(attack)
    proposals = guarded(name, partial(attack.rewrite, target, texts, judge.labels[rows]))
    fell = judge.submit(name, rows, proposals)
    target.reached |= {old for old, new in zip(texts, proposals, strict=True) if old != new}
    return fell


def _by_scores_alone(attack: Rewriter, target: TextTarget, judge: Judge) -> set[int]:
    """Attack survivors as if the model were a function, while that breaks any. Return the rows.

    Half of each round are the nearest misses. The others are drawn, since a search that was misled
    may have come nowhere near.
    """
    tried: set[int] = set()
    if not len(judge.alive):
        return tried

    def scores(texts: Sequence[Any]) -> Tensor:
        return target.scores([(text,) if isinstance(text, str) else text for text in texts])

    reader = FunctionReader(TextFunction(scores, judge.inputs[0]), None)
    blind = TextTarget(reader, criterion=target.criterion)
    half = max(_FEWEST_AGAIN, len(judge.alive) // _SHARE_AGAIN) // 2

    def untried() -> list[int]:
        nearest_first = judge.nearest_misses(len(judge.inputs)).tolist()
        return [row for row in nearest_first if row not in tried]

    while left := untried():
        rows = left[:half] + random.sample(left[half:], min(half, len(left[half:])))
        tried.update(rows)
        if not _attack(attack, blind, judge, torch.tensor(rows)):
            break
    return tried


def _untouched(counts: Counter[str], samples: int) -> Iterator[Finding]:
    """Yield a finding if some texts survived only because no attack had an edit for them."""
    texts = {
        key.removeprefix(_UNTOUCHED): count
        for key, count in counts.items()
        if key.startswith(_UNTOUCHED)
    }
    if count := sum(texts.values()):
        named = ", ".join(map(repr, sorted(texts)[:_MOST_NAMED]))
        yield Finding(
            "untouched-texts",
            f"No attack had an edit for {count} of the {samples} texts, such as {named}. They "
            "count as robust untested, and the column `untouched` marks them.",
            trusted=count <= _MOST_UNTOUCHED * samples,
        )


def _wasted_queries(counts: Counter[str]) -> Iterator[Finding]:
    """Yield a finding if most queries only repeated an earlier score."""
    if (share := counts["repeats"] / max(1, counts["queries"])) > 0.5:
        yield Finding(
            "wasted-queries",
            f"{share:.0%} of the queries only repeated an earlier score, as behind a spell checker "
            "that the attack can't see. Check with more queries, or with single-slip.",
            trusted=False,
        )


def _slack(reader: Reader, texts: Sequence[Text]) -> float | None:
    """Return how close two scores may be for bfloat16 to order them, or None not to use it."""
    if not reader.gains_by_bfloat16:
        return None
    scores = reader.scores(rows := reader.encode(texts))
    with TextTarget(reader, slack=0).precision():
        error = _SLACK * float((reader.scores(rows) - scores).abs().max())
    spread = float((scores.amax(1) - scores.amin(1)).mean())
    if error < spread / 3:  # with a larger one, most texts would be computed twice
        return max(error, spread / 25)  # a few texts may understate the error
    return None


def _form(text: object) -> list[bool] | None:
    """Say which parts of a text are strings, or return None if it is no tuple."""
    return [isinstance(part, str) for part in text] if isinstance(text, tuple) else None
