"""A hollow file in the layout of each published one opens, and lowers for CUDA with its weights read by kernels."""

import contextlib
import itertools
import math
import re

import pytest

from benchmarks.lowering import lowered
from benchmarks.synthetic import write_dspark, writer
from benchmarks.synthetic.layouts import LAYOUTS, write_hollow
from converters import open_model
from converters.draft import open_draft
from ds4jax.options import LoadOptions
from ds4jax.runtime.opening import planned

LARGEST_TEMPORARY = 1 << 20  # values: more than a layer's state, fewer than most matrices
CONTEXT, CHUNK = 1024, 96  # no matrix has as many rows or columns as the chunk has tokens
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@contextlib.contextmanager
def opened(folder, name, **options):
    path = write_hollow(folder / "hollow.gguf", LAYOUTS[name])
    options |= {"mtp": path if LAYOUTS[name].draft else None, "device": "cpu", "streaming": True, "host_cache": 0}
    with planned(path, LoadOptions(context=CONTEXT, **options)) as model, contextlib.closing(model.files):
        yield model


def float_shapes(text):
    shapes = set(re.findall(r"tensor<([\dx]+)x(?:f32|f16|bf16)>", text))
    return {tuple(map(int, shape.split("x"))) for shape in shapes}


def quantised_shapes(files):
    """Prefill leaves Qwen's mixers to cuBLAS, since decoding them costs little beside so many tokens' products.

    It does so with matrices of floats too, and their shapes therefore prove nothing.
    """
    dense = [info for name, info in files.tensors.items() if not re.search("hc_.*(down|up|inject)|_ape", name)]
    parts = {(part.rows, part.columns) for layout in files.expert_layouts for part in layout.parts}
    floats = {info.shape for info in dense if info.format.block_values == 1}
    floats.add((640, 2560))  # Qwen's two indexer matrices together
    return ({info.shape for info in dense} | parts) - floats


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_opens_and_is_planned(tmp_path, name):
    with opened(tmp_path, name) as model:
        layout = LAYOUTS[name]
        assert len(model.files.expert_layouts) == layout.shape.layers
        assert (model.draft is None) == (layout.draft is None)
        for experts in model.files.expert_layouts:
            assert (experts.down.columns > experts.gate.rows, experts.scaled) == (layout.pads, layout.scaled)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_no_operation_takes_a_slow_path(tmp_path, name, monkeypatch):
    """A reference would show as a product in XLA, or as a matrix of floats."""
    monkeypatch.setattr("pallas_kernels.binaries.launching.works", lambda: False)  # or a GPU's would all be built
    with opened(tmp_path, name) as model:
        widths = {info.shape[-1] for info in model.files.tensors.values()}
        for step, program in lowered(model.files, model.draft, [CHUNK], CONTEXT):
            shapes = float_shapes(text := program.as_text())
            assert "mosaic_gpu" in text and shapes, step
            if step.startswith("prefill"):
                assert not shapes & quantised_shapes(model.files), step
            else:
                assert "dot_general" not in text, step
                assert max(math.prod(shape) for shape in shapes if shape[-1] in widths) <= LARGEST_TEMPORARY, step


@pytest.mark.slow
def test_dspark_lowers_with_its_weights_read_by_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "chunks", lambda _: ())
    layout = LAYOUTS["deepseek V4.1 antirez q2"]
    (path,) = write_dspark(tmp_path / "dspark.gguf", layout.shape, 1, 1)
    with contextlib.closing(open_model(write_hollow(tmp_path / "hollow.gguf", layout))) as files:
        with contextlib.closing(open_draft(path, files)) as draft:
            _, (_, program) = itertools.islice(lowered(files, draft, [], CONTEXT), 2)
        assert not float_shapes(program.as_text()) & quantised_shapes(draft) - {(1, 5376)}  # the confidence's


@pytest.mark.slow
def test_qwen_lowers_for_a_million_tokens_with_yarn(tmp_path):
    with opened(tmp_path, "qwen antirez Q2", rope_scale=4) as model:
        assert model.files.config["context_length"] == 1 << 20
        _, program = next(lowered(model.files, None, [], 1 << 20))
    assert "dot_general" not in program.as_text()
