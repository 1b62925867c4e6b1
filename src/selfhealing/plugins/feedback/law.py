"""Feedback on each sample's own statistics: the default way of healing.

At each site t, the error eₜ says how far the sample's statistics lie from those of clean data. A
small network reads it, with what it read at the site before, and sets the control of the state x:

    hₜ = silu(A eₜ + B hₜ₋₁)          (shift, scale, gains) = C hₜ
    x  ← m + exp(scale) (x − m) + σ (shift + Up (gains · Down (x − m)/σ))

Here m is the sample's mean over the positions, and σ the features' clean deviation. At a picture
or a signal itself, the gains act on its frequency bands and on a two-layer convolution instead.
C starts at zero, so an unfitted controller changes nothing. No sample affects another.

A picture may first pass the corrections of `corrections/chain.py`, which the same errors drive.

The control has a dead band. While a sample's errors at the model's inputs are like those of clean
data, no site acts on it, and the model gives its own answer, bit for bit.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.control import (
    CorrectingLaw,
    DeadBandLaw,
    Law,
    Rollout,
    Site,
    System,
    input_grid,
    leave_alone,
    on_grid,
)
from selfhealing.api.correction import Corrected, Correction
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.plugins.feedback.alignment import Alignment, Shift
from selfhealing.plugins.feedback.corrections.chain import Chain, on_rows
from selfhealing.plugins.feedback.detector import DeadBand, Detector
from selfhealing.plugins.feedback.statistics import (
    CleanStatistics,
    Measured,
    band_count,
    frequency_bands,
    is_picture,
)

_GAIN = 0.3
"""Scales C, so that one learning rate suits it and the other weights."""
_MOST_LOG_SCALE = 3.0
"""A site scales its state by at most e³, about 20, so that a wild error can't overflow."""
_MOST_FOLDED = 64
"""Up to this many features, one matrix for each sample is quicker than its factors."""


class Feedback(Plugin):
    """A learned map from each site's error to a shift, a scale and a linear correction."""

    embedding: ClassVar[str] = "statistics"
    hidden: PositiveInt = 32
    """The size of h."""
    rank: PositiveInt = 16
    """Gains of the linear correction at each site, and channels of the input's convolution."""
    corrections: tuple[Annotated[Correction, Built("correction")], ...] | None = None
    """What may be done to a picture before the model sees it, in order. The default is `despeckle`,
    `levels` and `network` from 32 pixels a side, and all five of the built-in ones from 128."""
    steering: bool | None = None
    """Whether the learned map acts at the sites. The default leaves it out from 128 pixels, where
    it adds little to the corrections, unless you give `sites` or options of its training."""
    shift: Shift | None = None
    """How the inputs of a lasting shift are repaired. Fitting sets it, and you can't."""

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        if self.shift is not None:
            raise InputError("feedback finds its own `shift`: give shifted inputs instead")
        return lambda projections: FeedbackLaw(projections, self)

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        with torch.random.fork_rng([]):
            law = FeedbackLaw(projections, self)
            if "alignment.edge" in tensors:
                sites = [cast(Site, clean.site) for clean in projections]
                law.alignment = Alignment(sites, law.dead_band.sizes, self.shift or Shift())
                for index, site_map in enumerate(law.alignment.maps):
                    site_map.register_buffer(
                        "mixing", tensors.get(f"alignment.maps.{index}.mixing")
                    )
                law.alignment.to(law.dead_band.edge)
        law.detector.calibration = tensors["detector.calibration"]
        # Format 1 has no dead band, and a new law's is empty, so such a law acts on every sample.
        law.load_state_dict(tensors, strict=False)
        return law


class FeedbackLaw(DeadBandLaw, CorrectingLaw):
    """The equations above. Its projections are each site's clean statistics."""

    def __init__(self, projections: Sequence[Any], options: Feedback) -> None:
        if not all(isinstance(clean, CleanStatistics) for clean in projections):
            raise InputError("the feedback controller takes the statistics embedding")
        super().__init__(projections)
        self.controls = nn.ModuleList(
            _OnGrid(clean, options) if band_count(clean.site) else _OnFeatures(clean, options)
            for clean in (() if options.steering is False else projections)
        )
        self.chain = _chain(projections, options.corrections) if options.corrections else None
        self.detector = Detector([len(clean.centre) for clean in projections])
        inputs = [clean for clean in projections if clean.site.is_input]
        self.dead_band = DeadBand([len(clean.centre) for clean in inputs or projections[:1]])
        self.alignment: Alignment | None = None
        """What `shifted` adds."""
        self.to(projections[0].mean.dtype)

    def forward(self, rollout: Rollout) -> Any:
        this_pass = _Pass(self, rollout, every_error=False)
        return rollout(leave_alone if this_pass.idle else this_pass.steer)

    def with_errors(self, rollout: Rollout) -> tuple[Any, Tensor]:
        this_pass = _Pass(self, rollout, every_error=True)
        return rollout(this_pass.steer), torch.cat([*this_pass.errors.values()], 1)

    def first_errors(self, rollout: Rollout) -> Tensor:
        if rollout.show_inputs is None:
            return self.with_errors(rollout)[1][:, : self.dead_band.sizes[0]]
        return torch.cat([*_Pass(self, rollout, every_error=False).errors.values()], 1)

    @property
    def corrections(self) -> list[str]:
        return [] if self.chain is None else list(self.chain.names)

    def corrected(self, rollout: Rollout) -> Corrected:
        assert rollout.show_inputs is not None
        this_pass, results = _Pass(self, rollout, every_error=False), []
        correct = partial(
            this_pass.corrections, errors=this_pass.errors[0], rows=this_pass.controlled
        )
        rollout.show_inputs(lambda _, state: results.append(correct(state)))
        return results[0]

    def picture_errors(self, pictures: Tensor) -> Tensor:
        """Return the errors of pictures in the form that the corrections see."""
        assert self.chain is not None
        clean: Any = self.projections[0]
        with on_grid(tuple(pictures.shape[2:])):
            error: Tensor = clean.measured(self.chain.state(pictures)).error
        return error


