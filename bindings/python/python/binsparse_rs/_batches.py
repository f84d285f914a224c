"""Minibatches of a tensor's rows, made ahead of their use."""

import operator
import secrets
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core, _export, _to_torch
from ._cuda import index_of
from ._errors import RequestError

if TYPE_CHECKING:
    from ._tensor import Tensor

Batch = tuple[Any, NDArray[np.int64]]

AHEAD = 2
"""The batches that are made while the caller uses one."""
EPOCH_STEP = 0x9E3779B97F4A7C15
"""Far enough that no epoch of one seed is an epoch of a seed near it."""


class BatchOptions(NamedTuple):
    """What the core needs for one epoch."""

    size: int
    seed: int | None
    rank: int
    world_size: int
    buffer: int | None

    @classmethod
    def of(
        cls,
        size: int,
        shuffle: bool,
        seed: int | None,
        place: tuple[int | None, int | None],
        buffer: int | None,
    ) -> "BatchOptions":
        size, rank, world_size = map(operator.index, (size, *_place(*place)))
        buffer = None if buffer is None else operator.index(buffer)
        if min(size, rank, world_size, buffer or 0) < 0:
            raise RequestError("`size`, `rank`, `world_size` and `buffer` cannot be negative")
        if seed is not None and not shuffle:
            raise RequestError("a `seed` has no effect without `shuffle=True`")
        if shuffle and seed is None:
            if world_size > 1:
                raise RequestError("to share out the rows, all ranks need the same `seed`")
            seed = secrets.randbits(64)
        seed = None if seed is None else operator.index(seed) % 2**64
        return cls(size, seed, rank, world_size, buffer)


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is not None and world_size is not None:
        return rank, world_size
    if rank is not None or world_size is not None:
        raise RequestError("give both `rank` and `world_size`, or neither")
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class Batches:
    """What `Tensor.batches` gives. Each loop over it is the next epoch, with another shuffle."""

    def __init__(
        self, tensor: "Tensor", options: BatchOptions, device: object, sparse: bool
    ) -> None:
        if sparse not in (False, True, None):
            raise RequestError(f"`sparse` is True or False here, and not {sparse!r}")
        if device is not None and not _to_torch.is_cpu(device):
            # Each thread has a current device of its own.
            device = f"cuda:{index_of(device)}"
        # Unlike its handle, the tensor can be pickled for another process.
        self._tensor, self._options, self._device, self._sparse = tensor, options, device, sparse
        self._len = len(tensor._handle.batches(options))
        self.epoch = 0
        """The number of the next epoch. Set it to go on from a checkpoint."""

    def __len__(self) -> int:
        return self._len

    def __iter__(self) -> Iterator[Batch]:
        options, epoch = self._options, operator.index(self.epoch)
        if options.seed is not None:
            options = options._replace(seed=(options.seed + epoch * EPOCH_STEP) % 2**64)
        self.epoch = epoch + 1
        return self._made_ahead(self._tensor._handle.batches(options))

    def _made_ahead(self, epoch: _core.BatchesHandle) -> Iterator[Batch]:
        thread = ThreadPoolExecutor(1)
        try:
            ahead = deque(thread.submit(self._next, epoch) for _ in range(AHEAD))
            while (batch := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(self._next, epoch))
                yield batch
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    def _next(self, epoch: _core.BatchesHandle) -> Batch | None:
        if (batch := epoch.next()) is None:
            return None
        handle, rows = batch
        format = "csr" if len(handle.shape) == 2 else "coo"
        if self._device is not None:
            return _to_torch.to_torch(handle, self._device, self._sparse and format), rows
        if self._sparse:
            return _export.to_scipy(handle, format, True), rows
        return _export.dense_bits(_export.as_values(handle)), rows
