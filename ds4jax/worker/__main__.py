"""A worker's process."""

import faulthandler
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import NoReturn

from ds4jax.worker.parent_death import tether


def main() -> NoReturn:
    channel, inbox, stacks = tether()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"

    from converters import Ds4jaxError
    from ds4jax.cli.loading import Loading
    from ds4jax.runtime.faults import OUT_OF_MEMORY, is_out_of_memory
    from ds4jax.scheduler.sequence import error_text
    from ds4jax.worker.relay import Relay

    def leave(status: int) -> NoReturn:
        """An ordinary exit would wait for the compiler, or for a device that no longer answers."""
        channel.flush()
        sys.stderr.flush()
        os._exit(status)

    def on_fatal(error: Exception) -> NoReturn:
        os.write(stacks, "".join(["The error came from:\n", *traceback.format_tb(error.__traceback__)]).encode())
        faulthandler.dump_traceback(stacks)
        channel.send("fatal", error_text(error))
        leave(1)

    try:
        _, options = inbox.get()
        cache = options["cache"] | {"folder": (folder := options["cache"]["folder"]) and Path(folder)}
        with Loading(**options["loading"]).engine(options["model"], **options["engine"]) as engine:
            Relay(engine, channel, on_fatal=on_fatal, **cache).serve(inbox)
    except Exception as error:
        if isinstance(error, Ds4jaxError | OSError):
            channel.send("failed", str(error))
        elif is_out_of_memory(error):
            channel.send("failed", OUT_OF_MEMORY)
        else:
            traceback.print_exc()
            channel.send("failed", error_text(error))
        leave(1)
    leave(0)


main()
