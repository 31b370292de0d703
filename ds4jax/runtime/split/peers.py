"""What passes between the processes that share a model, under `jax.distributed`.

It all goes by collectives, which gloo has for CPUs and NCCL for GPUs. So every process must make the same calls.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from converters import Ds4jaxError
from ds4jax.console import say
from ds4jax.memory.machine import is_local
from ds4jax.options import ClusterOptions
from ds4jax.runtime import programs
from ds4jax.runtime.faults import StateLost

_ACROSS = PartitionSpec("process")
_DATA, _FAILED, _STATE_LOST = range(3)

_gather = functools.partial(lax.all_gather, axis_name="process", tiled=True)
_pass_on = functools.partial(lax.ppermute, axis_name="process", perm=[(0, 1)])
_add = functools.partial(lax.psum, axis_name="process")


def join(cluster: ClusterOptions) -> None:
    """Waits for the other processes, if there are any."""
    if cluster.coordinator:
        say(f"waiting for {cluster.processes} processes at {cluster.coordinator}")
        arguments = cluster.coordinator, cluster.processes, cluster.process_id
        jax.distributed.initialize(*arguments, cluster_detection_method="deactivate")


@functools.cache
def _program(function: Callable[[Array], Array], devices: tuple[jax.Device, ...]) -> tuple[Any, NamedSharding]:
    mesh = Mesh(np.array(devices), "process")
    across = jax.shard_map(function, mesh=mesh, in_specs=_ACROSS, out_specs=_ACROSS, check_vma=False)
    return programs.program(across), NamedSharding(mesh, _ACROSS)


def _collective(function: Callable[[Array], Array], own: Array, devices: Sequence[jax.Device]) -> Array:
    """On one device in each of some processes. Takes this process's operand, and returns its result."""
    program, sharding = _program(function, tuple(devices))
    whole = jax.make_array_from_single_device_arrays((len(devices) * len(own), *own.shape[1:]), sharding, [own])
    return program(whole).addressable_data(0)


class Peers:
    """A process that fails must say so, or the others would wait for it. So each exchange begins with a word from
    all, and `together` gives that word for a process that has left by an exception.
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._homes = list({device.process_index: device for device in devices}.values())  # each process's last
        self.alone = len(self._homes) <= 1

    @property
    def home(self) -> jax.Device:
        """Where this process has the logits."""
        return next(filter(is_local, self._homes))

    def _rows(self, own: np.ndarray) -> np.ndarray:
        return np.asarray(_collective(_gather, jax.device_put(own[None], self.home), self._homes))

    def _exchange(self, kind: int, data: bytes) -> list[tuple[int, bytes]]:
        kinds, sizes = self._rows(np.array([kind, len(data)], np.int32)).T.tolist()
        if not any(sizes):
            return [(kind, b"") for kind in kinds]
        width = max(1024, 1 << (max(sizes) - 1).bit_length())  # few sizes, so few programs
        rows = self._rows(np.frombuffer(data.ljust(width), np.uint8))
        return [(kind, row[:size].tobytes()) for kind, size, row in zip(kinds, sizes, rows, strict=True)]

    def gather_bytes(self, data: bytes = b"") -> list[bytes]:
        """Every process's, in order. Raises if one of them has failed."""
        words = [(_DATA, data)] if self.alone else self._exchange(_DATA, data)
        if error := _first_error(words):
            raise error
        return [data for _, data in words]

    def gather(self, value: Any) -> list[Any]:
        """Likewise, for what MessagePack can hold."""
        return [msgspec.msgpack.decode(data) for data in self.gather_bytes(msgspec.msgpack.encode(value))]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """What fails in one process fails in all, and in the same way."""
        try:
            yield
        except Exception as error:
            if self.alone or isinstance(error, _Agreed):
                raise
            kind = _STATE_LOST if isinstance(error, StateLost) else _FAILED
            text = str(error) if isinstance(error, Ds4jaxError) else f"{type(error).__name__}: {error}"
            raise _first_error(self._exchange(kind, text.encode(errors="replace"))) or error from error
        self.gather_bytes()

    def hand(self, arrays: Any, like: Any, source: jax.Device, target: jax.Device) -> Any:
        """Moves a pytree of these shapes. It is None in a process that does not have it, before and after."""
        if source.process_index == target.process_index:
            return jax.device_put(arrays, target) if is_local(target) else None
        if is_local(target):
            arrays = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=target), like)
        self.gather_bytes()
        moved = jax.tree.map(lambda x: _collective(_pass_on, x, (source, target)), arrays)
        return moved if is_local(target) else None

    def spread(self, array: Any, shape: tuple[int, ...]) -> Array:
        """Gives every process the float32 array that the last has, and that is None in the others."""
        if self.alone:
            return array
        own = jnp.zeros(shape, jnp.float32, device=self.home) if array is None else array
        self.gather_bytes()
        return _collective(_add, own, self._homes)


class _Agreed(Ds4jaxError):
    """Every process is raising it."""


class _AgreedStateLost(_Agreed, StateLost):
    pass


def _first_error(words: list[tuple[int, bytes]]) -> _Agreed | None:
    for process, (kind, text) in enumerate(words):
        if kind != _DATA:
            return (_AgreedStateLost if kind == _STATE_LOST else _Agreed)(f"in process {process}: {text.decode()}")
    return None
