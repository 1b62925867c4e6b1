"""A method of healing, and what `heal` hands it to fit with.

`heal` chooses one method, and asks it in turn for its defaults, its sites, its cost and its fit.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from selfhealing._internal.torch.batches import AnyBatch
from selfhealing.api.closed_loop import ClosedLoop, OuterControl, Recipe
from selfhealing.api.control import Controller, Rollout, Site
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Samples
from selfhealing.api.fitting_data import FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.held_out import HeldOut
from selfhealing.api.options import Plugin
from selfhealing.api.reader import Reader
from selfhealing.api.reference import StoredReference

COMMON_ARGUMENTS = frozenset({"method", "preset", "sites", "embedding", "controller", "max_drop"})
"""The arguments of `heal` that every method takes."""

Kept = tuple[int, ...]
"""The indices of some of the sites."""


class Embeddings(Protocol):
    """The embedding at every site. One pass over clean data gives closed loops of any size."""

    every_site: Kept
    share: float
    """The share of the variance that the embedding's options fix, or else 1."""

    def fit(self, batches: Iterable[AnyBatch], reusable: bool = False) -> None:
        """Fit on the clean states of `batches`.

        If those are all of the data, `reusable` lets an experiment's next defence share the fit.
        """

    def fit_and_hold_out(self, batches: Iterable[AnyBatch]) -> HeldOut:
        """Fit on most of `batches`, in one pass and bounded memory. Return the other samples."""

    def projections(self, share: float) -> list[nn.Module]:
        """Return each site's projection, which keeps `share` of the variance."""

    def close_loop(
        self, share: float, kept: Kept | None = None, controller: Controller | None = None
    ) -> ClosedLoop:
        """Return the model under control, at the `kept` sites or all, with the given controller."""

    def smallest_at(self, kept: Kept, held: HeldOut, least: float = 0.0) -> ClosedLoop:
        """Close the loop at the least share, from `least`, that `max_drop` allows on `held`."""

    def smallest(self, held: HeldOut, least: float = 0.0) -> ClosedLoop:
        """Do the same at all sites, and warn the user if the result can't change anything."""


class Fitting(Protocol):
    """One call of `heal`. The model is frozen and the random generators are seeded."""

    model: nn.Module
    settings: HealSettings
    """A method may replace them, to fill in options that follow the model."""
    data: FittingData
    """The data to fit on. A method may replace it by a part."""
    reference: nn.Module | StoredReference | None
    """The healthy model or its statistics, if the user gave one."""
    seed: int
    measured: dict[str, Any]
    """Where a method may keep what it has measured, so that its cost and its fit measure once."""

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C has stopped the training. What is left should then be brief."""

    def seconds_left(self) -> float:
        """Return what is left of `minutes`, which bounds the whole call, or else infinity."""

    def seconds_per_pass(self) -> float:
        """Return the measured time of one sample's forward pass."""

    def time_ratio(self, healed: ClosedLoop, batch: Any) -> float:
        """Return the measured time of a healed pass on `batch`, over that of a plain one."""

    def of(self, model: nn.Module) -> "Fitting":
        """Return the same call with another model, such as the reference."""

    @property
    def modality(self) -> str:
        """The name of the modality of the model's inputs, such as `tensors` or `texts`."""

    def usual_sites(self) -> list[Site]:
        """Return the sites that the user named, or else the modality's own: the model's blocks."""

    def named_sites(self, names: Sequence[str]) -> list[Site]:
        """Return the sites of these names, in the order in which they run."""

    def block_sites(self) -> list[Site]:
        """Return the inputs and the top-level blocks, whichever sites the user named."""

    def layer_sites(self) -> list[Site]:
        """Return a site after each layer before the head, or after its normalisation."""

    def normalisation_sites(self) -> list[Site]:
        """Return a site after each normalisation."""

    def weighted_sites(self) -> list[Site]:
        """Return the named sites, or else one after each layer and normalisation, the head too."""

    def matching_sites(self, sites: Sequence[Site]) -> list[Site]:
        """Return this model's sites with the names of another's. Refuse any that differ."""

    def at_any_size(self, sites: Sequence[Site]) -> list[Site]:
        """Return the sites with their features on an axis that doesn't grow with the input."""

    def batches(self, samples: Samples, size: int) -> Iterator[AnyBatch]:
        """Make one pass over `samples`, in checked batches that are ready for the model."""

    def rollout(self, sites: Sequence[Site], batch: Any) -> Rollout:
        """Bind the model to `batch`, so that it can be run with `sites` steered."""

    def scores_in(self, batch: Any, output: Any) -> Tensor:
        """Return the task's scores in the model's `output` for `batch`, with their gradient."""

    def reader(self) -> Reader:
        """Return a language model with its tokenizer."""

    def hold_out(
        self, allowance: Allowance, most: int | None = None, scored: int | None = None
    ) -> HeldOut:
        """Take as many samples out of `data` as it takes to judge a cost by `allowance`.

        It takes more than `most` only if no cost could be shown to be allowed on so few. With
        `scored`, the model runs on no more of them than that, and the rest are only in `samples`.
        """

    def judged_on(self, batches: Sequence[AnyBatch]) -> HeldOut:
        """Return what measures a controller's cost on `batches`, which stay in `data`."""

    def embeddings(self, sites: Sequence[Site]) -> Embeddings:
        """Begin fitting the settings' embedding at `sites`."""

    def close_loop(
        self, sites: Sequence[Site], batches: Iterable[AnyBatch], least_share: float = 0.0
    ) -> ClosedLoop:
        """Fit the embeddings on `batches`, and put the settings' controller around them.

        If the embedding's size is open, it is the least from `least_share` that `max_drop` allows.
        """

    def stoppable(self) -> AbstractContextManager[None]:
        """Return a block of training, which the first Ctrl-C ends quietly. Blocks may nest."""

    def train(
        self,
        healed: ClosedLoop,
        held: HeldOut,
        samples: Samples | None = None,
        seconds_after: float | None = None,
    ) -> Mapping[str, float]:
        """Train the law with the settings' trainer, on `samples` or `data`. Return its report.

        Of `minutes`, it leaves `seconds_after` for the steps that follow, or by default enough for
        a few passes over `held`. The first Ctrl-C ends it early.
        """

    def plain_model(self) -> nn.Module:
        """Return the model as a module that takes one batch, of however many inputs."""

    def training_passes(self) -> float | None:
        """Return the trainer's estimate of its work on `data`, if it gives one."""


