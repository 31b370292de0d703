"""A builder. It reads tasks from its input, and answers each with binaries or with an error's text."""

import gc
import os
import sys

import msgspec

from pallas_kernels.binaries import assembling, encoding

with os.fdopen(os.dup(1), "wb") as answers:
    os.dup2(2, 1)
    os.nice(5)  # the process that traces has only one core to do it on
    assembling.leave_the_gpu_alone()
    gc.set_threshold(100_000)
    for line in sys.stdin.buffer:
        try:
            task, key = encoding.decode(line)
            if task.key != key:
                raise RuntimeError("ds4jax or JAX has changed since this process started: start it again")
            answer: object = assembling.assemble(task)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        answers.write(msgspec.json.encode(answer) + b"\n")
        answers.flush()
os._exit(0)
