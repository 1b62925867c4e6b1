"""Clean, oblivious and robust accuracy on texts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.reader import Reader, Text
from selfhealing.api.text import Texts
from selfhealing.harness.evaluation.findings import Finding
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.guard import frozen, shard_seed
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.registry import Spec
from selfhealing.harness.stats import Share
from selfhealing.harness.storage import Record, Store
from selfhealing.harness.text.inputs import labelled_texts, reader_of
from selfhealing.harness.text.judge import TextJudge
from selfhealing.harness.text.labels import check_order
from selfhealing.harness.text.pooling import pooled
from selfhealing.harness.text.settings import TextThreat

_SHARD, _ORDER_CHECKED = 100, 200
_QUERIES = {"quick": 30, "standard": 100, "thorough": 500}
_RANDOM = Finding(
    "randomness",
    "The model's answers change between calls, which attacks on texts don't allow for.",
    trusted=False,
)


@dataclass(frozen=True, eq=False, repr=False)
class FixedResult(Result):
    """Accuracy on a fixed adversarial set. `clean` comes from the ordinary test texts."""

    ordinary: Share | None = None

    @property
    def clean(self) -> Share:
        return self.ordinary or super().clean


def evaluate_text(
    model: nn.Module,
    data: Any,
    tokenizer: Any,
    attacks: Sequence[Spec] | None,
    effort: str,
    seed: int,
) -> Result:
    """`evaluate`, for a language model."""
    default = [{"name": "edits", "queries": _QUERIES[effort]}]
    listed = attacks if isinstance(attacks, list | tuple) else [attacks]
    threat = parse(TextThreat, {"attacks": default if attacks is None else listed})
    reader = reader_of(model, tokenizer)
    texts, labels = labelled_texts(data, reader.names)
    if labels is None:
        raise InputError("evaluate needs labels: give (texts, labels)")
    plain = replace(reader, model=model.model) if isinstance(model, Healed) else reader
    test = Texts.of(texts, labels)
    check_labels(plain, test)
    measure = partial(started, test=test, threat=threat, seed=seed)
    result = measure(plain)()
    if plain is not reader:
        systems = [(each, Store()) for each in (plain, reader)]
        result = pooled(systems, [result, measure(reader, baseline=result)()])[1]
    if len(texts[0]) == 1:
        return replace(result, adversarial=[text for (text,) in result.adversarial])
    return result


def check_labels(reader: Reader, data: Texts) -> None:
    """Refuse labels in the wrong order, before any work."""
    few = data.split(_ORDER_CHECKED, seed=0)[0]
    with frozen(reader.model, 0):
        check_order(reader.scores(reader.encode(few.texts)).argmax(1), few.labels, reader.names)


def started(
    reader: Reader,
    test: Texts,
    threat: TextThreat,
    seed: int,
    baseline: Result | None = None,
    store: Store = Store(),  # noqa: B008
    label: str = "Attacking",
) -> Callable[[], Result]:
    """Call what this returns for the result. The store's workers begin at once."""
    jobs = []
    for start in range(0, len(test), _SHARD):
        rows = slice(start, start + _SHARD)
        transferred = None if baseline is None else baseline.adversarial[rows]
        inputs = (test.texts[rows], test.labels[rows], transferred, threat, shard_seed(seed, start))
        jobs.append((partial(_attacked, reader, *inputs), inputs))
    records = store.start_all(jobs, label)
    return lambda: _assembled(records(), test, threat, baseline)


def _assembled(
    records: Sequence[Record], test: Texts, threat: TextThreat, baseline: Result | None
) -> Result:
    order = ("prediction", "clean", "oblivious", "robust", "adversarial_prediction", "margin")
    table = pd.DataFrame(
        {"label": test.labels.numpy()}
        | {
            name: torch.cat([record.tensors[name] for record in records]).numpy()
            for name in order
            if name in records[0].tensors
        }
    )
    worst = [tuple(text) for record in records for text in record.notes["worst"]]
    sources = pd.Series([source for record in records for source in record.notes["sources"]])
    table["broken_by"] = sources.where(table["robust"] < table["clean"], "")
    table["text"], table["adversarial"] = (
        [text if len(text) > 1 else text[0] for text in texts] for texts in (test.texts, worst)
    )
    passes = sum((Counter(record.notes["passes"]) for record in records), Counter[str]())
    findings = [_RANDOM] if any(record.notes["random"] for record in records) else []
    counts = {key: passes[key] for key in ("forward", "backward")}
    return Result(threat.settings, table, worst, findings, counts, baseline)


def _attacked(
    reader: Reader,
    texts: Sequence[Text],
    labels: Tensor,
    transferred: Sequence[Text] | None,
    threat: TextThreat,
    seed: int,
) -> Record:
    with frozen(reader.model, seed):
        judge, columns = TextJudge(reader, texts, labels), {}
        if transferred is not None:  # first, since it is free and spares the attacks most texts
            right = judge.submit("transfer", torch.arange(len(texts)), transferred)
            columns["oblivious"] = right & judge.clean
        for attack in threat.attacks:
            judge.attack(attack)
    columns |= {
        "prediction": judge.predictions,
        "clean": judge.clean,
        "robust": judge.right,
        "adversarial_prediction": judge.answers,
        "margin": judge.margins,
    }
    passes = {"forward": judge.target.forward, "backward": judge.target.backward}
    notes = {"worst": judge.worst, "sources": judge.sources, "random": judge.random}
    return Record(columns, {**notes, "passes": passes})
