import contextlib
import ctypes
import platform
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import cpu_kernels
from ds4jax.memory import machine
from pallas_kernels import cpu, host
from pallas_kernels.attention import causal_attention
from pallas_kernels.cpu import compiling
from pallas_kernels.cpu.compiling import INSTRUCTIONS, TYPES, best_instructions, in_integers
from pallas_kernels.matmul import Projection, matmul, project
from pallas_kernels.moe import run_experts
from pallas_kernels.quant import FORMATS, ExpertLayout, Part, QuantMatrix
from pallas_kernels.quant.random import SCALES
from tests.kernel_cases import random_matrix, slow

ROWS, TOKENS, SPAN, BAND, BATCH = 4, 3, 1024, 128, 48  # as in spans.h, kernels.c and kernels.h
NAMES = [kind.name for kind in TYPES]
BEST = INSTRUCTIONS[best_instructions()]
RUNNABLE = [*INSTRUCTIONS][[*INSTRUCTIONS].index(best_instructions()) :]
NOT_A_NUMBER = 0x7FFF7FFF  # in every float type
TOLERANCE = 1e-5  # of the largest result: only float32's sums round
# Some types round inputs to 15 bits: 6e-5 RMS, where a block's peak is three times its RMS. Experts do so twice.
INTEGER_TOLERANCE = 3e-4


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@contextlib.contextmanager
def threads(count):
    cpu.use_threads(count)
    try:
        yield
    finally:
        cpu.use_threads(machine.cores())


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def matrix_of(name, rows, columns, seed=0):
    matrix = random_matrix(np.random.default_rng(seed), name, rows, columns)
    return QuantMatrix(np.asarray(matrix.words), matrix.format, columns)


def values_of(matrix):
    return np.asarray(jax.jit(QuantMatrix.decode)(matrix), np.float64)


def assert_near(actual, expected, *names, flags=BEST):
    tolerance = INTEGER_TOLERANCE if any(FORMATS[name] in in_integers(flags) for name in names) else TOLERANCE
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def natively(built, x, matrix):
    described = np.array(cpu.describe(Part(matrix.format, matrix.rows, matrix.columns)), np.int64)
    x, out = np.pad(x, ((0, 0), (0, -x.shape[1] % cpu.UNIT))), np.full((len(x), matrix.rows), np.nan, np.float32)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (described, matrix.words, x, out))
    built.matmul(*pointers, ctypes.c_int64(len(x)), ctypes.c_int64(1))
    return out


@pytest.fixture(scope="module", params=[RUNNABLE[0], *slow(*RUNNABLE[1:], *["16 lanes"] * ("AVX-512" not in RUNNABLE))])
def flags(request):
    """AVX-512's order of sums runs on any processor."""
    return INSTRUCTIONS.get(request.param, (*BEST, "-DLANES=16"))


@pytest.fixture(scope="module")
def built(flags):
    return compiling.load(flags)


@pytest.mark.parametrize("name", NAMES)
def test_every_type_is_decoded_exactly_and_summed_alike_for_any_batch(built, flags, name):
    columns = SPAN + max(cpu.UNIT, FORMATS[name].block_values)
    matrix, x = matrix_of(name, BAND + ROWS + 1, columns), floats(BATCH + TOKENS + 2, columns)
    values = values_of(matrix)
    # A block's peak is not rounded, so in integers only the scales are.
    slack = 3e-7 * np.abs(values).max() * (FORMATS[name] in in_integers(flags))
    np.testing.assert_allclose(natively(built, np.eye(columns, dtype=np.float32), matrix), values.T, 0, slack)
    assert_near(together := natively(built, x, matrix), x @ values.T, name, flags=flags)
    for count in (1, 2, TOKENS, TOKENS + 1, BATCH // 2 + 1, BATCH + 1):
        np.testing.assert_array_equal(natively(built, x[-count:], matrix), together[-count:])


@pytest.mark.parametrize("byte", [0x00, 0x80, 0xFF])
@pytest.mark.parametrize("format", in_integers(BEST), ids=lambda format: format.name)
def test_no_sum_of_integers_overflows_and_no_input_is_lost(built, flags, format, byte):
    raw = np.full((1, format.block_bytes), byte, np.uint8)
    if format.name == "Q6_K":
        raw[:, 192:208] = 0x80  # its largest scale
    for offset in SCALES[format.name][0]:
        raw[:, offset : offset + 2] = np.float16([2 ** -(offset % 4)]).view(np.uint8)
    matrix = QuantMatrix(format.pack(raw), format, 256)
    x = np.float32([1, -1e20, 1e-20, 0, 1, 1])[:, None].repeat(256, axis=1)
    x[4:, 77] = np.nan, np.inf
    out = natively(built, x, matrix)
    np.testing.assert_allclose(out[:4], x[:4] @ values_of(matrix).T, rtol=1e-5)
    assert np.isnan(out[4]) and (np.isnan if format in in_integers(flags) else np.isinf)(out[5])


def test_every_float16_is_read_as_it_is(built):
    halves = np.zeros((1 << 16, 8), np.uint16)
    halves[:, 0] = np.arange(1 << 16)
    out = natively(built, np.ones((1, 8), np.float32), QuantMatrix(halves.view(np.int32), FORMATS["F16"], 8))
    np.testing.assert_array_equal(out[0], halves[:, 0].view(np.float16).astype(np.float32))


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("columns", [1, 31, 33, SPAN + 3])
def test_a_row_of_floats_may_end_anywhere(built, name, columns):
    kind = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}[name]
    words = np.full((ROWS - 1, FORMATS[name].row_words(columns)), NOT_A_NUMBER, np.int32)
    words.view(kind)[:, :columns] = values = floats(ROWS - 1, columns).astype(kind)
    for x in (floats(1, columns), floats(TOKENS + 1, columns)):
        assert_near(natively(built, x, QuantMatrix(words, FORMATS[name], columns)), x @ values.astype(float).T)


