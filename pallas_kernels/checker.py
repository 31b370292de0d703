"""Comparing kernels with their references, inside a running program.

Under `checking(Checker())`, each operation that is traced also runs its reference on the same operands, and tells the
host how far apart the two are for each token. The program goes on with the kernel's result.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Bool, Float32

from pallas_kernels import fallback, platform_of, turned_off
from pallas_kernels.contracts import CONTRACTS
from pallas_kernels.contracts.errors import KERNEL_NOT_FINITE, NEITHER_FINITE
from pallas_kernels.matmul import Partial
from pallas_kernels.quant import QuantMatrix
from pallas_kernels.rows import Int8Rows

# As shares of a token's largest value. Two roundings of one result to bfloat16 can be 0.8% apart. The worst that the
# interpreter shows is 1.3% in bfloat16, for Q4_K experts, and 4e-7 in float32; a card's exp and log add about 2e-5.
BFLOAT16_TOLERANCE, FLOAT32_TOLERANCE = 0.03, 1e-4
CPU_TOLERANCE = 0.005  # its kernels round inputs for the K types, and with VNNI for IQ2 and IQ3 too
IN_FLOAT32 = (
    "route_by_score", "route_by_softmax", "route_by_token", "top_rows", "place", "fetch", "fetch_ahead", "store_rows",
    "locate", "await_answers", "pick_guesses", "submit_job", "collect_job",
)  # fmt: skip


class Fault(NamedTuple):
    operation: str
    shapes: str
    tolerance: float
    compared: bool  # or else it ran on its reference
    errors: Float32[np.ndarray, " tokens"]

    @property
    def wrong(self) -> Bool[np.ndarray, " tokens"]:
        return self.errors > self.tolerance

    def describe(self, among: Bool[np.ndarray, " tokens"] | bool = True) -> str:
        if (worst := self.errors[self.wrong & among].max()) < KERNEL_NOT_FINITE:
            what = f"differs from its reference by {100 * worst:.3g}%, where {100 * self.tolerance:g}% is allowed"
        elif worst < NEITHER_FINITE:
            what = "is not finite, but its reference is"
        else:
            what = "is not finite" + ", nor is its reference" * self.compared + ": suspect its weights or inputs"
        return f"{self.operation} {what}; operands: {self.shapes}"


def _shapes(operands: dict[str, Any]) -> str:
    def text(x: Any) -> str:
        if isinstance(x, QuantMatrix):
            return f"{x.format.name}[{x.rows},{x.columns}]"
        return f"[{','.join(map(str, x.shape))}]"

    def is_whole(x: Any) -> bool:
        return isinstance(x, Partial | QuantMatrix | Int8Rows)

    leaves = {name: jax.tree.leaves(value, is_whole) for name, value in operands.items()}
    return ", ".join(f"{name} {''.join(map(text, own))}" for name, own in leaves.items() if own)


class Checker:
    def __init__(self) -> None:
        self.worst: dict[str, float] = {}  # for each kernel that was compared, its largest error within the tolerance
        self._faults: list[Fault] = []

    def __call__(self, kernel: str, run: Callable[..., Any], operands: dict[str, Any], options: dict[str, Any]) -> Any:
        name, result = run.__name__, run(**operands, **options)
        compared = kernel not in turned_off(options["backend"]) and kernel not in fallback.failed
        reference = functools.partial(run, **options | {"backend": "reference"}) if compared else None
        errors = CONTRACTS[name](reference, result, **operands)
        # Checks that XLA put off would keep all their operands in memory.
        result, errors = lax.optimization_barrier((result, errors))
        rounding = CPU_TOLERANCE if platform_of(options["backend"]) == "cpu" else BFLOAT16_TOLERANCE
        tolerance = FLOAT32_TOLERANCE if name in IN_FLOAT32 else rounding
        about = f"{kernel} ({name})", _shapes(operands), tolerance, compared
        jax.debug.callback(
            lambda errors: self._note(kernel, Fault(*about, np.array(errors, ndmin=1))), errors, ordered=True
        )
        return result

    def _note(self, kernel: str, fault: Fault) -> None:
        if fault.compared:
            self.worst[kernel] = float(fault.errors.max(where=~fault.wrong, initial=self.worst.get(kernel, 0)))
        if fault.wrong.any():
            self._faults.append(fault)

    def take_faults(self) -> list[Fault]:
        """Of all that this thread has started since the last call, in the order of the operations."""
        jax.effects_barrier()
        faults, self._faults = self._faults, []
        return faults
