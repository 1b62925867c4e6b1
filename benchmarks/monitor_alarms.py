"""A monitor of the published ResNet-20: false alarms, delays, estimates of accuracy, and causes.

The clean data is 1,000 of CIFAR-10's test images, and the streams are made of others. `shifts`
needs Alibi Detect, whose licence allows research:
`pip install --no-deps alibi-detect dill catalogue toml`.
"""

import warnings
from copy import deepcopy
from functools import cache
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import torch

import selfhealing as sh
from benchmarks.measure import header, parser, row
from benchmarks.monitor_baselines import OnlineMMD, SlidingKS, Thresholded
from benchmarks.resnet_healing import cifar, resnet
from selfhealing._internal.monitoring.observer import Observation
from selfhealing.api.data import Samples
from selfhealing.harness.healing.rollout import bind
from selfhealing.plugins.threats.common_corruptions import CommonCorruptions

RUN_LENGTH, PEERS_RUN_LENGTH, LENGTH, SHIFTED, BATCH = 100_000, 1000, 5000, 500, 50
CLEAN, OTHERS = slice(6000, 7000), slice(1000, 6000)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
FAULTS = {
    "swapped channels": ("channel-order", lambda x: x.flip(1)),
    "upside down": ("orientation", lambda x: x.flip(2)),
    "a quarter turn": ("orientation", lambda x: x.rot90(1, (2, 3))),
    "inversion": ("inversion", lambda x: 1 - x),
    "gamma 2.2": ("gamma", lambda x: x**2.2),
    "gamma 0.6": ("gamma", lambda x: x**0.6),
    "0..255 for 0..1": ("value-range", lambda x: 255 * x),
    "normalised twice": ("normalisation", lambda x: (x - MEAN) / STD),
    "not normalised": ("normalisation", lambda x: x),
}
"""Each one's cause, and the fault. The last is for a network that takes normalised inputs."""
model = cache(resnet)


def laid_out(x):
    return x.contiguous(memory_format=torch.channels_last)


@cache
def images():
    x, y = cifar().test.take()
    return laid_out(x), y


def answers(model, x):
    return torch.cat([model(laid_out(batch)) for batch in x.split(BATCH)])


def accuracy(model, x, y):
    return 100 * float(answers(model, x).argmax(1).eq(y).float().mean())


class Bare(torch.nn.Module):
    """The same network, for inputs that the pipeline has normalised."""

    def __init__(self):
        super().__init__()
        self.network = model()

    def forward(self, x):
        return self.network(x * STD + MEAN)


@cache
def fresh_monitors(is_bare):
    """Return the function that makes a monitor which has seen nothing, and its model."""
    network, (x, y) = Bare().eval() if is_bare else model(), images()
    clean = (x[CLEAN] - MEAN) / STD if is_bare else x[CLEAN], y[CLEAN]
    folder = TemporaryDirectory()
    for run_length in (RUN_LENGTH, PEERS_RUN_LENGTH):
        sh.Monitor(network, clean, run_length=run_length).save(Path(folder.name, str(run_length)))

    def fresh(heals=False, run_length=RUN_LENGTH):
        return sh.Monitor.load(
            Path(folder.name, str(run_length)), network, clean if heals else None
        )

    return fresh, network


def under_fault(name):
    """Return what makes a fresh monitor, its model, and the pipeline without and with the fault."""
    is_bare = name == "not normalised"
    pipeline = (lambda x: (x - MEAN) / STD) if is_bare else (lambda x: x)
    return *fresh_monitors(is_bare), pipeline, FAULTS[name][1]


