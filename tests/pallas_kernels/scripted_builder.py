"""A builder that needs no CUDA: a cubin is its process's number. A task whose `limit` is 1 fails, and 2 kills it."""

import contextlib
import os
import pickle
import sys

import jax

from pallas_kernels.binaries.tasks import Binary, traced

with contextlib.suppress(EOFError):
    while True:
        (task, key), calls = pickle.load(sys.stdin.buffer), {}
        assert task.key == key and task.options["limit"] != 2

        def run(args, named, task=task, calls=calls):
            calls.update(traced(task, lambda: task.function(*args, **named))[1])

        jax.eval_shape(run, *task.operands)
        cubin = str(os.getpid()).encode()
        built = [Binary(number, own.name, own.blocks, 0, False, [], cubin, "") for number, (own, *_) in calls.items()]
        pickle.dump("ptxas refused it" if task.options["limit"] == 1 else built, sys.stdout.buffer)
        sys.stdout.flush()