@pytest.mark.parametrize("tokens", [1, BATCH + 1])
def test_groups_and_projections_match_the_reference(tokens):
    matrix, x = matrix_of("Q4_K", 2 * (BAND + 1), 256), floats(tokens, 512)
    assert_near(*(matmul(x, matrix, groups=2, backend=backend) for backend in ("cpu", "reference")), "Q4_K")
    projections = [Projection(matrix, limit=2.0), Projection(matrix_of("F16", 3, 256))]
    for both in zip(*(project(x[:, :256], projections, backend=b) for b in ("cpu", "reference")), strict=True):
        assert_near(*(product.total() for product in both), "Q4_K")


def experts_case(names, tokens, *, embed=256, hidden=256, scaled=False, limit=1.5):
    """Slot 2 is poisoned and never chosen; nor is the first token's second expert."""
    layout = ExpertLayout.of(*(FORMATS[name] for name in names), embed=embed, hidden=hidden, scaled=scaled)
    pool = np.full((4, layout.record_words), NOT_A_NUMBER, np.int32)
    for slot in (0, 1, 3):
        for seed, part in enumerate(layout.parts, 3 * slot):
            words = matrix_of(part.format.name, part.rows, part.columns, seed).words
            pool[slot, part.offset_words : part.end_words] = words.ravel()
        pool[slot, layout.scales] = np.float32([0.3 + slot, 2 - slot / 3, 1e-4 * (4 + slot), 0] * scaled).view(np.int32)
    slots = np.stack([np.full(tokens, 3), np.arange(tokens) % 2], axis=1).astype(np.int32)
    slots[0, 1] = -1
    return (floats(tokens, embed), pool, slots), {"layout": layout, "limit": limit, "experts": 4}


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        (("IQ2_XXS", "IQ2_XXS", "Q2_K"), {"hidden": 640}),  # down's rows are padded to 768
        (("NVFP4",) * 3, {"hidden": 128, "scaled": True}),
        (("BF16", "Q8_0", "F16"), {"embed": 160, "hidden": BAND + 8, "limit": np.inf}),
    ],
)
def test_experts_match_the_reference_alone_and_together(names, sizes):
    (x, pool, slots), options = experts_case(names, BATCH + 2, **sizes)
    together, expected = (np.asarray(run_experts(x, pool, slots, **options, backend=b)) for b in ("cpu", "reference"))
    assert_near(together[slots >= 0], expected[slots >= 0], *names)
    np.testing.assert_array_equal(run_experts(x[-1:], pool, slots[-1:], **options, backend="cpu"), together[-1:])


def test_the_activation_holds_for_huge_inputs_and_passes_on_nan():
    (x, pool, slots), options = experts_case(("Q8_0",) * 3, 4, limit=np.inf)
    x[1:] *= np.float32([[1e3], [np.nan], [1]])
    actual, expected = (np.asarray(run_experts(x, pool, slots, **options, backend=b)) for b in ("cpu", "reference"))
    assert np.isnan(actual[2]).all()
    for token in (1, 3):
        assert_near(actual[token], expected[token])


