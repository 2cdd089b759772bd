"""Puts arrays and programs on the devices of all hosts. This is the one place that calls pmap."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"

_tracing = threading.Lock()  # A thread that waits for this then finds the step already traced.


class DeviceGroup:
    """Devices that each take a part of every batch. Their processes must make the same calls."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        mesh = Mesh(self.devices, AXIS)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec(AXIS))

    def __len__(self) -> int:
        return len(self.devices)

    @property
    def local_device(self) -> Any:
        """The first of the devices on this host."""
        return next(x for x in self.devices if x.process_index == jax.process_index())

    def copy_to_each(self, tree: Any) -> Any:
        """Returns new copies of some arrays on each device, which a program may overwrite."""
        return jax.tree.map(functools.partial(_from_host, self._replicated), tree)

    def share_with_each(self, tree: Any) -> Any:
        """Like `copy_to_each`, but arrays on a device need not pass through the host."""
        if self._replicated.is_fully_addressable:
            return jax.device_put(tree, self._replicated)
        return self.copy_to_each(tree)

    def by_device(self, batches: Any) -> Any:
        """Reshapes arrays from `[batches, examples, ...]` to `[devices, batches, rows, ...]`."""

        def split(x: np.ndarray) -> np.ndarray:
            return x.reshape(len(x), len(self), -1, *x.shape[2:]).swapaxes(0, 1)

        return jax.tree.map(split, batches)

    def deal(self, batches: Any) -> Any:
        """Sends each device its rows of some batches. A host sends only to its own devices."""
        return jax.tree.map(functools.partial(_from_host, self._sharded), self.by_device(batches))

    def lower(
        self,
        program: Callable[..., Any],
        in_axes: Sequence[int | None],
        args: Any,
        donate_argnums: int | tuple[int, ...] = (),
    ) -> Any:
        """Lowers a program under pmap. Its results must be the same on all devices.

        pmap is lowered for this host's shard of each array. The program takes global arrays.
        """
        hosts = len({device.process_index for device in self.devices})

        def share(axis: int | None, x: Any) -> np.ndarray:
            shape = x.shape if axis is None else (x.shape[0] // hosts, *x.shape[1:])
            return np.broadcast_to(np.zeros((), x.dtype), shape)

        shares = [
            jax.tree.map(functools.partial(share, axis), tree)
            for axis, tree in zip(in_axes, args, strict=True)
        ]
        with _tracing:
            lowered = jax.pmap(
                program,
                AXIS,
                in_axes=tuple(in_axes),
                out_axes=None,
                devices=self.devices,
                donate_argnums=donate_argnums,
            ).lower(*shares)
        # pmap's cache would keep the program and its compiled code for ever, and JAX has no public
        # way to drop one entry.
        with contextlib.suppress(KeyError, AttributeError):
            sys.modules["jax._src.pmap"]._cached_shard_map.evict_function(program)
        return lowered


def _from_host(sharding: NamedSharding, x: Any) -> Any:
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)
