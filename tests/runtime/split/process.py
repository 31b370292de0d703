"""One of two processes: python -m tests.runtime.split.process PORT ID FOLDER logits|further MODEL..."""

import functools
import gc
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from jax._src.lib import _jax

from ds4jax import Ds4jaxError
from ds4jax.cli.loading import Loading
from ds4jax.scheduler.scheduler import Scheduler
from tests.runtime.split.shared import TOKENS, load, load_and_weigh, programs_for_any_device


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Ds4jaxError as error:
        return str(error)
    return ""


def logits(found, number, folder, models):
    for model in models:
        engine, found[f"{model.parent.name} bytes"] = load_and_weigh(model, layer_split=2)
        found[model.parent.name] = engine.logits(TOKENS)


def further(found, number, folder, models):
    found["missing"] = refusal(load, folder / "absent.gguf" if number else models[0], layer_split=2)
    found["unlike"] = refusal(load, models[0], layer_split=2, context=32 + number)
    engine = load(models[0], layer_split=2)
    (session := engine.session()).prefill(TOKENS[:-1])
    found["unwritable"] = refusal(session.save, folder / ("saved" if number else "absent/saved"))
    runner = engine._runner._runners[number]
    with mock.patch.object(runner, "prefill", runner.prefill if number else mock.Mock(side_effect=OSError("lost"))):
        found["failed"] = refusal(session.prefill, TOKENS)
    session.save(folder / f"saved{number}")
    found["restored"] = engine.restore(folder / f"saved{1 - number}").decode(TOKENS[-1])
    list(answer := engine.generate("Hi", raw=True, max_tokens=8, temperature=5))
    found["tokens"] = answer.tokens
    found["scheduler"] = refusal(Scheduler, engine, queue=0, ram_bytes=0, folder=None, disk_bytes=0)


def main(port, number, folder, job, *models):
    number, folder, found = int(number), Path(folder), {}
    # Or gloo would listen at the address that the machine's name has.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    Loading(layer_split="2", coordinator=f"127.0.0.1:{port}", processes=2, process_id=number).join()
    {"logits": logits, "further": further}[job](found, number, folder, list(map(Path, models)))
    np.savez(folder / f"found{number}.npz", **found)


if __name__ == "__main__":
    gc.set_threshold(100_000)
    with programs_for_any_device():
        main(*sys.argv[1:])
