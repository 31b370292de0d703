"""The `ds4jax` command. It exits with 2 for a bad command line, 1 for a run that failed, and 130 for Ctrl-C."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax
import typer

from converters import Ds4jaxError
from ds4jax.cli.bench import bench
from ds4jax.cli.commands import convert, perplexity, run
from ds4jax.cli.common import say

app = typer.Typer(
    help="Run mixture-of-experts language models far larger than the GPU.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, convert, perplexity):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(bench)


def _fail(message: str, status: int) -> NoReturn:
    say(f"error: {' '.join(message.splitlines())}")
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    # XLA's own default would leave a quarter of the card without experts.
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        sys.exit(app(words or ["--help"], prog_name="ds4jax", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except (Ds4jaxError, OSError) as error:
        _fail(str(error), 1)
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _fail("out of memory: try a smaller --expert-cache, --prefill-chunk or context", 1)
