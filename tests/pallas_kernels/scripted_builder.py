"""A builder that needs no CUDA: a cubin is its process's number. A task whose `limit` is 1 fails, and 2 kills it."""

import os
import sys

import msgspec

from pallas_kernels.binaries import encoding
from pallas_kernels.binaries.tasks import Binary

for line in sys.stdin.buffer:
    task, key = encoding.decode(line)
    assert task.key == key and task.options["limit"] != 2
    calls, cubin = task.calls(), str(os.getpid()).encode()
    built = [Binary(number, own.name, own.blocks, 0, False, [], cubin, "") for number, (own, *_) in calls.items()]
    print(msgspec.json.encode("ptxas refused it" if task.options["limit"] == 1 else built).decode(), flush=True)
