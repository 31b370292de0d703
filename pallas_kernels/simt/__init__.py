"""Thread-level programming inside a Mosaic GPU kernel.

Decoding 2-bit weights needs gathers, byte permutes and a fixed place for every value, which Pallas's array
operations do not give. So a kernel here is written for one of its block's 128 threads, on `Registers`. Each
primitive is one PTX instruction of Ampere or later, with a NumPy twin for the interpreter.
"""

from pallas_kernels.simt.arithmetic import (
    byte_signs,
    dot_bytes,
    fma_pairs,
    half_to_float,
    masked_xor,
    pack_pair,
    permute_bytes,
    popcount,
    reciprocal,
    sigmoid,
    square_root,
    unpack_pairs,
    unsigned_minimum,
)
from pallas_kernels.simt.collective import (
    block_reduce,
    block_scan,
    block_sum,
    mma,
    transpose_tiles,
    warp_max,
    warp_reduce,
)
from pallas_kernels.simt.jobs import Job, run
from pallas_kernels.simt.launch import HOPPER, generation, interpret, kernel, portable, shared
from pallas_kernels.simt.memory import (
    await_copies,
    barrier,
    copy_async,
    increment,
    load,
    load_tiles,
    order_loads,
    prefetch,
    store,
    word_at,
)
from pallas_kernels.simt.panels import PANEL, mma_shared, panel_column
from pallas_kernels.simt.registers import (
    THREADS,
    WARPS,
    Operand,
    Registers,
    Thread,
    apply,
    full,
    maximum,
    minimum,
    stack,
    thread,
    where,
)
