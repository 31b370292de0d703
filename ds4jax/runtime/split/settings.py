"""Choosing the devices for a `layer_split`."""

import collections
import itertools
import operator

import jax

from converters import Ds4jaxError

_order = operator.attrgetter("process_index", "id")


def _named(starts: tuple[int, ...] | None) -> str:
    return f"layer_split {','.join(map(str, starts or ['auto']))}"


def choose_devices(starts: tuple[int, ...] | None, first: jax.Device) -> list[jax.Device]:
    """Of the kind of this process's `first`, in order. Every process gets one before any gets a second."""
    if starts == ():
        return [first]
    by_process = collections.defaultdict(list)
    for device in sorted(first.client.devices(), key=_order):
        by_process[device.process_index].append(device)
    devices = [device for rank in itertools.zip_longest(*by_process.values()) for device in rank if device]
    count = len(devices) if starts is None else len(starts) + 1
    if count < len(by_process):
        raise Ds4jaxError(f"{_named(starts)} makes {count} parts, but each of {len(by_process)} processes needs one")
    return sorted(devices[:count], key=_order)


def checked_devices(devices: list[jax.Device], starts: tuple[int, ...] | None, layers: int) -> list[jax.Device]:
    """Once the model is open. Leaves out those for which it has no layer."""
    if starts and starts[-1] >= layers:
        raise Ds4jaxError(f"{_named(starts)} is past the model's last layer, which is {layers - 1}")
    if starts and len(starts) >= len(devices):
        found = f"{len(devices)} {devices[0].platform.upper()} device{'s' * (len(devices) > 1)}"
        raise Ds4jaxError(f"{_named(starts)} makes {len(starts) + 1} parts, but JAX finds only {found}")
    if len(devices) > layers and devices[0].process_index != devices[-1].process_index:
        raise Ds4jaxError(f"{_named(starts)} finds {len(devices)} devices for only {layers} layers: give the layers")
    return devices[:layers]
