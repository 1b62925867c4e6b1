"""How many samples each step of feedback's fit takes, and how long the steps will last.

The times come from a rehearsal on the first batch. With `minutes`, the steps beside training take
fewer samples, so that most of the time is left for training.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf
from time import perf_counter
from typing import Any, cast

import torch

from selfhealing._internal.models.outputs import sample_outputs
from selfhealing._internal.progress.budget import reserving, training_seconds
from selfhealing._internal.torch.fast import can_lower_precision
from selfhealing._internal.torch.state import seeded
from selfhealing.api.allowance import MOST_HELD
from selfhealing.api.control import DeadBandLaw, Site
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Samples
from selfhealing.api.method import Fitting
from selfhealing.api.scores import placement
from selfhealing.api.tensors import values_per_sample
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.corrections.fit import (
    BFLOAT16_PASS,
    PASSES_FOR_TUNING,
    PASSES_PER_TRIAL,
    Work,
)
from selfhealing.plugins.feedback.design import corrects, is_short, steers
from selfhealing.plugins.feedback.distillation import COSTLY, PASSES_PER_SAMPLE, affordable_samples
from selfhealing.plugins.feedback.law import FeedbackLaw
from selfhealing.plugins.trainers.erm import STEP_PASSES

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
_LEAST_SHARE = 0.25
"""For a costly model, the steps that run it take fewer samples, but at least this share."""
_FEWEST_HELD = 1000
"""On fewer, chance alone takes most of the default allowance, and the dead band stays wide."""
_HELD_FOR_CORRECTIONS = 500
"""Corrections alone act on few clean pictures, so more would only take time and memory."""
_MOST_CONTROLLED, _TRIALS = 0.2, 1.3
"""The share of the held-out samples that are run under control, and the number of whole trials
that the one on disturbances and the one on faults that look clean come to."""
_FEWEST = 100
"""However short the time is, no step takes fewer samples than this."""
_SIDE_SHARE = 0.2
"""With `minutes`, the steps beside training may take this share of the time, or twice that
with shifted inputs."""
_REHEARSED_SAMPLES, _REHEARSED_SECONDS = 32, 0.15
"""The rehearsal takes a training batch, or as many samples as pass in this time."""
_BFLOAT16_SPEED = 1.8
"""A costly model trains about this many times faster in bfloat16."""
_USUAL_VALUES, _PATCH_VALUES = 3 * 224**2, 3 * 48**2
"""The values in a usual photograph, and in a patch of one."""
_FOR_POLICIES, _AFFORDABLE_FACTOR = (300, 540), 2.4
"""The policies' photographs follow the samples that the model affords, within these limits."""
_EXAMPLES, _MOST_ROUNDS = 3000, 10
"""Disturbed photographs to cut patches from, and the most that are made of each clean one. Larger
ones are fewer, to bound time and memory."""
_PATCHES_OF_EACH = 30
"""Without bfloat16 there are fewer of these, and fewer photographs for the policies."""
_WITH_MINUTES = 10
"""The clock then ends the corrections' training, unless they have taken this many times as long."""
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
    watching: float
    """Measuring the errors at every site, which takes no pass if all of them are inputs."""
    correcting: float
    """Applying the corrections that a usual damaged picture gets, which is half of all."""

    @classmethod
    def rehearsed(cls, fitting: Fitting, sites: Sequence[Site]) -> "Speeds":
        if "speeds" not in fitting.measured:
            fitting.measured["speeds"] = cls._rehearsed(fitting, sites)
        return cast(Speeds, fitting.measured["speeds"])

    @classmethod
    def _rehearsed(cls, fitting: Fitting, sites: Sequence[Site]) -> "Speeds":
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
            stepping = _seconds(step) / count + plain if steers(fitting.settings) else plain
            correcting = 0.0
            if isinstance(law, FeedbackLaw) and law.chain is not None:
                for policy in law.chain.policies:  # which don't act until they are trained
                    policy.register_forward_hook(lambda _, __, strength: torch.ones_like(strength))
                correcting = (
                    _seconds(lambda: law.corrected(fitting.rollout(sites, trained))) / count / 2
                )
            if _affordable(fitting) < COSTLY and can_lower_precision(*placement(fitting.model)):
                stepping /= _BFLOAT16_SPEED
            watching = measuring if all(site.is_input for site in sites) else controlled
            step_seconds = stepping + disturbance
            return cls(
                plain,
                controlled,
                measuring,
                disturbance,
                step_seconds,
                len(sites),
                watching,
                correcting,
            )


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
    corrections: Work
    scored: int | None = None
    """If there is no time to run the model on every held-out sample, how many it is run on."""

    @classmethod
    def usual(cls, fitting: Fitting, most_training: float = inf) -> "Effort":
        """Return the effort that suits the data and the cost of the model."""
        count = fitting.data.count()
        training = round((fitting.training_passes() or 0) / PASSES_PER_SAMPLE) or count
        training = round(min(training, most_training))
        detection = max(_FOR_DETECTION, int(_DETECTION_SHARE * training))
        tried = max(_TRIED, _TRIED_VALUES // values_per_sample(fitting.data.example))
        shifted = min(_MOST_SHIFTED, len(fitting.data.shifted or ()))
        share = min(1.0, max(_LEAST_SHARE, _affordable(fitting) / COSTLY))
        tried = _share_of(min(tried, samples.MOST_COPIES * count // 2), share)
        return cls(
            training=training,
            held=max(_FEWEST_HELD, int(share * MOST_HELD))
            if steers(fitting.settings)
            else _HELD_FOR_CORRECTIONS,
            statistics=_share_of(min(count, _FOR_STATISTICS), share),
            detection=_share_of(min(count, detection), share),
            dead_band=min(_MOST_FOR_DEAD_BAND, max(detection, int(_DEAD_BAND_SHARE * training))),
            tried=tried,
            shifted=_share_of(shifted, share),
            refining=min(_MOST_REFINING, int(_REFINING_SHARE * training)) if shifted else 0,
            corrections=_corrections_work(fitting),
        )

    @classmethod
    def closed_form(cls, statistics: int, dead_band: int, shifted: int) -> "Effort":
        """Return the effort of a fit that trains nothing through the model."""
        return cls(0, 0, statistics, 0, dead_band, 0, shifted, 0, Work())

    @classmethod
    def in_time(cls, fitting: Fitting, speeds: Speeds) -> "Effort":
        """Return the effort for what is left of `minutes`."""
        most_training = max(_FEWEST, fitting.seconds_left() / speeds.step)
        effort = cls.usual(fitting, most_training if steers(fitting.settings) else inf)
        is_alone = not steers(fitting.settings) and not effort.shifted
        if is_alone and is_short(fitting):
            effort = replace(effort, scored=_FEWEST // 2)
        seconds = effort.seconds_before(speeds) + effort.seconds_after(speeds, held=0)
        allowed = (2 if effort.shifted else 1) * _SIDE_SHARE * fitting.seconds_left()
        return effort.scaled(min(1.0, allowed / seconds))

    def scaled(self, share: float) -> "Effort":
        """Return the effort with this share of the samples for each step after holding out."""
        steps = ("statistics", "detection", "dead_band", "tried", "shifted", "refining")
        counts: dict[str, Any] = {step: _share_of(getattr(self, step), share) for step in steps}
        return replace(self, **counts)

    @property
    def kept(self) -> int:
        """The most distinct samples that the fit has a use for."""
        return max(self.training, self.statistics, self.detection) + self.held

    def seconds_before(self, speeds: Speeds) -> float:
        return self.statistics * speeds.watching

    def seconds_after(self, speeds: Speeds, held: int) -> float:
        """Return the time of the steps after training, with `held` samples held out."""
        on_held_out = held * (
            _MOST_CONTROLLED * speeds.controlled + speeds.measuring + speeds.watching
        )
        detection = self.detection * (2 * speeds.watching + speeds.disturbance)
        dead_band = self.dead_band * (2 * speeds.disturbance + 3 * speeds.measuring)
        tried = _TRIALS * self.tried
        if self.scored is not None:
            on_held_out, tried = held * (speeds.measuring + speeds.watching), self.tried
        trials = tried * (speeds.plain + speeds.controlled + speeds.disturbance)
        usual = on_held_out + detection + dead_band + trials + _NETWORK_SECONDS
        if not self.shifted:
            return usual
        maps = (_CLOSED_FORMS * speeds.sites * self.shifted + held) * speeds.controlled
        return usual + maps + 2 * self.refining * speeds.step + (dead_band + _NETWORK_SECONDS) / 2


def expected_seconds(fitting: Fitting, sites: Sequence[Site]) -> float:
    """Return the time of the whole fit, if `minutes` doesn't cut it short."""
    speeds = Speeds.rehearsed(fitting, sites)
    effort = Effort.usual(fitting)
    kept = min(fitting.data.count(), effort.kept)
    held = min(effort.held, kept // 3)
    labelling = kept if samples.needs_own_labels(fitting) else 0
    before = (labelling + held) * speeds.plain + effort.seconds_before(speeds)
    if kept // 2 < fitting.settings.allowance(ALLOWANCE).fewest_samples:
        return before  # nothing will be trained
    training = effort.training * speeds.step if steers(fitting.settings) else 0.0
    if corrects(fitting.settings):
        training += _corrections_seconds(fitting, effort.corrections, speeds)
    return before + training + effort.seconds_after(speeds, held)


def training_seconds_left(fitting: Fitting, seconds_after: float | None) -> float:
    """Return what training may still take of `minutes`, or infinity."""
    if not (minutes := fitting.settings.minutes):
        return inf
    with reserving(60 * minutes - fitting.seconds_left() + (seconds_after or 0)):
        return training_seconds(minutes)


def _corrections_work(fitting: Fitting) -> Work:
    """Return the work of a few CPU minutes, or more than `minutes` is likely to leave time for."""
    if not corrects(fitting.settings):
        return Work()
    size = max(1, values_per_sample(fitting.data.example) / _USUAL_VALUES)
    most = _MOST_ROUNDS * fitting.data.count()
    speed = 1 if can_lower_precision(*placement(fitting.model)) else 1 / _BFLOAT16_SPEED**1.5
    affordable = max(_FOR_POLICIES[0], speed * _AFFORDABLE_FACTOR * _affordable(fitting) * size)
    for_policies = min(most, ceil(min(_FOR_POLICIES[1], affordable) / size))
    examples = min(most, max(for_policies, ceil(_EXAMPLES / size**0.5)))
    epochs = speed * _PATCHES_OF_EACH * (_WITH_MINUTES if fitting.settings.minutes else 1)
    return Work(for_policies, examples, ceil(epochs))


def _corrections_seconds(fitting: Fitting, work: Work, speeds: Speeds) -> float:
    drawing = work.examples * 2 * (speeds.disturbance + speeds.measuring)
    patch = min(1, _PATCH_VALUES / values_per_sample(fitting.data.example))
    training = STEP_PASSES * speeds.correcting * patch * work.epochs * work.examples
    scoring = work.for_policies * (PASSES_PER_TRIAL + PASSES_FOR_TUNING) * speeds.plain
    faster = BFLOAT16_PASS if can_lower_precision(*placement(fitting.model)) else 1
    return drawing + 4 * work.for_policies * speeds.correcting + faster * (training + scoring)


def _share_of(count: int, share: float) -> int:
    return max(min(count, _FEWEST), int(share * count))


def _affordable(fitting: Fitting) -> int:
    if "affordable" not in fitting.measured:
        with seeded(fitting.seed):  # the model may draw numbers
            count = affordable_samples(fitting.plain_model(), fitting.data.preview())
        fitting.measured["affordable"] = count
    return cast(int, fitting.measured["affordable"])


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
