"""The `ds4jax` command's process."""

import io
import signal
import sys
import warnings


def main() -> None:
    # Ctrl-C ends the process at once. As an exception it would wait for the compiler, or be lost in one of JAX's
    # garbage-collection hooks. Nothing needs tidying: a conversion resumes after a kill.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"

    from ds4jax import console

    console.imported("ds4jax.cli.app").execute(sys.argv[1:])  # which takes seconds, so it comes after the above
