"""Compiling the C sources with the `ziglang` package, and keeping the result beside JAX's programs."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from pallas_kernels import kept
from pallas_kernels.quant.decode import codebook
from pallas_kernels.quant.formats import FORMATS, I32, Format

TYPES = tuple(format for format in FORMATS.values() if format != I32)
# The flags for each set of vector instructions. The portable one needs SSE2 or NEON, which every such processor has.
INSTRUCTIONS = {
    "AVX-512 VNNI": ("-mcpu=x86_64_v4", "-mavx512vbmi", "-mgfni", "-mavx512vnni"),
    "AVX-512": ("-mcpu=x86_64_v4",),
    "AVX2": ("-mcpu=x86_64_v3",),
    "portable": ("-mcpu=baseline",),
}
# NumPy's names for them, which changed in 2.4.
_FEATURES = {"AVX-512 VNNI": {"AVX512_ICL"}, "AVX-512": {"X86_V4", "AVX512_SKX"}, "AVX2": {"X86_V3", "AVX2"}}
_WITH_CODES = "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"
_CENTRES = {"IQ2": 64, "IQ3_XXS": 64, "IQ3_S": 16}  # are added to weights, which must be unsigned as bytes
# The process has the C library already, and Zig would take far longer to build its own than to build these.
_FLAGS = (
    "-O2", "-g0", "-shared", "-fPIC", "-nostdlib", "-ffreestanding", "-ffp-contract=off", "-fno-strict-aliasing",
    "-Wno-psabi",
)  # fmt: skip
_FOLDER = Path(__file__).parent
_SOURCE = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_FOLDER.glob("*.*")))).hexdigest()


def best_instructions() -> str:
    """NumPy has asked the processor and the system."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    found = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return next((name for name, features in _FEATURES.items() if found & features), "portable")


def in_integers(flags: Sequence[str]) -> tuple[Format, ...]:
    """The types whose inputs are rounded."""
    endings = ("_K", *_WITH_CODES) if "-mavx512vnni" in flags else ("_K",)
    return tuple(format for format in TYPES if format.name.endswith(endings))


def _byte_tables() -> dict[str, np.ndarray]:
    """For byte_codes.h. The IQ2 types have the same three magnitudes."""
    tables, index, which = {}, np.arange(64), np.arange(2)[:, None]
    for name in _WITH_CODES:
        codes = codebook(name).astype(int)
        (sizes, places), bits = np.unique(codes, return_inverse=True), 16 // codes.shape[1]
        tables[f"uint8_t {name}_SIZES"] = (places.reshape(len(codes), 2, -1) << np.arange(0, 8, bits)).sum(-1).T
        family, own = ("IQ2", index >> 2 * which & 3) if bits == 2 else (name, index & 15)
        signs = 1 - 2 * (index >> 4 + which & 1)
        tables[f"uint8_t {family}_NUMBERS"] = _CENTRES[family] + signs * sizes.take(own, mode="clip")
    return tables


def _codebooks(rounded: Sequence[Format]) -> str:
    """The header that lists the types and holds their tables."""
    numbers = np.arange(256)
    signs = numbers[:, None] >> np.arange(8) & 1
    e4m3 = np.nan_to_num((numbers & 127).astype(np.uint8).view(jnp.float8_e4m3fn).astype(float), nan=480)
    tables = {
        **{f"float {name}_CODES": codebook(name) for name in ("IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ3_S")},
        **{f"int8_t {name}_CODES": codebook(name).astype(int) for name in ("IQ1_S", "IQ2_S", "IQ4_NL", "MXFP4")},
        "uint32_t SIGNS": signs << 31,
        "uint32_t EVEN_SIGNS": np.column_stack([signs[:128, :7], signs[:128].sum(1) % 2]) << 31,
        "float IQ1_SHIFTS": np.repeat([0.125, -0.125], 8),
        "float MXFP4_STEPS": 2.0 ** (numbers - 128),
        "float NVFP4_STEPS": np.where(numbers == 127, 0, e4m3 / 2),
        **_byte_tables(),
    }
    integers = [f"X({kind.name}, {kind.block_bytes})" for kind in rounded]
    floats = [
        f"X({kind.name}, {f'scales_{kind.name}' if kind.block_values == 256 else 0}, {kind.block_values}, "
        f"{kind.block_bytes})"
        for kind in TYPES
        if kind not in rounded
    ]
    types = (
        f"enum {{ {', '.join(kind.name for kind in TYPES)}, TYPE_COUNT }};",
        *(f"#define {family}_CENTRE {centre}" for family, centre in _CENTRES.items()),
        f"#define HAS_CODES(type) ({' || '.join(f'type == {name}' for name in _WITH_CODES)})",
        f"#define FOR_INTEGER_TYPES(X) {' '.join(integers)}",
        f"#define FOR_FLOAT_TYPES(X) {' '.join(floats)}",
    )
    lines = (
        f"_Alignas(64) static const {name}[] = {{{', '.join(map(str, values.ravel().tolist()))}}};"
        for name, values in tables.items()
    )
    return "\n".join(["#pragma once", "#include <stdint.h>", *types, *lines, ""])


def compile_in(folder: Path, flags: Sequence[str]) -> Path:
    (folder / "codebooks.h").write_text(_codebooks(in_integers(flags)))
    sources, includes = sorted(_FOLDER.glob("*.c")), (f"-I{folder}", f"-I{jax.ffi.include_dir()}")
    built = folder / "kernels.so"
    result = subprocess.run(
        [sys.executable, "-P", "-m", "ziglang", "cc", *_FLAGS, *flags, *includes, *sources, "-o", built],
        env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(folder), "ZIG_LOCAL_CACHE_DIR": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise OSError(f"the compiler ended with status {result.returncode}: {result.stderr.strip()}")
    return built


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


def load(flags: Sequence[str]) -> ctypes.CDLL:
    """Raises `OSError` if it cannot be built. A kept file's name ends with its checksum; a damaged one is made anew."""
    system = sys.platform, platform.machine(), platform.libc_ver()
    key = hashlib.sha256(repr((_SOURCE, TYPES, flags, jaxlib.__version__, system)).encode()).hexdigest()[:32]
    cache = kept.path_of("cpu", "")
    for path in cache.glob(f"{key}-*.so") if cache else ():
        with contextlib.suppress(OSError):
            if path.stem == f"{key}-{_checksum(path)}":
                return ctypes.CDLL(str(path.absolute()))
    with tempfile.TemporaryDirectory(prefix="ds4jax-") as folder:
        built = compile_in(Path(folder), flags)
        if cache:
            with contextlib.suppress(OSError):
                path = Path(cache, f"{key}-{_checksum(built)}.so").absolute()
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=path.parent) as beside:
                    os.replace(shutil.copy(built, beside), path)
                return ctypes.CDLL(str(path))
        return ctypes.CDLL(str(built))
