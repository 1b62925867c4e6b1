"""What each part of the author's PID system is worth, on the examples of one `table-4-1` run.

    selfhealing run table-4-1 --out RUN --set save_adversarial=true
    python -m benchmarks.pid_ablation RUN OUT.json [STEP...]

Each figure is a plain accuracy, as in the dissertation: a pair counts under attack even if the
system gets its clean form wrong. No attack here knows a defence, so none is a robust accuracy.
"""

import json
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch

from selfhealing._registry.lookup import build
from selfhealing.api.reader import TextTarget
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.stats import Share
from selfhealing.harness.kinds.robustness.subject import Subject
from selfhealing.harness.modalities.text.experiments import predicted_errors
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.harness.runs.source import locate

PMP = "controller={name='pmp', iterations=2}"
SHARES = (0.99, 0.95, 0.9, 0.85)
STEPS = {
    "author": [""],
    # Tables 4.4, 4.6 and 4.7. The author's "PMP" decays the controls to about 0.72 of their size.
    "gains": ["controller={kd=0}", "controller={ki=0.5, kd=0}", "controller={ki=0.5}"],
    "shares": [f"embedding={{variance={share}}}" for share in SHARES[1:]],
    "weaker": [f"embedding={{variance={share}}}, controller={{c=0.48}}" for share in SHARES[2:3]],
    "differences": [
        "controller={form='exact'}",
        "embedding={measure='singular-values'}",
        "embedding={centred=true}",
        "sites=['roberta.embeddings', "
        + ", ".join(f"'roberta.encoder.layer.{n}'" for n in range(6))
        + "]",
    ],
    "pmp": [f"embedding={{variance={share}}}, {PMP}" for share in SHARES[::2]],
}
"""Each is one change to the preset `author-pid`."""
JOINED = "model={name='cross-encoder/nli-MiniLM2-L6-H768', template='{premise} {hypothesis}'}"
LORA = "trainer={name='lora', epochs=1, batch_size=8}"


def experiment(*settings):
    return read_experiment(locate("table-4-1"), ["threats=['edits']", *settings])


def healed(subject, change, preset="author-pid"):
    table = ", ".join(filter(None, [f"preset='{preset}'", change]))
    return subject.fit(experiment(f"defences=[{{{table}}}]").defences[0])


def measure(reader, model, sets, labels):
    """Accuracy on each set of pairs, with who was right, and the CPU seconds of the clean ones."""
    reader, row = replace(reader, model=model), {}
    for name, texts in sets.items():
        start = time.process_time()
        with frozen(model, 0):
            right = reader.scores(reader.encode(texts)).argmax(1) == labels
        row.setdefault("seconds", time.process_time() - start)
        row[name] = asdict(Share.of(right))
        row[name]["right"] = "".join(map(str, right.int().tolist()))
    return row


def errors(subject, model, sets):
    """Table 4.8: the relative error at each site, measured and as Theorem 4.2.1 predicts it."""
    with frozen(model, 0):
        plain, steered = (
            {name: subject.healer.states(model, texts, on) for name, texts in sets.items()}
            for on in (False, True)
        )
    return {
        name: {
            "predicted": predicted_errors(model.law, plain["clean"][0], plain[name][0]),
            "measured": [
                float(((b - a).norm(dim=1) / a.norm(dim=1)).mean())
                for a, b in zip(steered["clean"], steered[name], strict=True)
            ],
        }
        for name in list(sets)[1:]
    }


def joined(sets, labels):
    """The author fine-tunes on the joined text, attacks the pair, and scores the joined text."""
    subject = Subject(experiment(JOINED, LORA), torch.device("cpu"), {})
    reader = subject.setup.reader
    paired = replace(reader, tokenizer=reader.plain_tokenizer)
    attack = build("attack", {"name": "synonyms", "queries": 20})
    with frozen(subject.model, 0), torch.enable_grad():
        found = attack.rewrite(TextTarget(paired), sets["clean"], labels)
    sets = {"clean": sets["clean"], "synonyms": found}
    yield "tuned on joined, scored as pairs", measure(paired, subject.model, sets, labels)
    yield "tuned on joined, scored joined", measure(reader, subject.model, sets, labels)
    yield "the same, with PD", measure(reader, healed(subject, ""), sets, labels)


def rows(run, steps):
    subject = Subject(experiment(), torch.device("cpu"), {})
    reader, (clean, labels) = subject.setup.reader, subject.test.take()
    attacked = next(
        row["adversarial"]
        for row in json.loads((run / "results.json").read_text())["rows"]
        if (row["defence"], row["threat"]["label"]) == ("none", "synonyms")
    )
    lines = (run / attacked).read_text().splitlines()
    words = {"clean": clean, "synonyms": [tuple(json.loads(line)["x"]) for line in lines]}
    for step in steps:
        if step == "none":
            yield step, measure(reader, subject.model, words, labels)
        elif step == "paper":
            yield "paper-pid", measure(reader, healed(subject, "", "paper-pid"), words, labels)
        elif step == "errors":
            yield step, errors(subject, healed(subject, ""), words)
        elif step == "joined":
            yield from joined(words, labels)
        for change in STEPS.get(step, ()):
            model = healed(subject, change)
            removed = [len(each.basis) - each.basis.shape[1] for each in model.law.projections]
            found = measure(reader, model, words, labels)
            yield change or step, {**found, "removed": removed[: len(model.sites)]}


if __name__ == "__main__":
    run, out, *steps = sys.argv[1:]
    results = json.loads(Path(out).read_text()) if Path(out).exists() else {}
    for name, row in rows(Path(run), steps or ["none", "errors", *STEPS, "paper", "joined"]):
        results[name] = row
        Path(out).write_text(json.dumps(results, indent=1) + "\n")
        print(name, {key: each["value"] for key, each in row.items() if "value" in str(each)})