@pytest.mark.parametrize(("group", "width"), [(2, 64), (3, 6), (1, 80)])
def test_attention_matches_the_reference_and_reads_no_unused_row(group, width):
    """The kernel takes 64 keys and 48 queries at a time. The third sequence is empty."""
    starts, lengths, slots = np.int32([[0, 100, 0], [65, 29, 0], [3, 0, 1]])
    queries, (keys, values) = floats(3, 65, 2, group, width), floats(2, 4, 256, 2, width)
    for rows in (keys, values):
        rows[3, 65:] = rows[0, 129:] = rows[1:3] = np.nan

    def run(queries, *bounds, backend="cpu"):
        return np.asarray(causal_attention(queries, keys, values, *bounds, dtype=jnp.float32, backend=backend))

    together, real = run(queries, starts, lengths, slots), np.arange(65) < lengths[:, None]
    assert_near(together[real], run(queries, starts, lengths, slots, backend="reference")[real])
    for token in (0, 27, 28):
        alone = run(queries[1:2, token : token + 1], starts[1:2] + token, np.int32([1]), slots[1:2])
        np.testing.assert_array_equal(alone[0, 0], together[1, token])


def test_no_bit_depends_on_the_threads_or_on_other_callers():
    """Some sums are subnormal, which XLA's threads flush to zero."""
    (x, pool, slots), options = experts_case(("Q4_K", "Q4_K", "Q6_K"), BATCH + 2)
    matrix, device = matrix_of("Q8_0", 16 * BAND, 256), jax.devices("cpu")[0]
    x[3] *= 1e-38
    x = jax.device_put(x, device)

    def run(_=None):
        out = np.asarray(run_experts(x, pool, slots, **options, backend="cpu"))[slots >= 0]
        return out.tobytes() + np.asarray(matmul(x, matrix, backend="cpu")).tobytes()

    with threads(1):
        alone = run()
    for count in (2, 5):
        with threads(count), ThreadPoolExecutor(3) as callers:
            assert set(callers.map(run, range(30))) == {alone}


def test_operands_that_do_not_suit_are_refused_before_any_is_read():
    matrix = matrix_of("Q8_0", 4, 64)
    with pytest.raises(ValueError, match="matmul: words of shape"):
        matmul(floats(1, 128), QuantMatrix(matrix.words, matrix.format, 128), backend="cpu")
    (x, pool, slots), options = experts_case(("Q8_0",) * 3, 1)
    with pytest.raises(ValueError, match="run_experts: inputs of shape"):
        run_experts(x, pool[:, :-4], slots, **options, backend="cpu")


def test_the_library_is_kept_and_a_damaged_one_is_made_anew(tmp_path, monkeypatch):
    builds, real = [], compiling.load(flags := BEST)
    contents = Path(real._name).read_bytes()  # noqa: SLF001

    def compile_in(folder, _):
        builds.append(folder / "kernels.so")
        builds[-1].write_bytes(contents)
        return builds[-1]

    monkeypatch.setattr(compiling, "compile_in", compile_in)
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", str(tmp_path))
    compiling.load(flags), compiling.load(flags)
    (kept,) = (tmp_path / "cpu").iterdir()
    assert len(builds) == 1
    kept.unlink()
    kept.write_bytes(contents[:5000])
    compiling.load(flags)
    assert len(builds) == 2 and kept.read_bytes() == contents


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="it reads ELF headers")
@pytest.mark.parametrize(
    ("target", "instructions", "number"), [("x86_64", "AVX-512 VNNI", 62), ("aarch64", "portable", 183)]
)
def test_it_builds_for_other_processors(tmp_path, target, instructions, number):
    """With a target, no header of this machine is found either."""
    path = compiling.compile_in(tmp_path, (f"--target={target}-linux-gnu", *INSTRUCTIONS[instructions]))
    assert struct.unpack_from("<4s14xH", path.read_bytes()) == (b"\x7fELF", number)


def test_a_containers_quota_bounds_the_threads(tmp_path):
    unbounded = host.threads(tmp_path, tmp_path / "absent")
    for quota, count in (("max", unbounded), ("50000", 1), ("100000000", unbounded)):
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        assert host.threads(tmp_path, tmp_path / "absent") == count


def test_the_benchmark_gives_a_row_for_each_type(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["cpu_kernels", "Q2_K", "BF16", "--mib=1", "--columns=256", "--runs=1"])
    cpu_kernels.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [(row[0], len(row)) for row in rows] == [("Q2_K", 4), ("BF16", 4)]


def test_asking_for_huge_pages_leaves_zeros_and_spares_the_neighbours():
    before, zeros, after = (jnp.full(cpu.HUGE_PAGE_BYTES + 5, n, jnp.uint8).block_until_ready() for n in (1, 0, 1))
    cpu.use_huge_pages(zeros)
    assert before.all() and after.all() and not zeros.any()
