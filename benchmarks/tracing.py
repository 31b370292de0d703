"""What a GPU ran, from JAX's profiler."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax


class Launch(NamedTuple):
    name: str
    program: str
    seconds: float


def launches(run: Callable[[], object]) -> list[Launch]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    return [
        Launch(event.name, str(dict(event.stats).get("hlo_module", "")), event.duration_ns / 1e9)
        for plane in data.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
