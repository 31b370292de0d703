"""A product whose second operand lies in shared memory: `wgmma` on Hopper, and `mma` on other cards.

The operand is a row of *panels*. A panel has 64 columns of every token, and each token's are swizzled.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.simt import lowering
from pallas_kernels.simt.collective import mma
from pallas_kernels.simt.launch import HOPPER, generation, interpreting
from pallas_kernels.simt.memory import load_tiles
from pallas_kernels.simt.registers import Operand, Registers, spread, thread

PANEL = 64
_STEP_TOKENS = 16  # Hopper leaves out the tokens past a multiple of this
_DESCRIPTOR = 1 << 62 | (8 * 2 * PANEL >> 4) << 32 | 1 << 16  # the swizzle of 128 bytes, and the stride of 8 tokens


def panel_column(token: Operand, column: Operand) -> Operand:
    """Where a run of eight columns lies among a token's 64."""
    return column ^ ((token & 7) << 3)


def _wgmma_text(fragments: int, groups: int, steps: int, panel_bytes: int) -> str:
    """Its operands are the sums, twice; `a`; the first panel's address; and the tokens in use."""
    sums = np.arange(4 * fragments * groups).reshape(fragments, 2, groups, 2).swapaxes(1, 2).reshape(fragments, -1)
    a = 2 * sums.size + np.arange(4 * fragments * steps).reshape(fragments, 2, steps, 2).transpose(0, 2, 3, 1)
    address, sizes = a.max() + 1, range(_STEP_TOKENS, 8 * groups + 1, _STEP_TOKENS)

    def listed(numbers: np.ndarray) -> str:
        return "{" + ",".join(f"${number}" for number in numbers.ravel()) + "}"

    lines = [
        f"{{.reg .pred p; .reg .b64 d, e; cvt.u64.u32 d, ${address}; shr.u64 d, d, 4; add.u64 d, d, {_DESCRIPTOR};"
    ]
    lines += [f"setp.lt.s32 p, ${address + 1}, {size + 1}; @p bra.uni N{size};" for size in sizes[:-1]]
    for size in reversed(sizes):
        lines.append(f"N{size}: wgmma.fence.sync.aligned;")
        for step, fragment in itertools.product(range(steps), range(fragments)):
            lines += [f"add.u64 e, d, {(step // 4 * panel_bytes + step % 4 * 32) >> 4};"] * (not fragment)
            operands = f"{listed(sums[fragment, : size // 2])}, {listed(a[fragment, step])}, e, 1, 1, 1, 0"
            lines.append(f"wgmma.mma_async.sync.aligned.m64n{size}k16.f32.bf16.bf16 {operands};")
        lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bra.uni END;")
    return " ".join([*lines, "END: }"])


def mma_shared(total: Registers, a: Registers, b_smem: jax.Ref, row: jax.Array, tokens: jax.Array) -> Registers:
    """`mma`, for `a[m, half, piece, 4]` and the panels that fill a row of `b_smem`. The block's warps all take part.

    Pair j of a member's piece meets pair `4j + member` of that piece's 32 columns. Sums past `tokens` are undefined.
    """
    (fragments, _, pieces, _), groups = a.shape, total.shape[2]
    panel = b_smem.shape[1] // (pieces // 2)
    if generation() == HOPPER and not interpreting.value:

        def build(memref: ir.Value, total: list, a: list, row: list, tokens: list) -> Any:
            integer = ir.IntegerType.get_signless(32)
            start = arith.muli(row[0], mgpu.c(2 * b_smem.shape[1], integer))
            start = arith.addi(llvm.ptrtoint(integer, mgpu.utils.memref_ptr(memref)), start)
            text = _wgmma_text(fragments, groups, 2 * pieces, 2 * panel)
            return lowering.ptx(text, [*total, *a, start, *tokens], [jnp.float32] * len(total), tied=len(total))

        inputs = [b_smem, total.value, a.value, spread((), row), spread((), tokens)]
        return Registers(lowering.emit(build, inputs, len(total.value), jnp.float32), total.shape)
    token, run = thread().id & 7, (thread().id >> 3) & 3
    for piece in range(pieces):
        place = token * PANEL + panel_column(token, 8 * run + 32 * (piece % 2))
        total = mma(
            total, a[:, :, piece], load_tiles(b_smem, row, place, piece // 2 * panel + 8 * PANEL * np.arange(groups))
        )
    return total
