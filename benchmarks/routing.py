"""Records a model's routes on real texts, and replays them as decode steps through each cache policy.

python -m benchmarks.routing TEXT_FILE... [--model MODEL] [--tokens 1024]
"""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

import ds4jax
from ds4jax.experts.pool import Layer, Pool
from ds4jax.experts.slots import Key, Slots
from ds4jax.models.base import Batch, LayerCache, Routes
from ds4jax.options import DEFAULT_MODEL
from ds4jax.text import read_text

SHARES = (0.1, 0.25, 0.5, 0.75)  # of all experts, in the pool
HALF_LIVES = {
    "least recently used": 0.01,
    "half-life 4": 4,
    "half-life 16": 16,
    "half-life 64": 64,
    "half-life 256": 256,
}

Request = list[Key]


def record(engine: ds4jax.Engine, tokens: Sequence[int]) -> Int32[np.ndarray, "tokens layers active"]:
    (pool,), chunk = engine.pools, Batch(jnp.array([tokens]), jnp.array([0]), jnp.array([len(tokens)]))

    @jax.jit
    def run(block: Any, pool: Pool, layer: Layer, hidden: jax.Array, state: LayerCache) -> tuple:
        chosen = []

        def experts(x: jax.Array, routes: Routes, limit: float) -> jax.Array:
            chosen.append(routes.experts[0])
            return (routes.weights[..., None] * pool.run(layer, x[0], chosen[0], limit)[1]).sum(2)

        return block(hidden, state, chunk, experts)[0], chosen[0]

    hidden, routes = engine.model.embed(chunk), []
    for layer, (block, state) in enumerate(zip(engine.model.blocks, engine.new_state().layers, strict=True)):
        hidden, chosen = run(block, pool, pool.layer(layer), hidden, state)
        routes.append(chosen)
    return np.stack(routes, axis=1)


def misses(requests: Sequence[Request], count: int, *, half_life: float) -> int:
    slots, total = Slots(count, half_life), 0
    for request in requests:
        found = slots.find(request)
        total += len(request) - len(found)
        for key in request:
            if key not in found and (slot := slots.claim()) is not None:
                slots.commit(key, slot)
    return total


def fewest_misses(requests: Sequence[Request], count: int) -> int:
    """The offline optimum: the expert whose next use is furthest away gives way."""
    later: dict[Key, float] = {}
    next_uses = []
    for time in reversed(range(len(requests))):
        next_uses.append({key: later.get(key, math.inf) for key in requests[time]})
        later |= dict.fromkeys(requests[time], time)
    held: dict[Key, float] = {}
    total = 0
    for uses in reversed(next_uses):
        total += len(uses.keys() - held.keys())
        held |= dict.fromkeys(uses, -1)
        while len(held) > count:
            del held[max(held, key=held.__getitem__)]
        held |= uses
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="+", help="replayed one after another, so that the topic changes")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of each text")
    args = parser.parse_args()
    engine = ds4jax.load(args.model, context=args.tokens)
    texts = [engine.tokenizer.encode(read_text(path), special=True)[: args.tokens] for path in args.texts]
    routes = np.concatenate([record(engine, tokens) for tokens in texts])
    requests = [[(layer, e) for e in chosen] for token in routes.tolist() for layer, chosen in enumerate(token)]
    layers = routes.shape[1]
    policies: dict[str, Callable[..., int]] = {
        name: functools.partial(misses, half_life=tokens * layers) for name, tokens in HALF_LIVES.items()
    }
    policies["offline optimum"] = fewest_misses
    counts = [round(share * layers * engine.pools[0].experts) for share in SHARES]
    print(f"hit rate over {len(routes)} tokens, with {counts} slots")
    for name, policy in policies.items():
        print(f"{name:20}", *(f"{1 - policy(requests, count) / routes.size:7.1%}" for count in counts), flush=True)


if __name__ == "__main__":
    main()
