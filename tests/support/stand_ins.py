"""A function as a module, and a function as an attack, for any test to import."""

from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Proposing:
    def __init__(self, function):
        self.function = function

    def propose(self, target, region, labels):
        return self.function(region)
