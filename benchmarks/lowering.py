"""Times the part of start-up that JAX's cache of compiled programs does not save: tracing and lowering for CUDA.

It runs at DeepSeek V4 Flash's full shape, and needs no GPU and no weights. A program whose digest changes from one run
to the next would be compiled again. With no GPU the kernels are lowered here too, which a start leaves to its builders.

python -m benchmarks.lowering [--chunks 2048] [--context 32768] [--layout NAME]
"""

import argparse
import contextlib
import functools
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.synthetic import SHAPES
from benchmarks.synthetic.layouts import LAYOUTS, Layout, write_hollow
from converters import ModelFiles, open_model
from ds4jax.experts.loading import PoolPlan
from ds4jax.experts.pool import Pool
from ds4jax.memory.plan import whole_pools
from ds4jax.models import ARCHITECTURES, DRAFT_HEADS, dspark
from ds4jax.models.base import Batch, Compute, LayerCache, Model
from ds4jax.options import SamplingParams
from ds4jax.runtime import decode, programs, steps
from ds4jax.runtime.drafters.dspark import Dspark
from ds4jax.runtime.drafters.pacing import PATIENCE, UNTRIED, assumed_costs
from ds4jax.runtime.mailbox import Mailbox
from ds4jax.runtime.sampler import start_sampling
from ds4jax.runtime.weights import FileWeights
from pallas_kernels.binaries.overlap import overlapping
from pallas_kernels.quant import QuantMatrix

CONTEXT = 32768


class _Blanks(FileWeights):
    def _load(self, names: list[str]) -> QuantMatrix:
        tensors = [self._files.tensors[name] for name in names]
        words = jnp.concatenate([jnp.zeros(tensor.packed_shape, jnp.int32) for tensor in tensors])
        return QuantMatrix(words, tensors[0].format, tensors[0].shape[-1])


def _sequences(vocab: int) -> decode.Sequences:
    """A batch of one."""
    fields: list[Any] = [np.zeros(1, np.int32), *np.zeros(3, np.int32), np.zeros(vocab, bool), *np.zeros(2, bool)]
    fields += [*np.zeros(2, np.float32), start_sampling(SamplingParams(), 0, [0], [], {}, vocab), UNTRIED]
    return jax.tree.map(lambda x: np.stack([x]), decode.Sequences(*fields))


def _lower(function: Callable[..., Any], *operands: Any) -> jax.stages.Lowered:
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",))


def _pools(files: ModelFiles) -> tuple[Pool, ...]:
    def pool(plan: PoolPlan) -> Pool:
        words: Any = jax.ShapeDtypeStruct((plan.slots, plan.slot_words), jnp.int32)
        return Pool(words, plan.layouts, plan.layers, plan.experts, "gpu")

    return tuple(map(pool, whole_pools(files)))


def _lower_dspark(files: ModelFiles, module: dspark.Dspark) -> jax.stages.Lowered:
    def take_step(drafter: Dspark, cache: LayerCache, taps: list[jax.Array], batch: Batch) -> Any:
        cache = drafter.observe(cache, taps, batch)
        return drafter.propose(cache, batch, lambda logits, *_: logits.argmax(1), jnp.zeros(1), module.size)

    (layer,), one = programs.flatten([module]), jnp.zeros(1, jnp.int32)
    drafter = Dspark(layer, _pools(files), (), 1 + module.size)
    taps = [jnp.zeros((1, 1, module.config.embed))] * len(files.config["dspark.taps"])
    return _lower(take_step, drafter, drafter.cache_shapes(1, 1), taps, Batch(one[None], one, one))


