"""What each part of the author's PID system is worth, under `table-4-8`'s synonyms on SNLI.

    python -m benchmarks.pid_ablation [joined]

Each figure is a plain accuracy, as in the dissertation: a pair counts under attack even if the
system gets its clean form wrong. No attack here knows a defence, so none is a robust accuracy.
The p-value is McNemar's, against the first controlled row or, with `joined`, the row above.
"""

import sys
from dataclasses import replace

import torch

from benchmarks.measure import header, percent, row
from selfhealing.api.reader import TextTarget
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.stats import Comparison, Share
from selfhealing.harness.inputs.texts import reader_of
from selfhealing.harness.robustness.subject import Subject
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.harness.runs.source import locate

AUTHOR = "preset='author-pid'"
EVERY_BLOCK = ["roberta.embeddings", *(f"roberta.encoder.layer.{n}" for n in range(6))]
SYSTEMS = {
    "The author's": AUTHOR,
    "With plain singular values": AUTHOR + ", embedding={measure='singular-values'}",
    "With centred states": AUTHOR + ", embedding={centred=true}",
    "With the projections not averaged": AUTHOR + ", controller={form='exact'}",
    "With control at every block": f"{AUTHOR}, sites={EVERY_BLOCK}",
    "`paper-pid`, from the dissertation's text": "preset='paper-pid'",
}
JOINED = "model={name='cross-encoder/nli-MiniLM2-L6-H768', template='{premise} {hypothesis}'}"
LORA = "trainer={name='lora', epochs=1, batch_size=8}"


def experiment(*settings):
    return read_experiment(locate("table-4-8"), settings)


class Bench:
    """A model, its test pairs, and the examples that were made against it as pairs."""

    def __init__(self, *settings):
        self.subject = subject = Subject(experiment(*settings), torch.device("cpu"), {})
        self.reader = reader_of(subject.model, subject.modality.tokenizer)
        clean, self.labels = subject.test.take()
        self.paired = replace(self.reader, tokenizer=self.reader.plain_tokenizer)
        (attack,) = subject.experiment.threats[0].attacks
        with frozen(subject.model, 0), torch.enable_grad():
            self.sets = clean, attack.rewrite(TextTarget(self.paired), clean, self.labels)

    def healed(self, defence):
        healed = self.subject.fit(experiment(f"defences=[{{{defence}}}]").defences[0])
        return replace(self.reader, model=healed)

    def show(self, name, reader, other=None):
        """Print a row, and return which examples it gets right."""
        with frozen(reader.model, 0):
            right = [reader.scores(reader.encode(s)).argmax(1) == self.labels for s in self.sets]
        test = "" if other is None else f"{Comparison.of(other, right[1]).p_value:.2g}"
        row(name, *(percent(Share.of(each)) for each in right), test)
        return right[1]


def differences():
    bench, first = Bench(), None
    bench.show("No control", bench.reader)
    for name, defence in SYSTEMS.items():
        right = bench.show(name, bench.healed(defence), first)
        first = right if first is None else first


def joined():
    """The author fine-tunes on the joined text, attacks the pair, and scores the joined text."""
    bench = Bench(JOINED, LORA)
    right = bench.show("No control, scored as pairs", bench.paired)
    right = bench.show("No control, scored joined", bench.reader, right)
    bench.show("The author's, scored joined", bench.healed(AUTHOR), right)


if __name__ == "__main__":
    header("system", "clean %", "on the examples %", "p")
    (joined if "joined" in sys.argv[1:] else differences)()
