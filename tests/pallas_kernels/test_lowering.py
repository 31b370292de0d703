"""Kernels at Flash's shapes, lowered for each family of cards. `benchmarks.compile_kernels` goes on to machine code."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import pytest
from jax.experimental.mosaic.gpu import core as mosaic
from jax.extend import backend

from benchmarks.cases import every_case
from pallas_kernels.simt.launch import launcher
from tests.kernel_cases import slow

PLAIN_PRODUCTS = ("compressors", "hyper F16", "caches")  # in prefill these need no kernel
REPEATS = (  # in decode and in prefill, these have nothing that another case lacks
    ("sparse update bfloat16", "sparse attention late bfloat16"),
    ("sparse update", "sparse attention early", "sparse attention late int8", "store rows", "stage blocks"),
)
CASES = {
    f"{case.name}, {tokens} tokens": case
    for tokens in (1, 19_968)
    for case in every_case(tokens)
    if tokens == 1 or not case.name.startswith(PLAIN_PRODUCTS)
    if not case.name.startswith(REPEATS[tokens > 1])
}
# The most rows that decode takes, as eight sequences with three drafts each.
IN_A_BATCH = "query|router and|experts IQ2_XXS|ratio 4 int8|attention int8|scores|after a write|route beside|delta net"
IN_A_BATCH += "|sparse.*int8|place|job|store rows|stage blocks|mailbox"
CASES |= {f"{case.name}, 8 x 4": case for case in every_case(4, batch=8) if re.search(IN_A_BATCH, case.name)}
# The other cases repeat these kernels, with other shapes and formats.
IN_DECODE = "experts IQ2_XXS|route by|ratio 4 int8|attention int8|scores int8|top of 8192|hyper-connection|place|fetch"
IN_DECODE += "|locate|job|sparse|after a write|route beside|delta net|store rows|stage blocks|mailbox"
IN_PREFILL = "experts IQ2_XXS|after a write|delta net|sparse attention"
EACH_KERNEL = [name for name in CASES if re.search(f"query.*tokens|({IN_DECODE}).*, 1 t|({IN_PREFILL}).*, 19968", name)]

# Instructions that every card from sm_80 on has, without their types and the sizes of their vectors.
FROM_AMPERE = {
    "abs", "bar.sync", "cp.async.cg.shared.global", "cp.async.wait_all", "cvt", "cvt.rn", "div", "dp4a",
    "ex2.approx.ftz", "mma.sync.aligned.m16n8k32.row.col",
    "fma.rn", "ld.global.nc.L1::no_allocate.L2::128B", "ld.global.nc.L2::128B", "ld.shared", "lg2.approx.ftz", "lop3",
    "mad.wide", "max.NaN", "min.NaN", "mma.sync.aligned.m16n8k16.row.col", "mov", "movmatrix.sync.aligned.m8n8.trans",
    "popc", "prmt", "rcp.approx.ftz", "red.shared.add", "redux.sync.max", "rsqrt.approx", "setp.ne", "shfl.sync.bfly",
    "sqrt.approx", "st.global", "st.shared", "ld.global.L2::128B",
    "add", "bra", "fence.acq_rel.sys", "ld.acquire.sys.global", "ld.volatile.global", "setp.lt", "setp.lt.and",
    "st.volatile.global", "sub", "ldmatrix.sync.aligned.m8n8.x4.shared",
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared", "min",
}  # fmt: skip
# What Mosaic adds to a kernel's start from sm_90 on. Blackwell has these too.
FROM_HOPPER = {"fence.mbarrier_init.release.cluster", "nvvm.elect.sync", "nvvm.shfl.sync"}
ONLY_HOPPER = {
    "fence.proxy.async.shared::cta", "wgmma.fence.sync.aligned", "wgmma.commit_group.sync.aligned", "shr", "bra.uni",
    "wgmma.wait_group.sync.aligned", *(f"wgmma.mma_async.sync.aligned.m64n{size}k16" for size in range(16, 129, 16)),
}  # fmt: skip
PORTABLE_DIALECTS = {"arith", "builtin", "func", "gpu", "llvm", "memref", "scf", "vector"}
SHARED_BYTES = 99 * 1024  # for a block, on sm_86, sm_89 and sm_120

traces = jax.make_user_context(None)  # keeps them apart, since JAX's caches do not know of the card


def instructions(module):
    operations = set(re.findall(r'^\s*(?:%[^=]*= )?"?([a-z_]+\.[\w.]+)', module, re.MULTILINE))
    assembly = ";".join(set(re.findall(r'llvm.inline_asm[^"]*"([^"]*)"', module)))
    opcodes = re.findall(r"(?:^|;|@p)[\s{}]*(?:\w+: )?([a-z][\w.:]*)", assembly)
    untyped = {re.sub(r"\.(v[24]|[bsuf](8|16|32|64)|bf16|bf16x2)\b", "", opcode) for opcode in opcodes}
    return untyped | {name for name in operations if name.split(".")[0] not in PORTABLE_DIALECTS}


def check(monkeypatch, case, major, minor):
    """Mosaic lowers for the default device, and for sm_90 if that is no GPU."""
    card, modules, hook = SimpleNamespace(compute_capability=f"{major}.{minor}"), [], "_run_serde_pass"
    serialise = getattr(mosaic, hook)
    monkeypatch.setattr(backend, "get_default_device", lambda: card)
    monkeypatch.setattr(mosaic, hook, lambda x, **named: modules.append(str(x)) or serialise(x, **named))

    kernels = []  # unless an earlier trace is found
    token = launcher.set(lambda kernel, *operands: kernels.append(kernel) or kernel.in_pallas(*operands))
    try:
        traced = jax.jit(partial(case.operation, backend="gpu")).trace(*jax.eval_shape(case.operands))
    finally:
        launcher.reset(token)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()

    assert "mosaic_gpu" in text and modules
    assert text.count("output_operand_alias<") == case.in_place  # any other would be copied: the whole pool, say
    later = (FROM_HOPPER if major > 8 else set()) | (ONLY_HOPPER if major == 9 else set())
    for module in modules:
        assert f"arch_major = {major} : i32, mosaic_gpu.arch_minor = {minor} :" in module
        assert {"mov"} <= instructions(module) <= FROM_AMPERE | later
    sizes = {int(re.findall(r"dynamic_shared_memory_size %c(\d+)_", module)[0]) for module in modules}
    assert max(sizes) <= SHARED_BYTES and {kernel.shared_bytes for kernel in kernels} <= sizes


def marked(names, quick):
    return [name if re.search(quick, name) else slow(name)[0] for name in names]


@pytest.mark.parametrize("name", marked(CASES, "(query|route by score|hyper-connection|fetch|mailbox).*, 1 t"))
def test_every_case_lowers_for_the_oldest_card(monkeypatch, name):
    with traces(8):
        check(monkeypatch, CASES[name], 8, 0)


@pytest.mark.parametrize(("major", "minor"), [(8, 6), (8, 9), (9, 0), (10, 0), (12, 0)])
@pytest.mark.parametrize("name", marked(EACH_KERNEL, "mailbox post"))
def test_every_kernel_lowers_for_later_cards(monkeypatch, name, major, minor):
    with traces(major):
        check(monkeypatch, CASES[name], major, minor)
