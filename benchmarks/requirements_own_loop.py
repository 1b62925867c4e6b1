"""`Lagrangian` in a plain loop, beside `train` and Cooper, under demographic parity at 0.02.

The table is Adult by sex. The texts are SST-2's as bags of words, and their groups are those with
and without a negation. The three loops share the model, the batches, Adam and a cosine schedule.
Cooper follows the true rates and descends on a sigmoid, at three dual rates.
Each figure is the mean of three seeds, and a time is the least of the three.
"""

import time
import warnings
from collections import defaultdict
from functools import partial
from itertools import count, product
from statistics import mean

import cooper
import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn
from torch.nn import functional

import selfhealing as sh
from benchmarks.measure import header, row
from selfhealing._internal.registry.lookup import build

LEVEL, SEEDS = 0.02, range(3)
PARITY = [{"name": "demographic-parity", "level": LEVEL}]


def adult():
    table = build("dataset", {"name": "adult", "group": "sex"}).table()
    parts = ((part.features, part.labels, part.groups) for part in (table.train, table.test))
    return *parts, {"batch_size": 1024, "epochs": 20, "learning_rate": 0.003}


def reviews():
    texts, words = build("dataset", "sst2").texts(), CountVectorizer(binary=True, max_features=3000)
    words.fit([text for (text,) in texts.train.texts])

    def encoded(part):
        own = [text for (text,) in part.texts]
        negated = [bool({"not", "no", "n't", "never"} & set(text.split())) for text in own]
        x = torch.tensor(words.transform(own).toarray()).float()
        return x, torch.as_tensor(part.labels), torch.tensor(negated).long()

    return (
        encoded(texts.train),
        encoded(texts.test),
        {"batch_size": 128, "epochs": 4, "learning_rate": 0.001},
    )


def gaps(said, groups):
    members = functional.one_hot(groups, 2).float()
    return said @ members / members.sum(0).clamp(min=1) - said.mean()


def loop(model, data, options, step_of):
    optimiser = torch.optim.Adam(model.parameters(), options["learning_rate"])
    batches = [
        rows
        for _ in range(options["epochs"])
        for rows in torch.randperm(len(data[0])).tensor_split(len(data[0]) // options["batch_size"])
    ]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
    step = step_of(model, optimiser)
    for rows in batches:
        step(*(part[rows] for part in data))
        schedule.step()


def plain(model, optimiser):
    def step(x, y, _groups):
        optimiser.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimiser.step()

    return step


def ours(model, optimiser, every=1):
    lagrangian, steps = sh.Lagrangian(PARITY, [0, 1]), count(1)

    def step(x, y, groups):
        optimiser.zero_grad()
        scores = model(x)
        (functional.cross_entropy(scores, y) + lagrangian(scores, y, groups)).backward()
        optimiser.step()
        if next(steps) % every == 0:
            lagrangian.step()

    return step


def penalty(model, optimiser):
    """The least that any method adds: the smooth gap, with a fixed weight and nothing measured."""

    def step(x, y, groups):
        optimiser.zero_grad()
        lead = (scores := model(x))[:, 1] - scores[:, 0]
        gap = gaps(lead.sigmoid(), groups).abs().max()
        (functional.cross_entropy(scores, y) + 0.3 * gap).backward()
        optimiser.step()

    return step


class Problem(cooper.ConstrainedMinimizationProblem):
    def __init__(self, model):
        super().__init__()
        self.network, multiplier = (model,), cooper.multipliers.DenseMultiplier(4)
        self.parity = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=multiplier)

    def compute_cmp_state(self, x, y, groups):
        lead = (scores := self.network[0](x))[:, 1] - scores[:, 0]
        soft, true = (gaps(said, groups) for said in (lead.sigmoid(), (lead > 0).float()))
        soft, true = (torch.cat([gap, -gap]) - LEVEL for gap in (soft, true))
        state = cooper.ConstraintState(violation=soft, strict_violation=true)
        return cooper.CMPState(functional.cross_entropy(scores, y), {self.parity: state})


def with_cooper(rate):
    def step_of(model, optimiser):
        problem = Problem(model)
        dual = torch.optim.SGD(problem.dual_parameters(), rate, maximize=True)
        both = cooper.optim.SimultaneousOptimizer(problem, optimiser, dual)
        return lambda x, y, groups: both.roll({"x": x, "y": y, "groups": groups})

    return step_of


def measured(step_of, train, test, options, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(train[0].shape[1], 128), nn.ReLU(), nn.Linear(128, 2))
    start = time.process_time()
    if step_of is None:
        sh.train(model, train, PARITY, confidence=None, held_out=None, seed=seed, **options)
    else:
        loop(model, train, options, step_of)
    seconds, said = time.process_time() - start, model(test[0]).argmax(1)
    return (
        float(gaps(said.float(), test[2]).abs().max()),
        float(said.eq(test[1]).float().mean()),
        seconds,
    )


def main():
    warnings.simplefilter("ignore")
    header("data", "loop", "held-out gap", "accuracy", "time")
    loops = {"plain": plain, "`Lagrangian`": ours, "`train`": None}
    loops |= {"`step()` after every fourth batch": partial(ours, every=4), "fixed penalty": penalty}
    loops |= {f"Cooper at {rate}": with_cooper(rate) for rate in (0.03, 0.1, 0.3)}
    cases, runs = {"Adult": adult(), "SST-2": reviews()}, defaultdict(list)
    for seed, data, name in product(SEEDS, cases, loops):
        runs[data, name].append(measured(loops[name], *cases[data], seed))
    for (data, name), own in runs.items():
        gaps, accuracies, seconds = zip(*own, strict=True)
        ratio = min(seconds) / min(run[2] for run in runs[data, "plain"])
        row(data, name, f"{mean(gaps):.3f}", f"{100 * mean(accuracies):.1f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