class Method(Plugin):
    """A way to heal a model. A subclass defines `completed` and `fit`.

    Its fields are its own options, which the user gives as `method={"name": ..., option: ...}`.
    """

    arguments: ClassVar[frozenset[str]] = frozenset({"task", "batch_size"})
    """The arguments of `heal` that it takes beside `COMMON_ARGUMENTS`. Any other is refused."""
    needs_class_scores: ClassVar[bool] = False
    """Whether it refuses a task whose scores are no class scores."""
    takes_any_model: ClassVar[bool] = False
    """Whether it takes several inputs, several outputs' tasks, and amounts without a tolerance.
    Its task's scores then have one shape at any size of the input."""
    uses_law: ClassVar[bool] = True
    """Without it, the outer control does all, and tables call the defence by the method's name."""
    resumes: ClassVar[bool] = True
    """Whether it may have training to resume. Without that, it refuses a `checkpoint`."""
    chosen_by: ClassVar[str | None] = None
    """An argument of `heal` that chooses it, whatever the others ask for."""
    how_to_ask: ClassVar[str] = "name it as the method"
    """What a user must do to get it, for messages."""
    example: ClassVar[Mapping[str, Any]] = {}
    """Arguments of `heal` for `selfhealing check`, if it needs any."""

    @classmethod
    def serves(cls, modality: str) -> bool:
        """Return whether it heals models of this modality."""
        return modality == "tensors"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        """Return whether these arguments of `heal`, which name no method, ask for this one."""
        return False

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments with its defaults, among them an `embedding` and a `controller`.

        A `threat` has been read already. The other values are as the user gave them.
        """
        raise NotImplementedError

    def check(self, settings: HealSettings) -> None:
        """Raise `InputError`, before any work, if one setting would override another."""

    def most_samples(self, example: Any) -> int | None:
        """Return how many samples like the batch `example` it keeps, or None to read them all."""
        return None

    def sites(self, fitting: Fitting) -> list[Site]:
        """Return the sites at which control acts."""
        return fitting.usual_sites()

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        """Estimate the work of `fit`, in forward passes of one sample. None means unknown.

        `heal` tells the user how long a long fit will take, before it reads all of the data.
        """
        return None

    def samples_in_a_step(self, settings: HealSettings) -> int:
        """Return how many samples it trains on at once, for the estimate of its memory."""
        return 32

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        """Return the model under control, with what that costs on clean data in its summary."""
        raise NotImplementedError

    def outer_control(self, recipe: Recipe, stored: Mapping[str, Tensor]) -> OuterControl | None:
        """Rebuild what `fit` put around the model's pass, from the tensors of a saved file."""
        return None
