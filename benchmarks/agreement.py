"""Shows that a model is right at the shapes where other engines have failed. It exits with 1 if a part fails.

edges:   prompts of 127, 128 and 129 tokens, and a decode step after each, under `check`; resident, then streaming.
chunks:  each layer is given the same input in chunks of each size, and its outputs are compared with the first size's.
         Two copies of the prompt's hidden states stay on the device: 128 KiB a token for Flash. If the experts do not
         all fit beside those, leave room with --expert-cache.
repeats: one prompt, again and again, in chunks of the last size: every hidden state and logit must have the same bits.

python -m benchmarks.agreement MODEL [--parts edges chunks repeats] [--tokens 54000] [--chunks 8192 19968]
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import ds4jax
from ds4jax.models.base import Batch, places
from ds4jax.runtime import programs
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.steps import Carry
from ds4jax.runtime.work import Prefill
from pallas_kernels import fallback

EDGES = (127, 128, 129)
CHUNKS = (8192, 16384, 19200, 20480, 32768, 19968)
# A token's error is the norm of the difference, over that of what the layer changed. Rounding stays within this.
TOLERANCE = 0.03
# Past it, a top-k choice fell the other way. That strikes few tokens, and singly: a fault at an edge strikes a run.
MAX_FLIPPED_SHARE, MAX_FLIPPED_RUN = 0.02, 4
PIECE = 256  # tokens that are compared at once

type Load = Callable[..., ds4jax.Engine]
type Lines = Iterator[tuple[bool, str]]


def _prompt(engine: ds4jax.Engine, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(engine.loaded.vocab, size=count, dtype=np.int32)


def edges(load: Load, args: argparse.Namespace) -> Lines:
    for name in args.experts:
        engine = load(context=args.edge_context, prefill_chunk=512, check=True, streaming=name == "streaming")
        checker = engine.loaded.pipeline.stages[0].checker
        assert checker
        yield engine.loaded.plan.streaming == (name == "streaming"), f"{name}: {engine}"
        for count in EDGES:
            # In one step: a session would feed 129 tokens to resident experts as 128 and 1.
            tokens, size = _prompt(engine, count + 1).tolist(), 128 if count <= 128 else engine.loaded.plan.chunk
            try:
                (runner := ModelRunner(engine.loaded)).execute(Prefill(0, 0, tokens[:count], [(count, size)]))
                runner.feed(count, tokens[count])
                errors = ", ".join(f"{kernel} {error:.2%}" for kernel, error in sorted(checker.worst.items()))
                yield True, f"{count} tokens {name}: {errors or 'finite, with no kernel to compare'}"
            except ds4jax.Ds4jaxError as error:
                yield False, f"{count} tokens {name}: {error}"
            checker.worst.clear()
        del engine, runner
        gc.collect()


_rows = jax.jit(places, static_argnums=2)


@jax.jit(donate_argnums=0)
def _put(whole: Carry, part: Carry, start: int) -> Carry:
    def put(old: Array, new: Array) -> Array:
        return old.at[:, start + jnp.arange(new.shape[1])].set(new, mode="drop", unique_indices=True)

    return jax.tree.map(put, whole, part)


def _token(carry: Carry, index: Array) -> Array:
    return jnp.concatenate([leaf[0, index].ravel() for leaf in jax.tree.leaves(carry)])


@jax.jit(static_argnums=4)
def _errors(got: Carry, wanted: Carry, given: Carry, start: int, size: int) -> Array:
    def error(index: Array) -> Array:
        want, before = (_token(x, start + index) for x in (wanted, given))
        return jnp.linalg.norm(_token(got, index) - want) / jnp.linalg.norm(want - before)

    return lax.map(error, jnp.arange(size), batch_size=PIECE)


def _batch(tokens: Array, start: int, size: int) -> Batch:
    bounds = [np.array([n], np.int32) for n in (start, min(size, tokens.shape[1] - start))]
    return Batch(_rows(tokens, start, size), *jax.device_put(bounds, tokens.device))


def _layer_outputs(engine: ds4jax.Engine, layer: int, tokens: Array, given: Carry, size: int) -> Iterator[Carry]:
    stage, caches = engine.loaded.pipeline.stages[0], engine.new_state().layers
    program, own = stage.layers.compile(caches, _batch(tokens, 0, size))[layer].result(), caches[layer]
    for start in range(0, tokens.shape[1], size):
        with stage.stepping():
            own, out = stage.layers.run_one(program, layer, own, _rows(given, start, size), _batch(tokens, start, size))
        yield out


def judge(errors: np.ndarray) -> tuple[bool, str]:
    """Of `[layers, tokens]` errors."""
    flipped = ~(errors <= TOLERANCE)
    bounds = np.flatnonzero(np.diff(np.pad(flipped, ((0, 0), (1, 1))).ravel()))
    share, run = flipped.mean(1).max(), (bounds[1::2] - bounds[::2]).max(initial=0)
    text = (
        f"{np.mean(errors == 0):.1%} of outputs are the same; in the worst layers, the median error is "
        f"{np.median(errors, axis=1).max():.3%}, {share:.2%} of tokens flip, and {run} in a row"
    )
    if flipped.any():
        text += "; first in layer {}, at position {}".format(*np.argwhere(flipped)[0])
    return bool(np.isfinite(errors).all() and share <= MAX_FLIPPED_SHARE and run <= MAX_FLIPPED_RUN), text


def chunks(load: Load, args: argparse.Namespace) -> Lines:
    engine, (first, *others) = load(context=max(args.tokens, *args.chunks), prefill_chunk=max(args.chunks)), args.chunks
    yield True, str(engine)
    tokens = jax.device_put(_prompt(engine, args.tokens)[None], engine.loaded.device)
    for size in args.chunks:  # side by side
        engine.loaded.pipeline.stages[0].layers.compile(engine.new_state().layers, _batch(tokens, 0, size))
    given = programs.embed(engine.model.embed, _batch(tokens, 0, args.tokens))
    wanted, errors = (
        jax.tree.map(jnp.copy, given),
        np.zeros((len(others), len(engine.model.blocks), args.tokens), np.float32),
    )
    for layer in range(errors.shape[1]):
        for index, out in enumerate(_layer_outputs(engine, layer, tokens, given, first)):
            wanted = _put(wanted, out, index * first)
        for size, own in zip(others, errors, strict=True):
            outputs = enumerate(_layer_outputs(engine, layer, tokens, given, size))
            parts = [np.asarray(_errors(out, wanted, given, index * size, size)) for index, out in outputs]
            own[layer] = np.concatenate(parts)[: args.tokens]
        given, wanted = wanted, given
    finite = all(jax.jit(lambda x: jnp.isfinite(x).all())(leaf) for leaf in jax.tree.leaves(given))
    yield finite, f"{args.tokens:,} tokens in chunks of {first:,}: finite"
    for size, own in zip(others, errors, strict=True):
        passed, text = judge(own)
        yield passed, f"chunks of {size:,} against {first:,}: {text}"


@jax.jit
def _checksums(x: Array) -> Array:
    """One for each token. The factors are odd, so a change to any one value changes it."""
    bits = lax.bitcast_convert_type(x, jnp.uint32).reshape(x.shape[1], -1)
    return (bits * (2 * jnp.arange(bits.shape[1], dtype=jnp.uint32) + 1)).sum(1)


def repeats(load: Load, args: argparse.Namespace) -> Lines:
    engine = load(context=max(args.tokens, args.chunks[-1]), prefill_chunk=args.chunks[-1])
    yield True, str(engine)

    def run() -> bytes:
        runner, sums = ModelRunner(engine.loaded), []
        work = Prefill(0, 0, _prompt(engine, args.tokens).tolist(), list(runner.chunks.cut(args.tokens)))
        for carry, (length, _) in zip(runner.prefill(work), work.cuts, strict=True):
            logits = np.asarray(engine.loaded.pipeline.logits(carry, length - 1, 1))
            if not np.isfinite(logits).all():
                raise ds4jax.Ds4jaxError("the logits are not finite")
            sums += [*(np.asarray(_checksums(x))[:length].tobytes() for x in jax.tree.leaves(carry)), logits.tobytes()]
        return b"".join(sums)

    different = len({run() for _ in range(args.repeats)})
    yield different == 1, f"{args.repeats} runs in chunks of {args.chunks[-1]:,}: {different} distinct result(s)"


PARTS = {"edges": edges, "chunks": chunks, "repeats": repeats}


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tokens", type=int, default=54_000)
    parser.add_argument("--chunks", type=int, nargs="+", default=CHUNKS)
    parser.add_argument("--repeats", type=int, default=45)
    parser.add_argument("--experts", nargs="+", choices=(both := ["resident", "streaming"]), default=both)
    parser.add_argument("--edge-context", type=int, default=4096, help="past 2,048, Flash's indexer runs")
    parser.add_argument("--expert-cache", default="auto", help="for all but the resident edges")
    parser.add_argument("--host-cache", default="auto")
    args, passed, start = parser.parse_args(words), True, time.perf_counter()
    if min(args.tokens, *args.chunks, args.repeats - 1, args.edge_context - EDGES[-1]) < 1:
        parser.error(f"sizes must be positive, --repeats at least 2, and --edge-context over {EDGES[-1]}")

    def load(**options: Any) -> ds4jax.Engine:
        cache = args.expert_cache if options.get("streaming", True) else "auto"
        return ds4jax.load(args.model, expert_cache=cache, host_cache=args.host_cache, **options)

    for part in args.parts:
        try:
            for good, text in PARTS[part](load, args):
                print(f"{time.perf_counter() - start:4.0f} s  {'ok' if good else 'FAILED':8}{text}", flush=True)
                passed &= good
        except ds4jax.Ds4jaxError as error:
            print(f"FAILED  {part}: {error}")
            passed = False
        gc.collect()  # the next part needs this one's memory
    for kernel, cause in fallback.failed.items():
        print(f"FAILED  {kernel} ran on its reference: {cause}")
    return int(not passed or bool(fallback.failed))


if __name__ == "__main__":
    sys.exit(main())
