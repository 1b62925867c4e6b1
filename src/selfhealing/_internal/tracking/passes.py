"""Passes that end at the last site, and the pass of a second model in step with the first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Thread

import torch
from torch import Tensor

from selfhealing.api.control import Rollout, Site, Steer

_BATCH_VALUES = 2**25
"""A batch's largest state has about this many values, which bounds the memory of a fit."""
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 256


class _Ended(Exception):
    """Leaves a pass whose other states aren't needed."""


def samples_in_a_pass(sites: Sequence[Site], values: int = _BATCH_VALUES) -> int:
    """Return the size of a batch whose largest state has about this many `values`."""
    return max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, values // max(site.size for site in sites)))


def run_to_last_site(rollout: Rollout, steer: Steer, sites: int) -> None:
    """Skip the layers after the last site, where a language model makes its largest tensor."""

    def steered(index: int, state: Tensor) -> Tensor:
        state = steer(index, state)
        if index == sites - 1:
            raise _Ended
        return state

    with suppress(_Ended):
        rollout(steered)


@contextmanager
def states_in_turn(rollout: Rollout) -> Iterator[Callable[[], Tensor]]:
    """Yield a function that runs the model on to its next site, and returns the state there.

    The pass waits in a thread of its own, so only one site's state is held at a time.
    """
    goes_on: SimpleQueue[bool] = SimpleQueue()
    results: SimpleQueue[Tensor | BaseException] = SimpleQueue()

    def wait_at(_index: int, state: Tensor) -> Tensor:
        results.put(state)
        if not goes_on.get():
            raise _Ended
        return state

    def run() -> None:
        try:
            if goes_on.get():
                with torch.no_grad():
                    rollout(wait_at)
        except BaseException as error:  # the caller's thread raises it, if it is still asking
            results.put(error)

    def next_state() -> Tensor:
        goes_on.put(True)
        if isinstance(result := results.get(), BaseException):
            raise result
        return result

    (thread := Thread(target=run, daemon=True)).start()
    try:
        yield next_state
    finally:
        goes_on.put(False)
        thread.join()
