"""Times the part of start-up that JAX's cache of compiled programs does not save: tracing and lowering for CUDA.

It runs at DeepSeek V4 Flash's full shape, and needs no GPU and no weights. A program whose digest changes from one run
to the next would be compiled again. Give a folder twice to see a second start.

python -m benchmarks.lowering [--cache FOLDER] [--chunks 2048] [--context 32768]
"""

import argparse
import contextlib
import functools
import hashlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.synthetic import SHAPES
from benchmarks.synthetic.header import aligned, pack_header
from benchmarks.synthetic.metadata import metadata
from benchmarks.synthetic.tensors import model_tensors
from converters import ModelFiles, open_model
from ds4jax.experts.pool import Pool
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Batch, Compute, LayerCache
from ds4jax.options import SamplingParams
from ds4jax.runtime import decode, programs, steps
from ds4jax.runtime.drafters.pacing import PATIENCE, UNTRIED, assumed_costs
from ds4jax.runtime.mailbox import Mailbox
from ds4jax.runtime.sampler import start_sampling
from ds4jax.runtime.weights import FileWeights
from pallas_kernels.quant import QuantMatrix


class _Blanks(FileWeights):
    def _load(self, names: list[str]) -> QuantMatrix:
        tensors = [self._files.tensors[name] for name in names]
        words = jnp.concatenate([jnp.zeros(tensor.packed_shape, jnp.int32) for tensor in tensors])
        return QuantMatrix(words, tensors[0].format, tensors[0].shape[-1])


def _write_hollow(path: Path) -> None:
    """A header, and a hole where the weights would be."""
    tensors = list(model_tensors(SHAPES["full"]))
    *offsets, end = np.cumsum([0, *(aligned(tensor.nbytes) for tensor in tensors)]).tolist()
    with path.open("wb") as file:
        file.truncate(
            file.write(pack_header(metadata(SHAPES["full"], 1), list(zip(tensors, offsets, strict=True)))) + end
        )


def _lower(name: str, function: Callable[..., Any], *operands: Any) -> float:
    start = time.process_time()
    lowered = jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",))
    seconds = time.process_time() - start
    print(f"{name:36}{seconds:6.1f} s  {hashlib.sha256(lowered.as_text().encode()).hexdigest()[:16]}", flush=True)
    return seconds


def _sequences(vocab: int) -> decode.Sequences:
    """A batch of one."""
    fields: list[Any] = [np.zeros(1, np.int32), *np.zeros(3, np.int32), np.zeros(vocab, bool), *np.zeros(2, bool)]
    fields += [*np.zeros(2, np.float32), start_sampling(SamplingParams(), 0, [0], [], {}, vocab), UNTRIED]
    return jax.tree.map(lambda x: np.stack([x]), decode.Sequences(*fields))


def _lower_all(files: ModelFiles, chunks: list[int], context: int) -> float:
    architecture, keys, device = ARCHITECTURES[files.architecture], files.config, jax.devices()[0]
    compute, layers, experts = Compute("gpu", jnp.dtype("bfloat16")), len(files.expert_layouts), keys["expert_count"]
    model = jax.eval_shape(lambda: architecture(keys, _Blanks(files, device, lambda _: None), compute))
    words: Any = jax.ShapeDtypeStruct((layers * experts, files.expert_layouts[0].record_words), jnp.int32)
    pool, one = Pool(words, files.expert_layouts[0], tuple(range(layers)), experts, "gpu"), jnp.zeros(1, jnp.int32)
    footprint = architecture.footprint(keys, compute, 1, context)
    loop = decode.Loop(_sequences(keys["vocab_size"]), LayerCache((), ()))
    shape = decode.Shape(1, 1, PATIENCE, assumed_costs("gpu", streaming=False))
    inputs = decode.Members(None, one == 0), Mailbox(keys["vocab_size"], device, "gpu").line()

    run_loop, fixed = functools.partial(decode.run_loop, shape=shape), (*programs.flatten([model]), (pool,), None)
    total = _lower("decode loop", run_loop, fixed, ((), footprint.state, loop), inputs)
    kinds = {(jax.tree.structure(block), *jax.tree.leaves(block)): i for i, block in enumerate(model.blocks)}
    for size in chunks:
        carry, batch = steps.carry_shapes(footprint.carry, (1, size)), Batch(jnp.zeros((1, size), jnp.int32), one, one)
        for layer in kinds.values():
            operands = model.blocks[layer], pool, footprint.state[layer], carry, batch, one[0]
            total += _lower(f"prefill of {size}, layer {layer}", steps.run_block, *operands)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cache", help="JAX's cache folder, where lowered kernels are kept too")
    parser.add_argument("--chunks", type=int, nargs="*", default=[2048])
    parser.add_argument("--context", type=int, default=32768)
    args = parser.parse_args()
    jax.config.update("jax_compilation_cache_dir", args.cache)
    with tempfile.TemporaryDirectory() as folder:
        _write_hollow(path := Path(folder, "hollow.gguf"))
        with contextlib.closing(open_model(path)) as files:
            print(f"{'total, of CPU time':36}{_lower_all(files, args.chunks, args.context):6.1f} s")


if __name__ == "__main__":
    main()
