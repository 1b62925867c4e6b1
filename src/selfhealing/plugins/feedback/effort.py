"""How many samples each step of feedback's fit takes, and how long the steps will last.

The times come from a rehearsal on the first batch. With `minutes`, the steps beside training take
fewer samples, so that most of the time is left for training.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from time import perf_counter
from typing import Any

import torch

from selfhealing._internal.models.outputs import sample_outputs
from selfhealing._internal.torch.state import seeded
from selfhealing.api.allowance import MOST_HELD
from selfhealing.api.control import DeadBandLaw, Site
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Samples
from selfhealing.api.method import Fitting
from selfhealing.api.tensors import values_per_sample
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.distillation import PASSES_PER_SAMPLE, affordable_samples

ALLOWANCE = Allowance(0.01)
"""The clean accuracy that feedback may cost, unless `max_drop` is given."""
_FOR_STATISTICS = 2000
"""Enough samples for the covariance of up to 256 statistics at a site."""
_DETECTION_SHARE, _FOR_DETECTION = 0.1, 1000
"""The detector learns from this share of as many samples as training sees."""
_DEAD_BAND_SHARE, _MOST_FOR_DEAD_BAND = 0.5, 10_000
"""The dead band learns from more, since it needs no pass of the model."""
_TRIED, _TRIED_VALUES = 500, 2**18
"""The gain is measured on this many disturbed inputs, or on small ones with this many values."""
_MOST_SHIFTED, _MOST_REFINING, _REFINING_SHARE = 1000, 6400, 0.25
"""Maps to a shift gain little by more inputs or steps. Refining takes this share of training's."""
_CLOSED_FORMS = 2
"""Fitting those maps takes about this many passes for each site."""
_CHEAP_MODEL, _LEAST_SHARE = 10_000, 0.25
"""If fewer samples than this are affordable, the steps that run the model take fewer too."""
_FEWEST_HELD = 1000
"""On fewer, chance alone takes most of the default allowance, and the dead band stays wide."""
_FEWEST = 100
"""However short the time is, no step takes fewer samples than this."""
_SIDE_SHARE = 0.2
"""With `minutes`, the steps beside training may take this share of the time, or twice that
with shifted inputs."""
_REHEARSED_SAMPLES, _REHEARSED_SECONDS = 32, 0.15
"""The rehearsal takes a training batch, or as many samples as pass in this time."""
_NETWORK_SECONDS = 1.5
"""About what training the networks of the detector and of the dead band takes."""


@dataclass(frozen=True)
class Speeds:
    """The seconds that one sample takes in each kind of work."""

    plain: float
    controlled: float
    measuring: float
    """Measuring the errors that the dead band reads."""
    disturbance: float
    step: float
    """A step of training, with its disturbance and its pass of the plain model."""
    sites: int

    @classmethod
    def rehearsed(cls, fitting: Fitting, sites: Sequence[Site]) -> "Speeds":
        plain = fitting.seconds_per_pass()
        count = min(_REHEARSED_SAMPLES, fitting.settings.batch_size or _REHEARSED_SAMPLES)
        count = max(2, min(count, round(_REHEARSED_SECONDS / plain)))
        # Samples of different sizes are judged in small batches, but trained on in full ones.
        judged = fitting.data.example[:count]
        trained = judged[torch.arange(count) % len(judged)]
        with seeded(fitting.seed):
            bounds = samples.bounds_of(fitting, Samples.of(trained, torch.zeros(count)), sites)
            law = fitting.close_loop(sites, [(trained, None)]).law

            def step() -> None:
                with torch.enable_grad():
                    outputs = sample_outputs(law(fitting.rollout(sites, trained))).values()
                    torch.autograd.backward([part.sum() for part in outputs if part.requires_grad])

            controlled = _seconds(lambda: law(fitting.rollout(sites, judged))) / len(judged)
            disturbance = _seconds(lambda: samples.disturbed(fitting, trained, bounds)) / count
            measuring = controlled
            if isinstance(law, DeadBandLaw):
                measuring = (
                    _seconds(lambda: law.first_errors(fitting.rollout(sites, trained))) / count
                )
            stepping = _seconds(step) / count + plain + disturbance
            return cls(plain, controlled, measuring, disturbance, stepping, len(sites))


