"""The supervised training loop. Every trainer supplies its batches and its step to this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_map_only

from selfhealing._internal.progress.checkpoints import Checkpoint, active_checkpoints
from selfhealing._internal.progress.display import progress_bar
from selfhealing._internal.torch.state import random_state, seeded, set_random_state
from selfhealing.api.errors import InputError

SAVE_SECONDS = 240.0
"""The most time between checkpoints in a long epoch, so that a kill loses under five minutes."""
SNAPSHOT_SPACING = 50
"""Between two copies of its state in memory, training runs this many times as long as a copy
takes. So they cost 2% of the time, and Ctrl-C loses no more than that stretch."""


class TrainingLoop:
    """Runs epochs of steps, shows their progress, and saves and resumes where it is asked to.

    A resumed loop gives the weights of an unbroken one, since a checkpoint holds the epoch's
    batches and the random generators besides the weights and the optimiser.
    """

    label = "Training"
    remedy = "lower learning_rate"
    """What to tell the user if the loss stops being finite."""

    def __init__(self, model: nn.Module, optimiser: optim.Optimizer, epochs: int) -> None:
        self.model, self.optimiser, self.epochs = model, optimiser, epochs
        self.epoch = self.steps_done = 0
        """The epochs that are over, and the steps of the present one."""
        self.batches: list[Tensor] = []
        self.loss_sum = torch.zeros(())
        self._snapshot: dict[str, Any] | None = None
        """A copy of the state that is newer than the checkpoint on disk, if there is one."""
        self._next_snapshot = 0.0

    def draw_batches(self) -> list[Tensor]:
        """Begin an epoch, and return the rows of each of its steps."""
        raise NotImplementedError

    def step(self, rows: Tensor) -> Tensor:
        """Update the weights from `rows`, and return the loss."""
        raise NotImplementedError

    def identity(self) -> tuple[Any, Any]:
        """Return the options and data that define this work, and the model's first outputs."""
        raise NotImplementedError

    def finish_epoch(self) -> None:
        """Do what is due after an epoch's last step. The default is nothing."""

    def continues(self) -> bool:
        """Return whether to begin another epoch."""
        return self.epoch < self.epochs

    def cut_short(self) -> bool:
        """Return whether to stop in the middle of an epoch."""
        return False

    def planned_steps(self) -> int:
        """Return the number of steps that the whole of training is expected to take."""
        return max(self.epochs, self.epoch + 1) * len(self.batches)

    def state_dict(self) -> dict[str, Any]:
        """Return all that changes during training."""
        return {"model": self.model.state_dict(), "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"], strict=False)
        self.optimiser.load_state_dict(state["optimiser"])

    @property
    def done(self) -> float:
        """The share of the planned epochs that is over in the middle of this step."""
        return (self.epoch + (self.steps_done + 0.5) / len(self.batches)) / self.epochs

    def run(self) -> None:
        """Train the model in place, and leave it in eval mode."""
        checkpoint = self._resume()
        with (
            self._saved_on_ctrl_c(checkpoint),
            torch.enable_grad(),
            progress_bar(self.label) as bar,
        ):
            while self.batches or self.continues():
                self.batches = self.batches or self.draw_batches()
                earlier_steps = self.epoch * len(self.batches)
                if bar.total is None:  # an earlier process's steps say nothing about the rate
                    bar.n = bar.last_print_n = bar.initial = earlier_steps + self.steps_done
                for steps_done in self._run_steps(checkpoint):
                    bar.total = self.planned_steps()
                    redrawn = bar.update(earlier_steps + steps_done - bar.n)
                    if redrawn or steps_done == 1:  # reading the loss is slow
                        bar.set_postfix_str(self._progress_text(), refresh=False)
                self._check(self.loss_sum)
                self.finish_epoch()
                self.epoch, self.steps_done, self.batches = self.epoch + 1, 0, []
                self.loss_sum = torch.zeros(())
                self._save(checkpoint)
        self.model.eval().zero_grad()

    def _run_steps(self, checkpoint: Checkpoint | None) -> Iterator[int]:
        """Run the rest of the epoch, and yield the number of its steps that are done after each."""
        self.model.train()
        saved_at = monotonic()
        for rows in self.batches[self.steps_done :]:
            self.loss_sum = self.loss_sum + self.step(rows).detach().float()
            self.steps_done += 1
            if monotonic() - saved_at > SAVE_SECONDS:
                self._check(self.loss_sum)
                self._save(checkpoint)
                saved_at = monotonic()
            elif checkpoint is not None and monotonic() >= self._next_snapshot:
                self._take_snapshot()
            yield self.steps_done
            if self.cut_short():
                return

    def _check(self, loss: Tensor) -> None:
        """Refuse to go on if the loss is not finite."""
        if not loss.isfinite():
            raise InputError(f"training diverged in epoch {self.epoch + 1}: {self.remedy}")

    def _progress_text(self) -> str:
        loss = f", loss {float(self.loss_sum) / self.steps_done:.4g}" if self.steps_done else ""
        planned = ceil(self.planned_steps() / len(self.batches)) if self.batches else self.epochs
        return f"epoch {self.epoch + 1} of {max(planned, self.epoch + 1)}{loss}"

    def _save(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            checkpoint.save(self._whole_state())
            self._snapshot = None

    def _whole_state(self) -> dict[str, Any]:
        """Return `state_dict`, with the position in the epoch and the random generators' states."""
        rows = torch.cat(self.batches) if self.batches else torch.zeros(0)
        sizes = [len(batch) for batch in self.batches]
        position = [self.epoch, self.steps_done, self.loss_sum, rows, sizes]
        return {**self.state_dict(), "position": position, "random": random_state()}

    def _take_snapshot(self) -> None:
        """Copy the state between two steps, since Ctrl-C may come when a step is half done."""
        started = monotonic()
        if self.loss_sum.isfinite():
            self._snapshot = tree_map_only(Tensor, _cpu_copy, self._whole_state())
        self._next_snapshot = monotonic() + SNAPSHOT_SPACING * (monotonic() - started)

    @contextmanager
    def _saved_on_ctrl_c(self, checkpoint: Checkpoint | None) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if checkpoint is not None and self._snapshot is not None:
                checkpoint.save(self._snapshot)
            raise

    def _resume(self) -> Checkpoint | None:
        """Open this work's checkpoint, if checkpoints are on, and load any state that it holds."""
        checkpoints = active_checkpoints.get()
        if checkpoints is None:
            return None
        generator = torch.get_rng_state()
        with seeded(0):  # reading data may draw numbers, which must not change the training
            work, first_outputs = self.identity()
            checkpoint = checkpoints.open(self.model, (work, generator), first_outputs)
        state = checkpoint.load()
        if state is not None:
            self.epoch, self.steps_done, self.loss_sum, rows, sizes = state["position"]
            self.batches = list(rows.split(sizes)) if sizes else []
            self.load_state_dict(state)
            set_random_state(state["random"])
        return checkpoint


def _cpu_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
