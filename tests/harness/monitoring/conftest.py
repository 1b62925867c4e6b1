import pandas as pd
import pytest
import torch
from torch import nn

from selfhealing._internal.torch.state import seeded

COLUMNS = ["age", "height", "income", "debt", "score"]
MEAN, STD = torch.tensor([[40, 1.7, 3000, 900, 0], [10, 0.1, 700, 300, 1]])


class Table:
    """Endless rows of correlated columns, with noisy labels and a model that reads them well."""

    def __init__(self):
        self.mixing = torch.eye(5) + 0.5 * torch.eye(5).roll(1, 1)
        layers = nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)
        self.model = nn.Sequential(nn.BatchNorm1d(5), *layers)
        optimiser = torch.optim.Adam(self.model.parameters(), 0.03)
        for x, y in (self.rows(128) for _ in range(150)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(self.model(x), y).backward()
            optimiser.step()
        self.model.eval().requires_grad_(False)
        self.clean = self.rows(1500)
        self.frame = pd.DataFrame(self.clean[0].numpy(), columns=COLUMNS), self.clean[1]

    def rows(self, count):
        hidden = torch.randn(count, 5) @ self.mixing
        return MEAN + STD * hidden, (hidden[:, :3] + 0.2 * torch.randn(count, 3)).argmax(1)

    def drifted(self, count):
        """Every column has moved, which no one fault explains."""
        x, y = self.rows(count)
        return x + STD * torch.tensor([3.0, -3, 1, 3, -3]), y


@pytest.fixture(scope="session")
def table():
    with seeded(0):
        return Table()
