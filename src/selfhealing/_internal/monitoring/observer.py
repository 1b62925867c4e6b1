"""One pass of a model that also measures its states."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from selfhealing._internal.models.input_sites import with_channels_as_features
from selfhealing._internal.models.prepared import as_logits
from selfhealing._internal.models.probabilities import gives_probabilities
from selfhealing._internal.monitoring.features import Features, features_at
from selfhealing._internal.tracking.passes import run_to_last_site
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import INPUT, Rollout, Site, Steer
from selfhealing.api.method import Fitting
from selfhealing.api.scores import class_scores, placement, score_tensor
from selfhealing.api.tasks import Classes

_INNER_SITES = 5
_DEPTH = 0.75
"""They are spread over this share of the layers. Later ones show the class more than the damage."""
_FEWEST_NORMALISATIONS = 3
"""With fewer, the normalisations would leave most of the model out."""


def input_and_inner_sites(fitting: Fitting) -> tuple[list[Site], list[Site]]:
    """Return the inputs, and the normalisations or else the layers. Named sites replace both."""
    if isinstance(fitting.model, ClosedLoop):  # whose own layers are the controller's
        inputs, inner = input_and_inner_sites(fitting.of(fitting.model.model))
        return inputs, [replace(site, name=f"model.{site.name}") for site in inner]
    names = fitting.settings.sites
    sites = fitting.named_sites([INPUT] if names is None else names)
    if names is None:
        inner = fitting.normalisation_sites()
        sites += inner if len(inner) >= _FEWEST_NORMALISATIONS else fitting.layer_sites()
    example = fitting.data.example
    sites = fitting.at_any_size([with_channels_as_features(site, example) for site in sites])
    return [site for site in sites if site.is_input], [site for site in sites if not site.is_input]


class Observation(NamedTuple):
    features: Tensor
    """(batch, features), on the CPU."""
    logits: Tensor | None
    """A classifier's, on the CPU."""

    @property
    def classes(self) -> Tensor:
        """The class that the model answers with, or 0 if it has none."""
        if self.logits is None:
            return torch.zeros(len(self.features), dtype=torch.long)
        return self.logits.argmax(1)

    def of(self, rows: Tensor) -> "Observation":
        return Observation(self.features[rows], None if self.logits is None else self.logits[rows])

    @classmethod
    def joined(cls, parts: Iterable["Observation"]) -> "Observation":
        features, logits = zip(*parts, strict=True)
        return cls(torch.cat(features), None if logits[0] is None else torch.cat(logits))


@dataclass(frozen=True)
class Observer:
    sites: Sequence[Site]
    classifies: bool
    """Whether each sample has one class."""
    probabilities: bool
    """Whether the class scores are probabilities."""

    @classmethod
    def of(cls, fitting: Fitting) -> "Observer":
        """Watch the user's sites, or else the inputs and a few inner sites."""
        inputs, inner = input_and_inner_sites(fitting)
        if fitting.settings.sites is None and len(inner) > _INNER_SITES:
            last = max(_INNER_SITES, round(_DEPTH * len(inner))) - 1
            places = torch.linspace(0, last, _INNER_SITES).round().long()
            inner = [inner[place] for place in places]
        sites = [*inputs, *inner]
        classifies = isinstance(fitting.data.task, Classes)
        example = fitting.data.example[:4].to(*placement(fitting.model))
        return cls(sites, classifies, classifies and gives_probabilities(fitting.model, example))

    @property
    def inputs(self) -> int:
        """The number of first sites that are inputs."""
        return sum(site.is_input for site in self.sites)

    def logits_in(self, output: Any) -> Tensor:
        """Return a classifier's logits, with their gradient."""
        return class_scores(as_logits(score_tensor(output)) if self.probabilities else output)

    def answers_in(self, output: Any) -> Tensor | None:
        """Return what an observation keeps of the model's output."""
        if not self.classifies:
            return None
        return self.logits_in(output).detach().float().cpu().nan_to_num(0, 1e4, -1e4)

    def by_site(self, rollout: Rollout) -> tuple[Any, list[Features]]:
        """Run the model. Return its output, and each site's features."""
        watch, measured = self._watching()
        return rollout(watch), [measured[index] for index in range(len(self.sites))]

    def observed(self, rollout: Rollout) -> tuple[Any, Observation]:
        output, measured = self.by_site(rollout)
        return output, Observation(_flat(measured), self.answers_in(output))

    def over(self, rollouts: Iterable[Rollout]) -> Observation:
        """Return the observation of all these batches together."""
        return Observation.joined(self.observed(rollout)[1] for rollout in rollouts)

    def to_last_site(self, rollout: Rollout) -> Tensor:
        """Return the features alone, from a pass that ends at the last site."""
        watch, measured = self._watching()
        run_to_last_site(rollout, watch, len(self.sites))
        return _flat([*measured.values()])

    def at_inputs(self, rollout: Rollout) -> Tensor:
        """Return the features of the input sites alone. No model runs."""
        return _flat(self.by_input(rollout))

    def by_input(self, rollout: Rollout) -> list[Features]:
        watch, measured = self._watching()
        assert rollout.show_inputs is not None
        rollout.show_inputs(watch)
        return [*measured.values()]

    def _watching(self) -> tuple[Steer, dict[int, Features]]:
        """Return steering that changes nothing, and where it puts each site's features."""
        measured: dict[int, Features] = {}

        def watch(index: int, state: Tensor) -> Tensor:
            measured[index] = features_at(self.sites[index], state)
            return state

        return watch, measured


def _flat(measured: Sequence[Features]) -> Tensor:
    return torch.cat([part for site in measured for part in site.values()], 1).float().cpu()