@dataclass(frozen=True)
class Effort:
    """The number of samples for each step."""

    training: int
    held: int
    statistics: int
    detection: int
    dead_band: int
    tried: int
    """Disturbed held-out inputs, on which the gain is measured."""
    shifted: int
    refining: int
    """Shifted inputs that maps are fitted on, and that refining them takes. Both are 0 if none."""

    @classmethod
    def usual(cls, fitting: Fitting, speeds: Speeds | None) -> "Effort":
        """Return the effort for the data and, given `speeds`, for the time that is left."""
        count = fitting.data.count()
        training = round((fitting.training_passes() or 0) / PASSES_PER_SAMPLE) or count
        if speeds is not None and fitting.settings.minutes:
            training = max(_FEWEST, min(training, round(fitting.seconds_left() / speeds.step)))
        detection = max(_FOR_DETECTION, int(_DETECTION_SHARE * training))
        tried = max(_TRIED, _TRIED_VALUES // values_per_sample(fitting.data.example))
        tried = min(tried, samples.MOST_COPIES * count // 2)
        dead_band = min(_MOST_FOR_DEAD_BAND, max(detection, int(_DEAD_BAND_SHARE * training)))
        shifted = min(_MOST_SHIFTED, len(fitting.data.shifted or ()))
        refining = min(_MOST_REFINING, int(_REFINING_SHARE * training)) if shifted else 0
        statistics, detection = min(count, _FOR_STATISTICS), min(count, detection)
        with seeded(fitting.seed):
            affordable = affordable_samples(fitting.plain_model(), fitting.data.preview())
        share = min(1.0, max(_LEAST_SHARE, affordable / _CHEAP_MODEL))
        effort = cls(
            training, MOST_HELD, statistics, detection, dead_band, tried, shifted, refining
        )
        held = max(_FEWEST_HELD, int(share * MOST_HELD))
        effort = replace(effort.scaled(share), held=held, dead_band=dead_band, refining=refining)
        if speeds is None or not fitting.settings.minutes:
            return effort
        seconds = effort.seconds_before(speeds) + effort.seconds_after(speeds, held=0)
        share = 2 * _SIDE_SHARE if shifted else _SIDE_SHARE
        effort_in_time = effort.scaled(min(1.0, share * fitting.seconds_left() / seconds))
        return replace(effort_in_time, held=effort.held)  # which `hold_out` fits to the time

    def scaled(self, share: float) -> "Effort":
        """Return the effort with this share of the samples for each step beside training."""
        steps = {step: count for step, count in asdict(self).items() if step != "training"}
        return replace(
            self, **{step: max(min(n, _FEWEST), int(share * n)) for step, n in steps.items()}
        )

    @property
    def kept(self) -> int:
        """The most distinct samples that the fit has a use for."""
        return max(self.training, self.statistics, self.detection) + self.held

    def seconds_before(self, speeds: Speeds) -> float:
        return self.statistics * speeds.controlled

    def seconds_after(self, speeds: Speeds, held: int) -> float:
        """Return the time of the steps after training, with `held` samples held out."""
        on_held_out = 2 * held * speeds.controlled
        detection = self.detection * (2 * speeds.controlled + speeds.disturbance)
        dead_band = self.dead_band * (2 * speeds.disturbance + 3 * speeds.measuring)
        trials = 2 * self.tried * (speeds.plain + speeds.controlled + speeds.disturbance)
        usual = on_held_out + detection + dead_band + trials + _NETWORK_SECONDS
        if not self.shifted:
            return usual
        maps = (_CLOSED_FORMS * speeds.sites * self.shifted + held) * speeds.controlled
        return usual + maps + 2 * self.refining * speeds.step + (dead_band + _NETWORK_SECONDS) / 2


def expected_seconds(fitting: Fitting, sites: Sequence[Site]) -> float:
    """Return the time of the whole fit, if `minutes` doesn't cut it short."""
    speeds = Speeds.rehearsed(fitting, sites)
    effort = Effort.usual(fitting, None)
    kept = min(fitting.data.count(), effort.kept)
    held = min(effort.held, kept // 3)
    labelling = kept if samples.needs_own_labels(fitting) else 0
    before = (labelling + held) * speeds.plain + effort.seconds_before(speeds)
    if kept // 2 < fitting.settings.allowance(ALLOWANCE).fewest_samples:
        return before  # nothing will be trained
    return before + effort.training * speeds.step + effort.seconds_after(speeds, held)


def _seconds(work: Callable[[], Any]) -> float:
    """Time `work` twice, since the first call prepares kernels, and return the shorter time."""
    times = []
    for _ in range(2):
        start = perf_counter()
        work()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        times.append(perf_counter() - start)
    return min(times)
