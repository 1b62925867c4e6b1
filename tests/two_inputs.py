"""A model of two inputs."""

from torch import nn


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.signal, self.table = nn.Conv1d(1, 6, 3), nn.Linear(5, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, signal, table):
        return self.head(self.signal(signal).tanh().mean(2) + self.table(table).tanh())
