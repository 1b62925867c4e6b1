"""A monitor's estimate of accuracy under the shifts of `benchmarks.real_shifts`, and on PACS.

For PACS (Li et al., 2017), a linear head is fitted on photographs, over `microsoft/resnet-50` at
112 pixels. `--outside` also holds MachineLearning2020/Homework3-PACS.
"""

import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import selfhealing as sh
from benchmarks.measure import header, parser, row
from benchmarks.monitor_baselines import Thresholded
from benchmarks.real_shifts import Source, divided, shifts
from benchmarks.real_sizes import MODELS, as_batch, read

STREAM, BATCH, PACS_PICTURES = 500, 25, 250


def outputs(model, x):
    return torch.cat([model(batch) for batch in x.split(BATCH)])


class Classifier(nn.Module):
    def __init__(self, classes):
        from transformers import AutoModel

        super().__init__()
        self.body, self.head = (
            AutoModel.from_pretrained(MODELS["ResNet-50"]),
            nn.Linear(2048, classes),
        )

    def features(self, x):
        return self.body((x - 0.45) / 0.226).pooler_output.flatten(1)

    def forward(self, x):
        return self.head(self.features(x))


def pacs_shifts(outside):
    folder = outside / "Homework3-PACS/PACS"
    classes = sorted(path.name for path in (folder / "photo").iterdir())

    def domain(name, count):
        files = sorted((folder / name).glob("*/*"))
        files = [files[place] for place in np.random.default_rng(0).permutation(len(files))[:count]]
        labels = torch.tensor([classes.index(file.parent.name) for file in files])
        return as_batch(read(files, 112)) / 255, labels

    train, test = divided(domain("photo", 2 * PACS_PICTURES + 100), PACS_PICTURES)
    model = Classifier(len(classes)).eval()
    head = LogisticRegression(max_iter=1000).fit(outputs(model.features, train[0]), train[1])
    model.head.weight.copy_(torch.tensor(head.coef_))
    model.head.bias.copy_(torch.tensor(head.intercept_))
    source = Source("PACS", model, train, test)
    for name in ("art_painting", "cartoon", "sketch"):
        yield (
            f"PACS {name.replace('_', ' ')}",
            source,
            lambda name=name: domain(name, PACS_PICTURES),
        )


def main():
    options = parser(__doc__)
    options.add_argument("--outside", type=Path, required=True, help="the public repositories")
    given = options.parse_args()
    warnings.simplefilter("ignore")
    cases, known = list(shifts(given.outside, given.models, False)), {}
    header("shift", "alarm after", "accuracy", "estimate", "ATC", "COTT", "with 50 late labels")
    torch.set_grad_enabled(False)
    for name, source, read_shift in (*cases, *pacs_shifts(given.outside)):
        path = given.models / f"{source.name}-monitor.safetensors"
        if source.name not in known:
            sh.Monitor(source.model, source.test).save(path)
            known[source.name] = Thresholded(outputs(source.model, source.test[0]), source.test[1])
        monitor, (x, y) = sh.Monitor.load(path, source.model), divided(read_shift(), STREAM)[0]
        logits, estimate = outputs(monitor, x), monitor.status().accuracy
        alarms = [event.position + 1 for event in monitor.events if event.kind == "alarm"]
        monitor.add_labels(range(len(y) - 50, len(y)), y[-50:])
        cells = [logits.argmax(1).eq(y).float().mean(), *known[source.name].estimates(logits)]
        right, *peers = (f"{100 * value:.1f}" for value in cells)
        ours = [str(share).replace("%", "") for share in (estimate, monitor.status().accuracy)]
        row(name, alarms[0] if alarms else "none", right, ours[0], *peers, ours[1])


if __name__ == "__main__":
    main()
