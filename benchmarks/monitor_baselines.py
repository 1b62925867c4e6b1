"""Other ways to notice a shift, to estimate accuracy under it, and to adapt to it."""

from copy import deepcopy
from math import log

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import linear_sum_assignment, minimize_scalar
from torch import nn
from torch.nn import functional

from selfhealing.plugins.defences.batch_norm import use_batch_statistics


class OnlineMMD:
    """Alibi Detect's, on the model's probabilities. Its first window is drawn from clean data."""

    def __init__(self, clean, run_length, window):
        from alibi_detect.cd import MMDDriftOnline

        options = {"backend": "pytorch", "n_bootstraps": 10 * run_length, "verbose": False}
        self.detector = MMDDriftOnline(clean.numpy(), run_length, window, **options)

    def delay(self, shifted):
        self.detector.reset_state()
        for count, row in enumerate(shifted.numpy(), 1):
            if self.detector.predict(row)["data"]["is_drift"]:
                return count
        return len(shifted)


class SlidingKS:
    """The largest Kolmogorov-Smirnov statistic of any class's probability, in a sliding window.

    Its threshold gives `others`, which are clean too, a false alarm every `run_length` samples.
    """

    def __init__(self, clean, others, run_length, window):
        self.sorted, self.others, self.window = np.sort(clean.numpy(), 0), others, window
        half_life = round(log(2) * run_length)
        streams = (others[torch.randperm(len(others))[: window + half_life]] for _ in range(30))
        self.threshold = np.median([self.statistics(stream).max() for stream in streams])

    def statistics(self, stream):
        columns = zip(self.sorted.T, stream.numpy().T, strict=True)
        ranks = np.stack([clean.searchsorted(own) / len(clean) for clean, own in columns])
        windows = np.sort(sliding_window_view(ranks, self.window, 1), 2)
        middles = (np.arange(self.window) + 0.5) / self.window
        return np.abs(windows - middles).max((0, 2))

    def delay(self, shifted):
        before = self.others[torch.randperm(len(self.others))[: self.window - 1]]
        alarms = self.statistics(torch.cat([before, shifted])) > self.threshold
        return int(alarms.argmax()) + 1 if alarms.any() else len(shifted)


class Thresholded:
    """ATC (Garg et al., 2022) and COTT (Lu et al., 2023), both after temperature scaling."""

    def __init__(self, logits, labels):
        def loss(temperature):
            return float(functional.cross_entropy(logits / temperature, labels))

        self.temperature = minimize_scalar(loss, bounds=(0.3, 10), method="bounded").x
        self.labels, error = labels.sort().values, logits.argmax(1).ne(labels).float().mean()
        self.thresholds = [scores.quantile(error) for scores in self.scores(logits)]

    def scores(self, logits):
        probabilities = (logits / self.temperature).softmax(1)
        classes = self.labels[torch.linspace(0, len(self.labels) - 1, len(logits)).long()]
        pairs = linear_sum_assignment(probabilities[:, classes].numpy(), maximize=True)
        return probabilities.amax(1), probabilities[pairs[0], classes[pairs[1]]]

    def estimates(self, logits):
        pairs = zip(self.scores(logits), self.thresholds, strict=True)
        return [float((scores >= threshold).float().mean()) for scores, threshold in pairs]


class SAR(nn.Module):
    """Niu et al. (2023): sharpness-aware entropy minimisation on reliable samples, with resets."""

    def __init__(self, model, classes, learning_rate, prior):
        super().__init__()
        self.model, self.margin, self.rate = deepcopy(model), 0.4 * log(classes), learning_rate
        use_batch_statistics(self.model.requires_grad_(False), prior)
        norms = [part for part in self.model.modules() if isinstance(part, nn.BatchNorm2d)]
        self.weights = [own.requires_grad_() for norm in norms for own in norm.parameters()]
        self.start, self.least = [own.detach().clone() for own in self.weights], 0.03 * log(classes)
        self.reset()

    @torch.no_grad()
    def reset(self):
        torch._foreach_copy_(self.weights, self.start)
        self.optimiser, self.average = torch.optim.SGD(self.weights, self.rate, 0.9), None

    @torch.enable_grad()
    def entropies(self, x):
        logits = self.model(x)
        return logits.detach(), -(logits.softmax(1) * logits.log_softmax(1)).sum(1)

    @torch.enable_grad()
    def forward(self, x):
        logits, entropies = self.entropies(x)
        if not (reliable := entropies < self.margin).any():
            return logits
        slopes = torch.autograd.grad(entropies[reliable].mean(), self.weights)
        steps = torch._foreach_mul(slopes, 0.05 / (float(torch.cat(slopes).norm()) + 1e-12))
        torch._foreach_add_([own.data for own in self.weights], steps)
        again = self.entropies(x)[1][reliable]
        self.optimiser.zero_grad()
        if len(again := again[again < self.margin]):
            (loss := again.mean()).backward()
            self.average = 0.9 * (self.average or loss.item()) + 0.1 * loss.item()
        torch._foreach_sub_([own.data for own in self.weights], steps)
        self.optimiser.step()
        if self.average is not None and self.average < self.least:
            self.reset()
        return logits
