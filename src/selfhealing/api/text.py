"""Labelled texts, and the protocols of plugins that work on text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from selfhealing._internal.tables.encoding import folded
from selfhealing.api.options import Plugin
from selfhealing.api.reader import Reader, Text, TextTarget

STATE_ARGUMENTS = frozenset({"preset", "sites", "embedding", "controller", "tune"})
"""The arguments of `heal` that ask for control on a language model's states, and not its words."""


def label_name(cell: object) -> str:
    """Return one spelling for labels that differ in case, spaces, quotes or a closing mark."""
    return folded(folded(cell).strip("\"'“”‘’").rstrip(" .,;:!。") or cell)


@dataclass(frozen=True)
class Texts:
    """Texts or pairs of texts, with class labels."""

    texts: Sequence[Text]
    labels: Tensor
    ids: Tensor
    """Each text's place in its source."""

    @classmethod
    def of(cls, texts: Sequence[Text], labels: Tensor) -> "Texts":
        return cls(texts, labels.long(), torch.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Tensor) -> "Texts":
        return Texts([self.texts[row] for row in rows.tolist()], self.labels[rows], self.ids[rows])

    def split(self, count: int, seed: int) -> tuple["Texts", "Texts"]:
        """Return a seeded random subset of `count` texts and the rest, each in its old order."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self.take(order[:count].sort().values), self.take(order[count:].sort().values)


@dataclass(frozen=True)
class TextSplits:
    """A text classification task."""

    train: Texts
    test: Texts
    classes: tuple[str, ...]
    """The name of each label. Bare numbers are their own names."""
    ordered: bool = True
    """Whether the publisher fixed this order, so that it may stand in for a model's names."""
    undivided: Texts | None = None
    """All texts, where the data came without parts. It is the test set if nothing is fitted."""

    def relabelled(self, columns: Sequence[int], classes: Sequence[str]) -> "TextSplits":
        """Return the same task with label i as `columns[i]`."""
        new_labels = torch.tensor(columns)
        train, test = (
            replace(part, labels=new_labels[part.labels]) for part in (self.train, self.test)
        )
        undivided = self.undivided and replace(
            self.undivided, labels=new_labels[self.undivided.labels]
        )
        return TextSplits(train, test, tuple(classes), undivided=undivided)


@runtime_checkable
class TextSource(Protocol):
    """A data set plugin that holds texts."""

    def texts(self) -> TextSplits:
        """Read the data."""


@runtime_checkable
class TextModel(Protocol):
    """A model plugin that classifies texts."""

    def reader(self, classes: Sequence[str], training: bool) -> Reader:
        """Return the model with its tokenizer.

        Only for `training` may it get a new head for `classes`.
        """


@runtime_checkable
class Rewriter(Protocol):
    """An attack on texts. The judge alone decides whether its proposals fool the model."""

    @property
    def words(self) -> float:
        """The share of words that it may change, which the judge enforces."""

    def check(self) -> None:
        """Raise `InputError`, saying what to install, if a resource is missing."""

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        """Return one proposal per text. The caller seeds the global generators."""


@runtime_checkable
class GuidedRewriter(Rewriter, Protocol):
    """An attack that takes the model's tokens and gradient as a guide, and can do without them."""

    @property
    def works_by_scores(self) -> bool:
        """Whether survivors are worth a second search by scores alone, in case the guide misled."""


@runtime_checkable
class QueryLimited(Protocol):
    """An attack on texts with a budget of passes through the model."""

    @property
    def queries(self) -> int | None:
        """The passes for each text, or None for no limit."""


@runtime_checkable
class WordChanger(Protocol):
    """An attack that can list all its edits of a word, so that a defence can be fitted to them."""

    @property
    def words(self) -> float:
        """The share of a text's words that it may change."""

    def spellings(self, reader: Reader, texts: Sequence[Text]) -> Callable[[str], list[str]]:
        """Return the function from a word to all its edits."""


class TextTrainer(Plugin):
    """A `Trainer` of language models."""

    def train(self, model: Reader, data: Texts) -> None:
        """Fit `model.model` in place."""
        raise NotImplementedError


@runtime_checkable
class AttackingTextTrainer(Protocol):
    """A `TextTrainer` that attacks the texts which it trains on."""

    @property
    def attack(self) -> Any:
        """The attack's name, table or instance, or a list of those."""

    def train(self, model: Reader, data: Texts) -> None:
        """Fit `model.model` in place."""
