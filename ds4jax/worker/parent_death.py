"""What makes a worker's process end with the front's. It comes before any slow import."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys

STACKS_SIGNAL = signal.SIGUSR1
PR_SET_PDEATHSIG = 1


def attach() -> tuple[socket.socket, int]:
    """Takes the descriptors that `Child` passed. Returns the socket to the front, and the file for stacks."""
    connection, stacks = map(int, sys.argv[-2:])
    os.set_inheritable(connection, False)
    faulthandler.enable(stacks)
    faulthandler.register(STACKS_SIGNAL, stacks)
    # A service manager signals every process at once, and the order of the shutdown is the front's to keep.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # works even if no Python code can run any more, unlike the end of the channel
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return socket.socket(fileno=connection), stacks