def _chain(projections: Sequence[CleanStatistics], corrections: Sequence[Correction]) -> Chain:
    first, *others = projections
    if not is_picture(first.site) or any(clean.site.is_input for clean in others):
        raise InputError("corrections are for a model whose one input is a picture, and a site")
    return Chain(corrections, first.site.features, len(first.centre))


class _Pass:
    """The law's state during one pass of the model."""

    def __init__(self, law: FeedbackLaw, rollout: Rollout, every_error: bool) -> None:
        self.law, self.every_error = law, every_error
        self.errors: dict[int, Tensor] = {}
        self.hidden: Tensor | None = None
        self.controlled: Tensor | None = None
        """Which samples lie outside the dead band. None if all do."""
        self.feeds_back = True
        """Whether any does."""
        self.aligned: Tensor | None = None
        """Which samples are taken for shifted ones, as (batch, 1, 1). None if none is."""
        self.idle = False
        """Whether no sample is controlled or aligned."""
        self._at_inputs: dict[int, Measured] = {}
        if rollout.show_inputs is not None:  # all of them are measured before any is steered
            rollout.show_inputs(self._measure_input)
            self._apply_dead_band(torch.cat([*self.errors.values()], 1))

    def steer(self, index: int, state: Tensor) -> Tensor:
        acts_here = index == 0 or len(self.law.controls) > 0
        if (self.idle or (not acts_here and self.aligned is None)) and not self.every_error:
            return state
        with without_autocast(state.device):
            state = state.to(torch.promote_types(state.dtype, self._clean(index).mean.dtype))
            measured = self._at_inputs.get(index)
            if measured is None and (index == 0 or self.every_error):
                measured = self._measured(index, state)
            if index == 0:
                self.hidden = None
                if not self._at_inputs:
                    self._apply_dead_band(self.errors[0])
            if self.feeds_back and acts_here:
                state = self._on_controlled_samples(index, state, measured)
            return self._aligned(index, state)

    def corrections(self, state: Tensor, errors: Tensor, rows: Tensor | None = None) -> Corrected:
        """Apply the corrections to the pictures at the input, or to some `rows` of them."""
        chain, values = self.law.chain, self._values(0, state)
        assert chain is not None
        pictures = chain.pictures(values, input_grid(self._clean(0).site))
        rows = pictures.new_ones(pictures.shape[0], dtype=torch.bool) if rows is None else rows
        with without_autocast(state.device):
            after, changes = chain(pictures, errors, rows, self.law.picture_errors)
        return Corrected(pictures, after, chain.names, changes)

    def _aligned(self, index: int, state: Tensor) -> Tensor:
        if self.aligned is None or self.law.alignment is None:
            return state
        repaired = state
        if index == 0:
            repaired = self.law.alignment.repaired_input(state, self.errors[0], self.aligned)
        return cast(Tensor, self.law.alignment.maps[index](repaired)).where(self.aligned, state)

    def _on_controlled_samples(
        self, index: int, state: Tensor, measured: Measured | None
    ) -> Tensor:
        """Feed back on the samples outside the dead band, and spend no work on the others."""

        def fed_back(some: Tensor) -> list[Tensor]:
            known = measured if some is state else None
            return [self._fed_back(index, self._values(index, some), known).to(some.dtype)]

        if self.controlled is None:
            return fed_back(state)[0]
        return on_rows(self.controlled, fed_back, [state])[0]

    def _fed_back(self, index: int, state: Tensor, measured: Measured | None) -> Tensor:
        chain, clean = self.law.chain, self._clean(index)
        if index == 0 and chain is not None:
            errors = (measured or clean.measured(state)).error
            # Steering then acts on what the corrections have left, which it measures afresh.
            state, measured = chain.state(self.corrections(state, errors).after), None
        if not len(self.law.controls):
            return state
        return self._controlled_state(index, state, measured or clean.measured(state))

    def _clean(self, index: int) -> CleanStatistics:
        return cast(CleanStatistics, self.law.projections[index])

    def _values(self, index: int, state: Tensor) -> Tensor:
        return state.to(self._clean(index).mean.dtype)

    def _measured(self, index: int, state: Tensor) -> Measured:
        measured = self._clean(index).measured(self._values(index, state))
        self.errors[index] = measured.error
        return measured

    def _measure_input(self, index: int, state: Tensor) -> None:
        with without_autocast(state.device):
            self._at_inputs[index] = self._measured(index, state)

    def _apply_dead_band(self, errors: Tensor) -> None:
        band, alignment = self.law.dead_band, self.law.alignment
        is_traced = torch.compiler.is_compiling()
        with without_autocast(errors.device):
            oddness = band(errors)
            aligned = None if alignment is None else alignment(errors)
        # An error that overflowed says nothing about which control would help.
        controlled = (oddness > band.edge) & oddness.isfinite()
        if aligned is not None and (is_traced or aligned.any()):
            self.aligned = aligned[:, None, None]
            controlled = controlled & ~aligned
        if is_traced or not controlled.all():
            self.controlled = controlled
        self.feeds_back = is_traced or bool(controlled.any())
        self.idle = not self.feeds_back and self.aligned is None

    def _controlled_state(self, index: int, state: Tensor, measured: Measured) -> Tensor:
        control: Any = self.law.controls[index]
        read = control.read(measured.error)
        recalled = 0 if self.hidden is None else control.recall(self.hidden)
        self.hidden = functional.silu(read + recalled)
        shift, scale, gains = (_GAIN * control.out(self.hidden)[:, None]).split(control.sizes, 2)
        scale = scale.clamp(-_MOST_LOG_SCALE, _MOST_LOG_SCALE).exp()
        steered: Tensor = control(
            state, measured, self.law.projections[index].std, shift, scale, gains
        )
        return steered


