"""What speculation gains on a task that edits a given text, and what verifying drafts costs.

python -m benchmarks.speculation MODEL [--spec 8] [--mtp FILE] [--tasks edit prose] [--cost-only]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import ds4jax
from ds4jax.runtime.drafters.settings import MAX_SIZE, MIN_P
from ds4jax.runtime.steps import State

TEXT = (
    "The ferry at Marlow Sound made its first crossing at six in the morning, and for thirty years the same woman had "
    "taken it across. Her name was Edith Crane. She had learned the work from her uncle, who beleived that a person "
    "should row a stretch of water many times before being trusted to cross it with an engine. So she had spent two "
    "summers in a small wooden boat, finding out where the current ran hard and where the sand had gathered since the "
    "winter before. The sound was less than a mile wide, but it was never the same from one day to the next. When the "
    "tide came in, the water pushed north toward the marshes. When it went out, the river joined it, and the two "
    "togehter could carry a careless boat well past the landing. Visitors often asked why the ferry set off in the "
    "wrong direction. Edith would explain that she was aiming at the place where the water would let her arive, and "
    "most of them nodded politely and went back to looking at the birds."
)
TASKS = {
    "edit": f"Correct the spelling mistakes in this text and change nothing else. Reply with only the text.\n\n{TEXT}",
    "prose": "Explain how tides arise, and why their height differs from one coast to another.",
}
BURST = 4  # steps queued back to back and timed together


def step_seconds(engine: ds4jax.Engine, sizes: Sequence[int], *, context: int = 512, rounds: int = 7) -> list[float]:
    """The median time of a decode step, then of a verifying step of each size, after `context` tokens of text.

    The kinds take turns, so that a change in the machine's load falls on all alike.
    """
    context = min(context, engine.context - BURST * MAX_SIZE)
    text = np.resize(np.array(engine.tokenizer.encode(TEXT), np.int32), context + rounds * BURST * MAX_SIZE)
    session, runner = engine.session(), engine._runner
    session.prefill(text[:context])
    state = session._release()

    def burst(step: Callable[..., Any], size: int, tokens: np.ndarray, state: State) -> tuple[float, State]:
        place = state.positions.sharding
        state = state._replace(positions=jax.device_put(np.array([context], np.int32), place))
        inputs = jax.device_put((list(tokens[:, None, :size]), np.array([size], np.int32)), place)
        jax.block_until_ready((state, inputs))
        start = time.perf_counter()
        for row in inputs[0]:
            logits, *_, state = step(state, row, inputs[1])
        logits.block_until_ready()
        return (time.perf_counter() - start) / BURST, state

    kinds = [(runner.decode, 1), *((runner.verify, size) for size in sizes)]
    times: list[list[float]] = [[] for _ in kinds]
    for tokens in text[context:].reshape(rounds, BURST, MAX_SIZE):
        for (step, size), found in zip(kinds, times, strict=True):
            seconds, state = burst(step, size, tokens, state)
            found.append(seconds)
    return [statistics.median(found[1:]) for found in times]  # the first round compiles


def verification_cost(engine: ds4jax.Engine, drafts: int = 4, *, context: int = 512) -> float:
    """The time of a step that verifies this many drafts, in decode steps."""
    decode, verify = step_seconds(engine, [1 + drafts], context=context)
    return verify / decode


def compare(engine: ds4jax.Engine, task: str, *, tokens: int, repeats: int, **options: Any) -> None:
    """Greedy answers without and with speculation, in turn. Speeds are medians, and leave out the prompt."""
    runs: tuple[list[ds4jax.Generation], ...] = [], []
    for _ in range(repeats):
        for found, chosen in zip(runs, ({"spec": 0}, options), strict=True):
            found.append(engine.generate(TASKS[task], thinking=False, temperature=0, max_tokens=tokens, **chosen))
            list(found[-1])
    plain, drafted = runs[0][0], runs[1][0]
    if min(len(plain.tokens), len(drafted.tokens)) < 2:
        return print(f"{task}: the answer is too short to time")
    slow, fast = (statistics.median((len(x.tokens) - 1) / x.decode_seconds for x in found) for found in runs)
    print(
        f"{task}: {len(plain.tokens)} tokens at {slow:.1f} tokens/s, {fast:.1f} with speculation: {fast / slow:.2f}×; "
        f"{drafted.accepted} of {drafted.drafted} drafts accepted; "
        f"the text {'is the same' if plain.tokens == drafted.tokens else 'differs'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--spec", type=int, default=MAX_SIZE, choices=range(2, MAX_SIZE + 1))
    parser.add_argument("--spec-min-p", type=float, default=MIN_P)
    parser.add_argument("--mtp", metavar="FILE")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--cost-only", action="store_true", help="for a synthetic model, whose answers mean nothing")
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    parser.add_argument("--repeats", type=int, default=1, choices=range(1, 100), metavar="N")
    parser.add_argument("--context", type=int, default=512, help="at which the cost is measured")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    try:
        engine = ds4jax.load(args.model, context=args.context + args.tokens + 1024, device=args.device, mtp=args.mtp)
        print(engine, flush=True)
        sizes = sorted({5, args.spec})
        decode, *others = step_seconds(engine, sizes, context=args.context)
        for size, seconds in zip(sizes, others, strict=True):
            cost = f"{seconds / decode:.2f} decode steps of {decode * 1e3:.1f} ms"
            print(f"verifying {size - 1} drafts: {seconds * 1e3:.1f} ms, {cost}", flush=True)
        for task in () if args.cost_only else args.tasks:
            compare(engine, task, tokens=args.tokens, repeats=args.repeats, spec=args.spec, spec_min_p=args.spec_min_p)
    except ds4jax.Ds4jaxError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
