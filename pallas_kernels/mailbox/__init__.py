"""A loop on the device talks to the host through pinned memory, so that it needs no callback.

Steps count from 0. A negative one leaves the mailbox alone, and then what it receives is undefined.
"""

from jaxtyping import Array, Bool, Int32

from pallas_kernels import Backend
from pallas_kernels.mailbox import gpu, layout, reference
from pallas_kernels.operation import operation


@operation("width")
def post(
    address: Int32[Array, "2"], step: Int32[Array, ""], report: Int32[Array, " words"], *, width: int, backend: Backend
) -> Int32[Array, ""]:
    """Writes a step's report, and then raises `POSTED` to `step + 1`. Returns that: only using it keeps the write."""
    if report.size > width:
        raise ValueError(f"mailbox: a report of {report.size} words does not fit a row of {width}")
    return (gpu if backend == "gpu" else reference).post(address, step, report, width)


@operation("count", "width")
def receive(
    address: Int32[Array, "2"],
    step: Int32[Array, ""],
    waits: Bool[Array, ""],
    after: Array,
    *,
    count: int,
    width: int,
    backend: Backend,
) -> tuple[Int32[Array, "count width"], Bool[Array, ""], Int32[Array, ""]]:
    """Once `after` has been computed: returns the first masks, whether they came in time, and `LIMIT`.

    If it `waits`, it first waits for `READY` to pass `step`, for `PATIENCE_SECONDS` at most. If not, the masks are
    undefined.
    """
    if count > layout.MAX_MASKS:
        raise ValueError(f"mailbox: {count} masks do not fit {layout.MAX_MASKS} rows")
    wanted = (step + 1) * waits
    masks, ready, limit = (gpu if backend == "gpu" else reference).receive(address, step, wanted, after, count, width)
    return masks, ready >= wanted, limit
