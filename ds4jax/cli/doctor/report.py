"""A report's lines. They are meant to be published, so they hold nothing that names the user."""

import contextlib
import getpass
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from converters import Ds4jaxError
from ds4jax.runtime.compiles import waiting

Status = Literal["ok", "warning", "FAILED"]
_SECRET = re.compile("TOKEN|KEY|SECRET|PASSWORD", re.IGNORECASE)
_FOLDERS = re.compile(r"(?<![\w/])[~.]*/(?:[^/\n:'\"]*[^/\s:'\"]/)+")  # a folder's name may hold spaces


class Finding(NamedTuple):
    status: Status
    text: str
    advice: str = ""


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding]
    advice: str = "please report this"  # if it raises


def scrubbed(text: str) -> str:
    """For text from elsewhere, such as an error's. Of a path, only the last part is left."""
    for name, value in os.environ.items():
        if _SECRET.search(name) and len(value) >= 8:
            text = text.replace(value, "(secret)")
    text = re.sub(r"\b\w+://\S+", "(address)", text)
    with contextlib.suppress(OSError, KeyError, RuntimeError):  # a user with no name or home
        text = re.sub(rf"{re.escape(str(Path.home()))}\b", "~", text) if Path.home().name else text
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "(user)", text)
    return " ".join(_FOLDERS.sub(".../", text).split())


def findings(checks: Iterable[Check]) -> Iterator[tuple[str, Finding]]:
    for check in checks:
        try:
            with waiting(check.name):
                finding = check.run()
        except Exception as error:
            cause = str(error) if isinstance(error, Ds4jaxError) else f"{type(error).__name__}: {error}"
            finding = Finding("FAILED", scrubbed(cause)[:600], check.advice)
        yield check.name, finding


def line(name: str, finding: Finding) -> str:
    text = f"{finding.status:9}{name:18}{finding.text}" + f"\n-> {finding.advice}" * (finding.status != "ok")
    return text.replace("\n", "\n" + " " * 27)
