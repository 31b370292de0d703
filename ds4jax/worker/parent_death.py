"""What ties a worker's process to the front. It comes before any slow import."""

import ctypes
import faulthandler
import os
import queue
import signal
import socket
import sys

from ds4jax.worker.channel import Channel, Message

STACKS_SIGNAL = signal.SIGUSR1
PR_SET_PDEATHSIG = 1


def tether() -> tuple[Channel, queue.SimpleQueue[Message], int]:
    """Takes the descriptors that `Child` passed. Returns the channel, its messages, and the file for stacks."""
    connection, stacks = map(int, sys.argv[-2:])
    os.set_inheritable(connection, False)
    faulthandler.enable(stacks)
    faulthandler.register(STACKS_SIGNAL, stacks)
    # A service manager signals every process at once, and the order of the shutdown is the front's to keep.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # works even if no Python code can run any more, unlike the end of the channel
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    channel = Channel(socket.socket(fileno=connection), lambda message: inbox.put(message) if message else os._exit(1))
    return channel, inbox, stacks
