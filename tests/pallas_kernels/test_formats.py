import jax
import numpy as np
import pytest

from pallas_kernels.quant import FORMATS, decode

gguf = pytest.importorskip("gguf")

ROWS = 7
FLOAT16_FIELDS = {"F16": [0], "Q8_0": [0], "Q2_K": [40, 41], "Q4_K": [0, 1], "IQ2_XXS": [0]}  # in two-byte units


def random_rows(format, blocks):
    """Any bits, but for infinities and NaNs."""
    raw = np.random.default_rng(blocks).integers(0, 256, (ROWS, blocks, format.block_bytes), np.uint8)
    halves = raw.view(np.uint16)
    for index in FLOAT16_FIELDS.get(format.name, []):
        halves[..., index][halves[..., index] & 0x7C00 == 0x7C00] ^= 0x4000
    if format.name in ("F32", "BF16"):
        halves[..., -1][halves[..., -1] & 0x7F80 == 0x7F80] ^= 0x4000
    return raw.reshape(ROWS, -1)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("blocks", [1, 3, 64])
@pytest.mark.parametrize("name", FORMATS)
def test_decoding_gives_the_bits_that_gguf_gives(name, blocks, jitted):
    format = FORMATS[name]
    raw = random_rows(format, blocks)
    expected = raw.view(np.int32) if name == "I32" else gguf.dequantize(raw, gguf.GGMLQuantizationType[name])

    run = jax.jit(decode, static_argnums=(1, 2)) if jitted else decode
    actual = np.asarray(run(jax.device_put(format.pack(raw)), format, blocks * format.block_values))

    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("name", FORMATS)
def test_block_sizes_are_those_of_gguf(name):
    format = FORMATS[name]
    assert (format.block_values, format.block_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("name", FORMATS)
def test_packing_into_a_used_buffer_clears_the_padding(name):
    format = FORMATS[name]
    raw = random_rows(format, 3)
    out = np.full((ROWS, format.row_words(3 * format.block_values)), -1, np.int32)

    assert format.pack(raw, out) is out
    np.testing.assert_array_equal(out, format.pack(raw))
    assert not out.view(np.uint8)[:, raw.shape[1] :].any()