def _lower_draft(files: ModelFiles, main: Model, compute: Compute, context: int) -> jax.stages.Lowered:
    weights, kind = _Blanks(files, jax.devices()[0], lambda _: None), files.architecture
    if kind not in DRAFT_HEADS:
        return _lower_dspark(files, jax.eval_shape(lambda x: dspark.Dspark(files.config, weights, compute, x), main))
    head = jax.eval_shape(lambda main: DRAFT_HEADS[kind](files.config, weights, compute, main), main)
    footprint, one = ARCHITECTURES[kind].footprint(files.config, compute, 1, context), jnp.zeros(1, jnp.int32)
    carry, batch = steps.carry_shapes(footprint.carry, (1, 1)), Batch(one[None], one, one)
    (pool,) = _pools(files)
    return _lower(steps.run_block, head, pool, footprint.state[0], carry, batch, pool.layer(0))


def lowered(
    files: ModelFiles, draft: ModelFiles | None, chunks: list[int], context: int
) -> Iterator[tuple[str, jax.stages.Lowered]]:
    """The decode loop, a draft, and each kind of layer's prefill. A kernel that cannot be built is an error."""
    architecture, keys, device = ARCHITECTURES[files.architecture], files.config, jax.devices()[0]
    compute = Compute("gpu", jnp.dtype("bfloat16"))
    model = jax.eval_shape(lambda: architecture(keys, _Blanks(files, device, lambda _: None, backend="gpu"), compute))
    pools, one = _pools(files), jnp.zeros(1, jnp.int32)
    footprint = architecture.footprint(keys, compute, 1, context)
    model.owners, owners = footprint.owners, footprint.owners or range(len(model.blocks))
    loop = decode.Loop(_sequences(keys["vocab_size"]), LayerCache((), ()))
    shape = decode.Shape(1, 1, PATIENCE, assumed_costs("gpu", streaming=False))
    tables = np.zeros((len(model.blocks), 2), np.int32) if files.tables else None  # no layer has more than one
    inputs = decode.Members(None, one == 0), Mailbox(keys["vocab_size"], device, "gpu").line(), tables

    run_loop, fixed = (
        functools.partial(decode.run_loop, shape=shape),
        (*programs.flatten([model]), pools, None),
    )
    with overlapping(True):
        program = _lower(run_loop, fixed, ((), footprint.state, loop), inputs)
    yield "decode loop", program
    if draft:
        yield "draft", _lower_draft(draft, model, compute, context)
    blocks = enumerate(zip(model.blocks, files.expert_layouts, strict=True))
    kinds = {(layout, jax.tree.structure(block), *jax.tree.leaves(block)): layer for layer, (block, layout) in blocks}
    for size in chunks:
        carry, batch = steps.carry_shapes(footprint.carry, (1, size)), Batch(jnp.zeros((1, size), jnp.int32), one, one)
        for layer in kinds.values():
            cache = steps.cache_of(footprint.state, layer, owners[layer])
            pool = next(pool for pool in pools if layer in pool.layers)
            operands = model.blocks[layer], pool, cache, carry, batch, pool.layer(layer)
            yield f"prefill of {size}, layer {layer}", _lower(steps.run_block, *operands)


@contextlib.contextmanager
def opened_hollow(layout: Layout) -> Iterator[ModelFiles]:
    with tempfile.TemporaryDirectory() as folder:
        path = write_hollow(Path(folder, "hollow.gguf"), layout)
        with contextlib.closing(open_model(path)) as files:
            yield files


def _report(files: ModelFiles, chunks: list[int], context: int) -> None:
    total, start = 0.0, time.process_time()
    for name, program in lowered(files, None, chunks, context):
        total += (seconds := time.process_time() - start)
        print(f"{name:36}{seconds:6.1f} s  {hashlib.sha256(program.as_text().encode()).hexdigest()[:16]}", flush=True)
        start = time.process_time()
    print(f"{'total, of CPU time':36}{total:6.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chunks", type=int, nargs="*", default=[2048])
    parser.add_argument("--context", type=int, default=CONTEXT)
    parser.add_argument("--layout", choices=LAYOUTS, help="a few layers of this published file instead")
    args = parser.parse_args()
    with opened_hollow(LAYOUTS.get(args.layout, Layout(SHAPES["full"], {}))) as files:
        _report(files, args.chunks, args.context)


if __name__ == "__main__":
    main()