def false_alarms(_given):
    """Each image is measured once, and its features then go through the monitor in many orders."""
    (x, y), every = images(), None

    def alarms(clean, streams, order, **options):
        nonlocal every
        count = 0
        for seed in range(streams // 20):
            rows = torch.randperm(len(x))
            data = clean(rows[:1000])
            start = sh.Monitor(model(), data, run_length=RUN_LENGTH, seed=seed, **options)._stream
            observer = start.calibration.clean.observer
            every = every or Observation.joined(
                observer.observed(bind(model(), observer.sites, [batch], {}))[1]
                for batch in x.split(BATCH)
            )
            for _ in range(20):
                stream, chosen = deepcopy(start), order(rows[1000:][torch.randperm(9000)[:LENGTH]])
                stream.add(chosen[:, None], every.of(chosen))
                stream.catch_up()
                count += bool(stream.events)
        return streams, count

    def held_out(count):
        return lambda rows: (x[rows[:count]], y[rows[:count]])

    def video(rows):
        return rows[: LENGTH // 20].repeat_interleave(20)

    header("clean data", "stream", "streams", "with an alarm")
    row("1,000 test images", "shuffled", *alarms(held_out(1000), 200, torch.clone))
    row("200 test images", "shuffled", *alarms(held_out(200), 60, torch.clone))
    row("1,000 training images", "shuffled", *alarms(cifar().train.take, 40, torch.clone))
    by_class = alarms(held_out(1000), 40, lambda rows: rows[y[rows].argsort(stable=True)])
    row("1,000 test images", "sorted by class", *by_class)
    row("1,000 test images", "each image 20 times", *alarms(held_out(1000), 20, video))
    row(
        "1,000 test images",
        "the same, with `spacing=20`",
        *alarms(held_out(1000), 20, video, spacing=20),
    )


def shifts(_given):
    (x, y), (fresh, _) = images(), fresh_monitors(False)
    clean, others = (answers(model(), x[rows]) for rows in (CLEAN, OTHERS))
    peers = [OnlineMMD(clean.softmax(1), PEERS_RUN_LENGTH, window) for window in (20, 60)]
    peers += [
        SlidingKS(clean.softmax(1), others.softmax(1), PEERS_RUN_LENGTH, n) for n in (20, 100)
    ]
    thresholded, groups = Thresholded(clean, y[CLEAN]), {}

    def delay(monitor, before):
        alarms = [event.position for event in monitor.events if event.kind == "alarm"]
        assert min(alarms, default=len(before)) >= len(before), "a false alarm came first"
        return alarms[0] - len(before) + 1 if alarms else SHIFTED

    def measure(group, name, fresh, before, shifted):
        monitor, at_peers_rate = fresh(), fresh(run_length=PEERS_RUN_LENGTH)
        for batch in (before, *shifted.split(BATCH)):
            if not at_peers_rate.events:
                answers(at_peers_rate, batch)
        answers(monitor, before)
        logits = answers(monitor, shifted)
        status, right = monitor.status(), logits.argmax(1).eq(y[:SHIFTED]).float().mean().item()
        delays = [delay(own, before) for own in (monitor, at_peers_rate)]
        delays += [peer.delay(logits.softmax(1)) for peer in peers]
        estimates = [status.accuracy.value, *thresholded.estimates(logits)]
        covered = status.accuracy.low <= right <= status.accuracy.high
        print(name, delays, f"{right:.1%}", status.accuracy, status.cause)
        for key in (group, "all"):
            errors = [100 * abs(estimate - right) for estimate in estimates]
            groups.setdefault(key, []).append((delays, errors, covered, bool(status.fault)))

    before, some = x[OTHERS][:50], Samples.of(x[:SHIFTED], y[:SHIFTED])
    for copy in CommonCorruptions(severities=(1, 3, 5)).sets(some, 0):
        group, name = f"severity {copy.severity}", f"{copy.corruption} {copy.severity}"
        measure(group, name, fresh, before, copy.samples.take()[0])
    for name in FAULTS:
        fresh, _, pipeline, fault = under_fault(name)
        measure("pipeline faults", name, fresh, pipeline(before), fault(x[:SHIFTED]))

    by_peer = [mean(column) for column in zip(*(case[0] for case in groups["all"]), strict=True)]
    best = [0, 1, *(min(places, key=by_peer.__getitem__) for places in ((2, 3), (4, 5)))]
    rates = f"delay at {RUN_LENGTH:,}", f"at {PEERS_RUN_LENGTH:,}"
    header("shifts", *rates, "MMD", "KS", "error", "ATC", "COTT", "covered", "named a fault")
    for group in sorted(groups, key=lambda name: (name == "all", name[0] == "p")):
        delays, errors, covered, named = zip(*groups[group], strict=True)
        by_method = [[own[place] for own in delays] for place in best]
        cells = [f"{mean(column):.0f} ({median(column):.0f})" for column in by_method]
        cells += [f"{mean(column):.1f}" for column in zip(*errors, strict=True)]
        row(group, *cells, *(f"{sum(flags)} of {len(flags)}" for flags in (covered, named)))


def causes(_given):
    """A trial is 50 clean images, and then 100 with the fault."""
    (x, y), trials = images(), 15
    header("fault", "named", "faulty", "healed")
    fresh, named = fresh_monitors(False)[0], 0
    for rows in torch.randperm(6000).view(-1, 150)[:trials]:
        answers(monitor := fresh(), x[rows])
        named += monitor.status().cause is not None
    row("none", f"{named} of {trials}", f"{accuracy(model(), x[:1000], y[:1000]):.1f}", "")
    for name, (cause, _) in FAULTS.items():
        (fresh, network, pipeline, fault), named = under_fault(name), 0
        for trial, rows in enumerate((1000 + torch.randperm(4500)).view(-1, 150)[:trials], 1):
            monitor = fresh(heals=trial == trials)
            answers(monitor, torch.cat([pipeline(x[rows[:50]]), fault(x[rows[50:]])]))
            named += monitor.status().fault == cause
        figures = (accuracy(own, fault(x[:1000]), y[:1000]) for own in (network, monitor.heal()))
        row(name, f"{named} of {trials}", *(f"{figure:.1f}" for figure in figures))


PARTS = {"false-alarms": false_alarms, "shifts": shifts, "causes": causes}


def main():
    given = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    for name in given.names or PARTS:
        torch.manual_seed(0)
        with torch.no_grad():
            PARTS[name](given)


if __name__ == "__main__":
    main()
