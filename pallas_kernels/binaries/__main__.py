"""A builder. It reads tasks from its input, and answers each with binaries or with an error's text."""

import contextlib
import gc
import os
import pickle
import sys

from pallas_kernels.binaries import assembling

with os.fdopen(os.dup(1), "wb") as answers, contextlib.suppress(EOFError):
    os.dup2(2, 1)
    os.nice(5)  # the process that traces has only one core to do it on
    assembling.leave_the_gpu_alone()
    gc.set_threshold(100_000)
    while True:
        task, key = pickle.load(sys.stdin.buffer)
        try:
            if task.key != key:
                raise RuntimeError("ds4jax or JAX has changed since this process started: start it again")
            answer: object = assembling.assemble(task)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()
os._exit(0)
