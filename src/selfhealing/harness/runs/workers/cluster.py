"""Computing shards on Dask workers, which need share no folder with this process.

Attack shards, sweeps, retention's seeds and requirements' trainers go to the workers. A robustness
run's training and fitting stay in the first process. Workers need the same versions of selfhealing
and torch, and share no folder: each gets a model once, along with your local code. Losing a worker
loses nothing. On your own cluster, set `distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_`
to null in Dask's configuration, since its default about halves a CPU worker's rate.

Results are those of the serial run. Another number of threads or another processor can change
torch's rounding, as it would without workers; set `OMP_NUM_THREADS` alike to rule that out.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import extra
from selfhealing.harness.core.storage import Record

_PATIENCE = 60
"""Seconds to wait for a scheduler, and then for its first worker."""


class Cluster:
    """The store's `Workers`. Each shard is written here as soon as it comes back."""

    def __init__(self, client: Any) -> None:
        from distributed import as_completed

        from selfhealing.harness.runs.workers.serialization import Packer

        self._client, self._packer = client, Packer(self._shared)
        self._finished = as_completed(loop=client.loop)
        self._paths: dict[Any, Path] = {}

    @property
    def count(self) -> int:
        return max(1, len(self._client.nthreads()))

    def start(self, compute: Callable[[], Record], path: Path) -> None:
        from selfhealing.harness.runs.workers.serialization import unpack_and_run

        if path not in self._paths.values():
            future = self._client.submit(unpack_and_run, *self._packer.pack(compute), pure=False)
            self._paths[future] = path
            self._finished.add(future)

    def wait(self, path: Path) -> None:
        from distributed import KilledWorker

        while path in self._paths.values():
            future = next(self._finished)
            if future.cancelled() or isinstance(future.exception(), KilledWorker):
                raise InputError(
                    "the scheduler was lost, or a shard kept killing its workers, as a lack of "
                    "memory does: finished work is kept, and the same command resumes"
                )
            future.result().write(self._paths.pop(future))

    def _shared(self, content: bytes) -> Any:
        """As a task, not scattered data, so that the scheduler can send it again after a loss."""
        return self._client.submit(bytes, content, key=f"shared-{uuid4().hex}")


@contextmanager
def connected(
    workers: int | None, scheduler: str | None, device: str = "cpu"
) -> Iterator[Cluster | None]:
    """A cluster of `workers` local processes, the one at `scheduler`, or none."""
    if workers is None and scheduler is None:
        yield None
        return
    if workers is not None and scheduler is not None:
        raise InputError("give --workers or --scheduler, not both")
    if find_spec("distributed") is None:
        raise InputError(f"--workers and --scheduler need Dask: {extra('dask')}")
    import dask
    from distributed import Client

    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_settings(workers or 1)))
        try:
            address = scheduler or stack.enter_context(_local(workers or 1, device))
            client = stack.enter_context(Client(address, timeout=_PATIENCE, set_as_default=False))
            client.wait_for_workers(workers or 1, timeout=_PATIENCE)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"no workers answer at {scheduler or 'localhost'}: {brief(error)}"
            ) from None
        yield Cluster(client)


def _settings(workers: int) -> dict[str, Any]:
    """Local workers share our threads, unless the user's environment sets their number.

    This replaces Dask's own variables. Its `MALLOC_TRIM_THRESHOLD_` makes malloc map fresh pages
    for every large tensor, which takes longer than the arithmetic on them.
    """
    share = max(1, torch.get_num_threads() // workers)
    threads = os.environ.get("OMP_NUM_THREADS") or share
    return {
        "distributed.admin.large-graph-warning-threshold": "1TB",
        "distributed.worker.profile.enabled": False,
        "distributed.nanny.pre-spawn-environ": {
            f"{library}_NUM_THREADS": threads for library in ("OMP", "MKL", "OPENBLAS")
        },
    }


def _gpus(device: str) -> list[str]:
    """The GPUs to deal out to local workers. A device with a number, such as cuda:1, is shared."""
    if device != "cuda":
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))


def _local(workers: int, device: str) -> Any:
    from distributed import LocalCluster

    gpus = cycle(_gpus(device))

    base: Any = LocalCluster

    class OneGPUEach(base):  # type: ignore[misc]
        def new_worker_spec(self) -> Any:
            specs = super().new_worker_spec()
            for name, gpu in zip(specs, gpus, strict=False):
                options = {**specs[name]["options"], "env": {"CUDA_VISIBLE_DEVICES": gpu}}
                specs[name] = {**specs[name], "options": options}
            return specs

    cluster = OneGPUEach(
        n_workers=0,  # only workers that are added later go through `new_worker_spec`
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=None,
        silence_logs=logging.CRITICAL,
    )
    cluster.scale(workers)
    return cluster
