"""Detects writes to the arrays that `backward` reads, by comparing them with a snapshot.

The snapshot of a PyTorch tensor is its version counter. NumPy arrays, CuPy arrays and PyTorch's
inference tensors have none, so their snapshot holds the bits of some elements: every element of a
small array, and of a larger one a pseudo-random element from each of several equal intervals.
GPU samples stay on the device, so only the comparison synchronizes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from threading import get_ident
from typing import NamedTuple

import numpy as np

from primkey.primitives.arrays import NUMPY_BACKEND, Array, ArrayBackend, Device

MAX_FULL_BYTES = 1 << 16
ELEMENTS_PER_SAMPLE = 1024
MIN_SAMPLES, MAX_SAMPLES = 64, 4096
_HASH_MULTIPLIER, _HASH_SHIFT = 2654435761, 7
_MAX_CACHED_INDICES = 256


class ChangeDetector(ABC):
    """Detects writes to a list of arrays."""

    @abstractmethod
    def take_snapshot(self, arrays: Sequence[Array]) -> list[object]: ...

    @abstractmethod
    def find_changes(self, snapshot: list[object], arrays: Sequence[Array]) -> Sequence[bool]:
        """Return whether each of `arrays` differs from `snapshot`. It may be empty if none does."""


def create_detector(array_backend: ArrayBackend, device: Device) -> ChangeDetector:
    """Return a detector for arrays of `array_backend` on `device`."""
    if array_backend is NUMPY_BACKEND:
        return _NumPyDetector()
    return _DeviceDetector(array_backend, device)


def compute_sample_indices(element_count: int, make_range: Callable[[int], Array]) -> Array:
    """Return the row-major indices of the sampled elements of a large array.

    `make_range(n)` returns the int64 array [0, n). The indices are on its device.
    """
    sample_count = min(max(element_count // ELEMENTS_PER_SAMPLE, MIN_SAMPLES), MAX_SAMPLES)
    interval = element_count // sample_count
    i = make_range(sample_count)
    return i * interval + (i * i * _HASH_MULTIPLIER >> _HASH_SHIFT) % interval


class _NumPyDetector(ChangeDetector):
    def take_snapshot(self, arrays: Sequence[Array]) -> list[object]:
        return [
            # `ndarray.take` would first copy a non-contiguous array.
            array[_get_numpy_indices(array.shape)].tobytes()
            if array.nbytes > MAX_FULL_BYTES
            else (array if array.ndim < 3 else array.ravel("K")).tobytes()
            for array in arrays
        ]

    def find_changes(self, snapshot: list[object], arrays: Sequence[Array]) -> Sequence[bool]:
        if (current := self.take_snapshot(arrays)) == snapshot:
            return ()
        return [before != after for before, after in zip(snapshot, current, strict=True)]


@lru_cache(_MAX_CACHED_INDICES)
def _get_numpy_indices(shape: tuple[int, ...]) -> tuple[Array, ...]:
    return np.unravel_index(compute_sample_indices(prod(shape), np.arange), shape)


class _Samples(NamedTuple):
    """The `bits` of an array's samples, on its device. They are None if it cannot be read."""

    shape: tuple[int, ...]
    bits: Array | None


class _DeviceDetector(ChangeDetector):
    """For PyTorch and CuPy. A snapshot has a version number or `_Samples` for each array."""

    def __init__(self, array_backend: ArrayBackend, device: Device) -> None:
        self._backend = array_backend
        self._device = device
        self._get_versions = array_backend.get_versions or (lambda arrays: [None] * len(arrays))

    def take_snapshot(self, arrays: Sequence[Array]) -> list[object]:
        versions = self._get_versions(arrays)
        if None not in versions:
            return versions  # type: ignore[return-value]
        with self._backend.select_device(self._device):
            return [
                self._take_samples(array) if version is None else version
                for array, version in zip(arrays, versions, strict=True)
            ]

    def find_changes(self, snapshot: list[object], arrays: Sequence[Array]) -> Sequence[bool]:
        versions = self._get_versions(arrays)
        if None not in versions:
            return () if versions == snapshot else [*map(self._is_changed, snapshot, versions)]
        with self._backend.select_device(self._device):
            if self._is_capturing():  # reading the samples would synchronize
                return [
                    type(before) is int and before != after
                    for before, after in zip(snapshot, versions, strict=True)
                ]
            return [*map(self._is_changed, snapshot, self.take_snapshot(arrays))]

    def _is_changed(self, before: object, after: object) -> bool:
        if not (isinstance(before, _Samples) and isinstance(after, _Samples)):
            return before != after
        if before.shape != after.shape or before.bits is None or after.bits is None:
            return False  # the backward pass reports why the array cannot be read
        return self._backend.download_bytes(before.bits) != self._backend.download_bytes(after.bits)

    def _is_capturing(self) -> bool:
        return self._device is not None and self._backend.is_capturing()

    def _take_samples(self, array: Array) -> _Samples:
        indices = None
        if array.nbytes > MAX_FULL_BYTES:
            # A graph computes its own indices: a capture runs no kernel, and cached indices could
            # be freed before a replay.
            compute = (
                _get_device_indices.__wrapped__ if self._is_capturing() else _get_device_indices
            )
            stream = (
                None if self._device is None else self._backend.get_current_stream(self._device)
            )
            indices = compute(self._backend, self._device, prod(array.shape), stream, get_ident())
        return _Samples(tuple(array.shape), self._backend.gather_bits(array, indices))


@lru_cache(_MAX_CACHED_INDICES)
def _get_device_indices(
    array_backend: ArrayBackend, device: Device, element_count: int, stream: int | None, thread: int
) -> Array:
    """Return indices that are valid in the order of `stream`.

    `thread` tells apart the per-thread default streams, which all have one handle.
    """
    return compute_sample_indices(
        element_count, lambda size: array_backend.make_range(size, device)
    )
