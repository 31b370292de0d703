"""The command line. It exits with 2 if that is bad, and with 1 for a run that failed."""

import sys
from typing import NoReturn

import jax
import typer

from converters import Ds4jaxError
from ds4jax.cli.bench import bench
from ds4jax.cli.commands import convert, perplexity, run
from ds4jax.cli.doctor.command import doctor
from ds4jax.cli.models import models
from ds4jax.cli.plan import plan
from ds4jax.cli.serve import serve
from ds4jax.cli.tune import tune
from ds4jax.console import logging_waits, say
from ds4jax.runtime.faults import OUT_OF_MEMORY, is_out_of_memory

app = typer.Typer(
    help="Run mixture-of-experts language models far larger than the GPU.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, models, plan, convert, perplexity, tune, doctor):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(bench)
app.command(context_settings={"ignore_unknown_options": True})(serve)


def _fail(message: str, status: int) -> NoReturn:
    say(f"error: {' '.join(message.splitlines())}")
    sys.exit(status)


@logging_waits()
def execute(words: list[str]) -> NoReturn:
    try:
        sys.exit(app(words or ["--help"], prog_name="ds4jax", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except (Ds4jaxError, OSError) as error:
        _fail(str(error), 1)
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            _fail(OUT_OF_MEMORY, 1)
        cause = str(error).strip().partition("\n")[0]
        _fail(f"the device failed: {cause}; `ds4jax doctor` and --check can find the cause", 1)
