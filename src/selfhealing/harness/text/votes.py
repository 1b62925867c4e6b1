"""A control on the class scores: each word votes, and no allowed edit can move many votes.

The votes are linear in the words, so the worst edits of a text are known exactly, and fitting
against them is a convex problem that takes seconds.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.cost import Allowance, CleanCost
from selfhealing.harness.text.lexicon import Lexicon

_STEPS, _RATE, _DECAY = 100, 0.025, 1.0
"""Adam's steps and first rate, and the weight of the votes' squared norm in the summed loss."""
_ATTACKED = 0.8
"""The weight of the loss under the worst edits, beside that on clean texts."""
_MOST_WORDS = 256
"""The words of each text that the fit counts."""
_MOST_VALUES = 2**22
"""The most votes in a batch, over all its texts, words and classes."""
_SCALES = (0.0, *(2 ** (step / 8) for step in range(-40, 25)))
"""The weights to try, in units of the model's usual lead."""
_OVERCONFIDENCE = 2
"""The held-out texts are often the model's own training texts, where it is too sure of itself to
be outvoted. For DistilBERT on SST-2, votes cost as much on new texts as twice their weight did on
training texts."""


@dataclass(frozen=True)
class Ballots:
    """Texts as the numbers of their words in a lexicon. 0 is padding, or a word outside it."""

    words: Tensor
    labels: Tensor
    budgets: Tensor
    """How many words of each text may change."""

    @classmethod
    def of(
        cls, lexicon: Lexicon, texts: Iterable[Sequence[str]], labels: Tensor, budgets: list[int]
    ) -> "Ballots":
        rows = [torch.tensor([*lexicon.numbered(text[:_MOST_WORDS]), 0]) for text in texts]
        return cls(torch.nn.utils.rnn.pad_sequence(rows, True), labels, torch.tensor(budgets))

    def take(self, rows: Tensor) -> "Ballots":
        return Ballots(self.words[rows], self.labels[rows], self.budgets[rows])

    def tallies(self, votes: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sums of votes, clean and with each wrong class as far ahead as edits allow.

        Each column of `reach` is a word and one that an edit turns it into. With more than two
        classes the second is an upper bound.
        """
        index, reached = reach[0, :, None].expand(-1, votes.shape[1]), votes[reach[1]]
        rise = votes.scatter_reduce(0, index, reached, "amax") - votes
        fall = votes - votes.scatter_reduce(0, index, reached, "amin")
        gains = rise[self.words] + fall[self.words, self.labels[:, None]][..., None]
        most = min(int(self.budgets.max()), gains.shape[1])
        allowed = torch.arange(most) < self.budgets[:, None]
        gained = (gains.topk(most, dim=1).values * allowed[..., None]).sum(1)
        clean = votes[self.words].sum(1)
        return clean, clean + gained.scatter(1, self.labels[:, None], 0.0)


def reach_of(
    lexicon: Lexicon, ballots: Sequence[Ballots], spellings: Callable[[str], Sequence[str]]
) -> Tensor:
    """Pair each word of `ballots` with every word that its other `spellings` are read as."""
    words, pairs = ["", *lexicon.weights], [(0, 0)]
    for number in torch.cat([part.words.unique() for part in ballots]).unique().tolist()[1:]:
        read = lexicon.reached(words[number], spellings(words[number]))
        pairs += [(number, other) for other in sorted(set(lexicon.numbered(read)))]
    return torch.tensor(pairs).T


def robust_votes(ballots: Ballots, reach: Tensor, words: int, classes: int) -> Tensor:
    """Fit the votes with the least cross-entropy on clean texts and on their worst edits.

    They have the shape (1 + words, classes), where the first row is padding's and stays 0.
    """
    votes = torch.zeros(words, classes, requires_grad=True)
    optimiser, count = torch.optim.Adam([votes], _RATE), len(ballots.labels)
    batch_size = max(64, _MOST_VALUES // (ballots.words.shape[1] * classes))
    for step in range(_STEPS):
        batch = ballots.take(torch.randperm(count)[:batch_size])
        with torch.enable_grad():
            tallies = batch.tallies(functional.pad(votes, (0, 0, 1, 0)), reach)
            clean, worst = (functional.cross_entropy(tally, batch.labels) for tally in tallies)
            loss = count * torch.lerp(clean, worst, _ATTACKED) + _DECAY * votes.square().sum()
            (votes.grad,) = torch.autograd.grad(loss, votes)
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
        optimiser.step()
    return functional.pad(votes.detach(), (0, 0, 1, 0))


def best_scale(
    tallies: tuple[Tensor, Tensor],
    scores: Tensor,
    labels: Tensor,
    cost: Callable[[Tensor], CleanCost],
    allowance: Allowance,
) -> float:
    """Choose the weight of the votes beside the model's `scores`, on held-out texts.

    A text counts as protected if its worst tally outvotes a model that is wrong with half its
    usual lead. Among the weights that are safe, the best protects most texts beyond those that it
    spoils. A weight is safe if `allowance` accepts the `cost` of the scores at it and below it, and
    if twice the weight loses no more than `max_drop` either.
    """
    clean, worst = tallies
    lead = float(scores.topk(2, dim=1).values.diff().abs().median())
    true_class = functional.one_hot(labels, scores.shape[1])

    def is_safe(scale: float) -> bool:
        votes = scale * lead * clean
        as_on_new_texts = cost(scores + _OVERCONFIDENCE * votes)
        return (
            allowance.accepts(cost(scores + votes)) and as_on_new_texts.drop <= allowance.max_drop
        )

    def worth(scale: float) -> float:
        protected = (scale * worst - true_class / 2).argmax(1) == labels
        right = (scores + scale * lead * clean).argmax(1) == labels
        return float((protected & right).sum() + right.sum())

    return lead * max(takewhile(is_safe, _SCALES), key=worth, default=0.0)
