"""`evaluate`: clean, oblivious and robust accuracy, with a verdict."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.scores import placement
from selfhealing.api.threat import Ball, Bounds, Corruption
from selfhealing.harness.batches import check_labels
from selfhealing.harness.classifier import Classifier
from selfhealing.harness.evaluation.findings import Finding, from_counts
from selfhealing.harness.evaluation.multilabel import MultiLabelResult, attack_labels
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import Evaluation, test_set
from selfhealing.harness.evaluation.shards import Shard, shard_size
from selfhealing.harness.evaluation.suite import Effort
from selfhealing.harness.guard import frozen, shard_seed
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.registry import Spec, build
from selfhealing.harness.storage import Record, Store
from selfhealing.harness.text.evaluate import evaluate_text
from selfhealing.harness.text.inputs import reads_text
from selfhealing.harness.threats import Threat, threat_settings


def evaluate(
    model: nn.Module,
    data: Any,
    *,
    norm: str = "linf",
    eps: float | str | None = None,
    bounds: Bounds = (0, 1),
    attacks: Sequence[Spec] | None = None,
    effort: Effort = "standard",
    corruption: Spec | None = None,
    curve: bool = False,
    rho: float | None = None,
    batch_size: int | None = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> Result:
    """Attack `model` on `data`, and report what survives.

    Args:
        model: Any module that returns class scores. It is left as it was found.
        data: A pair of tensors or arrays, a Dataset or a DataLoader; for a language model,
            (texts, labels).
        norm: `"linf"`, `"l2"` or `"l1"`.
        eps: The budget, in the data's own units.
        bounds: The range of valid input values, or None if there is none.
        attacks: Attacks to run in place of the default suite.
        effort: `"quick"`, `"standard"` or `"thorough"`, for the default suite.
        corruption: A corruption such as `"blur"`, as the threat in place of `norm` and `eps`.
        curve: Also find each sample's least perturbation, for `Result.curve`.
        rho: Also measure `probabilistic`: the share of samples that are right on all but this
            fraction of uniformly random perturbations.
        batch_size: Samples per pass. The default suits the input's size.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        seed: The same seed gives the same result.
    """
    if tokenizer is not None or reads_text(model):
        if eps is not None or corruption is not None or curve or rho is not None:
            raise InputError("eps, corruption, curve and rho don't apply to texts: give attacks")
        effort = parse(Evaluation, {"effort": effort}).effort
        return evaluate_text(model, data, tokenizer, attacks, effort, seed)
    if (eps is None) == (corruption is None):
        raise InputError("give either eps, such as eps=8/255, or a corruption, such as 'blur'")
    threat: Threat
    if corruption is None:
        threat = parse(Ball, {"norm": norm, "eps": eps})
    else:
        threat = build("corruption", corruption, Corruption)
    given = {"bounds": bounds, "attacks": attacks, "effort": effort, "curve": curve}
    how = parse(Evaluation, {**given, "rho": rho, "batch_size": batch_size})
    with frozen(model, seed):
        inputs, labels = test_set(data, model, how.bounds)
    measure = partial(started, inputs=inputs, labels=labels, threat=threat, how=how, seed=seed)
    result = measure(
        model, baseline=measure(model.model)() if isinstance(model, Healed) else None
    )()
    first = data[0] if isinstance(data, tuple | list) else None
    if isinstance(first, Tensor):
        return replace(result, adversarial=result.adversarial.to(first.device))
    return result


def started(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    threat: Threat,
    how: Evaluation,
    seed: int,
    baseline: Result | None = None,
    store: Store = Store(),  # noqa: B008
    label: str = "Attacking",
) -> Callable[[], Result]:
    """`evaluate`, from checked data and settings. Call what it returns for the result.

    Shards found in `store` aren't run again, and its workers begin on the others at once.
    """
    if isinstance(threat, Ball):
        threat.check(how.bounds)
    with frozen(model, seed):
        check_labels(labels, Classifier.probe(model, inputs[:8].to(placement(model)[0])).classes)
    size, shards = shard_size(inputs), []
    for start in range(0, len(inputs), size):
        rows = slice(start, start + size)
        transferred = None if baseline is None else baseline.adversarial[rows]
        own_seed = shard_seed(seed, start)
        shards.append(Shard(inputs[rows], labels[rows], transferred, threat, how, own_seed))
    work = Shard.attack if labels.ndim == 1 else attack_labels
    records = store.start_all([(partial(work, s, model), [vars(s)]) for s in shards], label)
    return lambda: _assembled(records(), labels, threat, how, baseline)


def _assembled(
    records: Sequence[Record],
    labels: Tensor,
    threat: Threat,
    how: Evaluation,
    baseline: Result | None,
) -> Result:
    columns = {
        name: torch.cat([r.tensors[name].cpu() for r in records]) for name in records[0].tensors
    }
    findings = {
        f["code"]: Finding(**f) for r in reversed(records) for f in r.notes["findings"][::-1]
    }
    broken, passes = (
        sum((Counter(r.notes[key]) for r in records), Counter[str]())
        for key in ("broken", "passes")
    )
    diagnostics = [
        *reversed(findings.values()),
        *from_counts(broken, len(labels), how.attacks is None),
    ]

    counts = {key: passes[key] for key in ("forward", "backward")}
    rest = (columns.pop("adversarial"), diagnostics, counts, baseline)
    if labels.ndim == 2:
        table = pd.DataFrame({name: t.tolist() for name, t in {"label": labels, **columns}.items()})
        return MultiLabelResult(threat_settings(threat), table, *rest)

    order = ["prediction", "clean", "oblivious", "robust", "adversarial_prediction", "margin"]
    order += ["distance", "min_distance", "error_rate", "probabilistic"]
    order += ["certified", "certified_radius", "abstained"]
    table = pd.DataFrame(
        {"label": labels.numpy()} | {n: columns[n].numpy() for n in order if n in columns}
    )
    if "randomness" not in findings:
        table = table.astype(
            {name: bool for name in ("clean", "oblivious", "robust") if name in table}
        )
    sources = pd.Series([source for record in records for source in record.notes["sources"]])
    table["broken_by"] = sources.where(table["robust"] < table["clean"], "")
    return Result(threat_settings(threat), table, *rest)
