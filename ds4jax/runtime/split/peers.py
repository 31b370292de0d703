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
from ds4jax.messages import error_text
from ds4jax.options import ClusterOptions
from ds4jax.runtime import programs
from ds4jax.runtime.faults import ProcessLost, StateLost, is_fatal

_ACROSS = PartitionSpec("process")
PIECE_BYTES = 1 << 10, 1 << 16, 1 << 22  # few sizes, so few programs

_gather = functools.partial(lax.all_gather, axis_name="process", tiled=True)
_pass_on = functools.partial(lax.ppermute, axis_name="process", perm=[(0, 1)])
_add = functools.partial(lax.psum, axis_name="process")


class _Agreed(Ds4jaxError):
    """Every process is raising it."""


class _AgreedStateLost(_Agreed, StateLost):
    pass


_ERRORS = None, _Agreed, _AgreedStateLost, ProcessLost  # that a process's word may stand for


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
        try:
            return np.asarray(_collective(_gather, jax.device_put(own[None], self.home), self._homes))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ProcessLost(f"the other processes cannot be reached: {error_text(error)}") from error

    def gather_bytes(self, data: bytes = b"", error: type[Ds4jaxError] | None = None) -> list[bytes]:
        """Every process's, in order. If one of them gives an `error`, all raise that, with its data as the text."""
        if self.alone:
            return [data]
        kinds, sizes = self._rows(np.array([_ERRORS.index(error), len(data)], np.int32)).T.tolist()
        width = next((width for width in PIECE_BYTES if width >= max(sizes)), PIECE_BYTES[-1])
        pieces = (data[start : start + width].ljust(width) for start in range(0, max(sizes), width))
        rows = [self._rows(np.frombuffer(piece, np.uint8)) for piece in pieces]
        words = [b"".join(row[process].data for row in rows)[:size] for process, size in enumerate(sizes)]
        for process, kind in enumerate(kinds):
            if error := _ERRORS[kind]:
                raise error(f"in process {process}: {words[process].decode()}")
        return words

    def gather(self, value: Any) -> list[Any]:
        """Likewise, for what MessagePack can hold."""
        return [msgspec.msgpack.decode(data) for data in self.gather_bytes(msgspec.msgpack.encode(value))]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """What fails in one process fails in all, and in the same way."""
        try:
            yield
        except Exception as error:
            if self.alone or isinstance(error, _Agreed | ProcessLost):
                raise
            kind = _AgreedStateLost if isinstance(error, StateLost) else ProcessLost if is_fatal(error) else _Agreed
            text = str(error) if isinstance(error, Ds4jaxError) else f"{type(error).__name__}: {error}"
            self.gather_bytes(text.encode(errors="replace"), kind)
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