class _Control(nn.Module):
    """One site's weights: A is `read`, B is `recall` and C is `out`."""

    def __init__(self, clean: CleanStatistics, hidden: int, gains: int) -> None:
        super().__init__()
        self.sizes = [clean.site.features, clean.site.features, gains]
        self.read = nn.Linear(len(clean.centre), hidden)
        self.recall = nn.Linear(hidden, hidden, bias=False)
        self.out = nn.Linear(hidden, sum(self.sizes))
        for weight in self.out.parameters():
            nn.init.zeros_(weight)


class _OnFeatures(_Control):
    """The control inside the model, whose gains act on a few directions of the features."""

    def __init__(self, clean: CleanStatistics, options: Feedback) -> None:
        size = clean.site.features
        super().__init__(clean, options.hidden, rank := min(options.rank, size))
        self.positions = clean.site.positions
        self.down = nn.Parameter(torch.randn(size, rank) / size**0.5)
        self.up = nn.Parameter(torch.randn(rank, size) / size**0.5)

    def forward(
        self,
        x: Tensor,
        measured: Measured,
        std: Tensor,
        shift: Tensor,
        scale: Tensor,
        gains: Tensor,
    ) -> Tensor:
        down, up, mean = self.down / std[:, None], self.up * std, measured.mean
        few_positions = self.positions < len(std)  # as in fitting, so that a graph has one form
        if len(std) > _MOST_FOLDED or few_positions:
            centred = x - mean
            return torch.addcmul(mean + std * shift, centred, scale) + (centred @ down * gains) @ up
        matrix = (down * gains) @ up + scale * torch.eye(len(std), dtype=x.dtype, device=x.device)
        offset = mean + std * shift - mean @ matrix
        if x.stride(2) != 1:  # the model's own layout has the positions last, and needs no copy
            return torch.bmm(matrix.mT, x.mT).add_(offset.mT).mT
        return torch.bmm(x, matrix).add_(offset)


class _OnGrid(_Control):
    """The control at a picture or a signal, whose gains act on its bands and on a convolution."""

    def __init__(self, clean: CleanStatistics, options: Feedback) -> None:
        site, width = clean.site, options.rank
        self.site = site
        self.parts = [band_count(site) * site.features, width, width, width]
        super().__init__(clean, options.hidden, sum(self.parts))
        convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(site.grid) - 1]
        self.first = convolution(site.features, width, 3, padding=1)
        self.second = convolution(width, site.features, 3, padding=1, bias=False)

    def forward(
        self,
        x: Tensor,
        measured: Measured,
        std: Tensor,
        shift: Tensor,
        scale: Tensor,
        gains: Tensor,
    ) -> Tensor:
        bands = frequency_bands(self.site, x / std) if measured.bands is None else measured.bands
        grid = bands.shape[3:]
        by_band, stretch, bias, weight = (
            part.view(-1, part.shape[2], *[1] * len(grid)) for part in gains.split(self.parts, 2)
        )
        centred = ((x - measured.mean) / std).contiguous()
        hidden = self.first(centred.unflatten(1, grid).movedim(-1, 1))
        change = self.second(torch.addcmul(bias, hidden, 1 + stretch).relu_() * weight)
        bands = bands * by_band.unflatten(1, (-1, len(std)))
        change = (change + 2 * bands.sum(1)).flatten(2).mT
        return torch.addcmul(measured.mean, std, shift + scale * (centred + change))
