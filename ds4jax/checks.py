"""Refusing bad arguments at once, by name."""

import itertools
import math
import numbers
import re
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int32

from converters import Ds4jaxError
from pallas_kernels import KERNELS

MAX_CHUNK = 32768
MAX_PARALLEL = 32
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Ds4jaxError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}")
    return value


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise Ds4jaxError(f"{name} must be a whole number {span}, not {value!r}")
    return int(value)


def real(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < least or not value <= most:
        raise Ds4jaxError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def _size(text: str) -> int | None:
    size = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?((?:[kmgt]i?)?)b", text)
    return int(float(size[1]) * _UNITS[size[2]]) if size else None


def limit_bytes(name: str, value: Any) -> int | None:
    """Reads "auto" as None, or a size such as "16GiB"."""
    if (size := _size(text := str(value).strip().lower())) is None and text != "auto":
        raise Ds4jaxError(f"{name} must be 'auto' or a size such as '16GiB', not {value!r}")
    return size


def chunk_setting(name: str, value: Any) -> tuple[bool, int | None]:
    """Whether the plan may choose a smaller chunk, and the largest that it may take if that is given."""
    match = re.fullmatch(r"auto|(?:auto:)?([0-9]{1,9})", text := str(value).strip().lower())
    if not match or (match[1] and not 1 <= int(match[1]) <= MAX_CHUNK):
        raise Ds4jaxError(f"{name} must be 'auto', N or 'auto:N', with N from 1 to {MAX_CHUNK:,}, not {value!r}")
    return text.startswith("auto"), int(match[1]) if match[1] else None


def parallel_setting(name: str, value: Any) -> int | None:
    """Reads "auto" as None, or a count."""
    if (text := str(value).strip().lower()) == "auto":
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_PARALLEL:
        raise Ds4jaxError(f"{name} must be 'auto' or a whole number from 1 to {MAX_PARALLEL}, not {value!r}")
    return int(text)


def budget_bytes(name: str, value: Any, expert_bytes: float = 1) -> int | None:
    """Reads "auto" as None, a size such as "12GiB", or a count of experts."""
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if re.fullmatch(r"[0-9]{1,18}", text):
        return math.ceil(int(text) * expert_bytes)
    if (size := _size(text)) is not None:
        return size
    raise Ds4jaxError(f"{name} must be 'auto', a size such as '12GiB', or a count of experts, not {value!r}")


def token_ids(tokens: Any, vocab: int) -> Int32[np.ndarray, " tokens"]:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        ids = np.asarray(None)
    if ids.shape == (0,):
        raise Ds4jaxError("there are no tokens: at least one is needed")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise Ds4jaxError("tokens must be a flat sequence of whole numbers; engine.tokenizer.encode makes one of text")
    if (outside := ids[(ids < 0) | (ids >= vocab)]).size:
        raise Ds4jaxError(f"token {outside[0]} is outside the vocabulary of {vocab:,}")
    return ids.astype(np.int32)


def split_setting(name: str, value: Any) -> tuple[int, ...] | None:
    """The first layer of each card but the first: none for None. Reads "auto" as None."""
    if value is None:
        return ()
    text = ",".join(map(repr, value)) if isinstance(value, list | tuple) else str(value).strip().lower()
    if text == "auto":
        return None
    if not re.fullmatch(r"[0-9]{1,9}( ?, ?[0-9]{1,9})*", text):
        raise Ds4jaxError(f"{name} must be 'auto', a layer's number, or several such as '16,32'; not {value!r}")
    starts = tuple(map(int, text.split(",")))
    if any(start >= end for start, end in itertools.pairwise((0, *starts))):
        raise Ds4jaxError(f"{name} {text} leaves a card with no layer: the numbers must rise, from 1 or more")
    return starts


def kernels_off(name: str, value: Any) -> frozenset[str]:
    """Reads "all", "none", those to turn off as in "-attention,-moe", or the only ones to use as in "matmul,moe"."""
    words = [word.strip() for word in value.lower().split(",")] if isinstance(value, str) else [""]
    if words in (["all"], ["none"]):
        return frozenset(KERNELS if words == ["none"] else ())
    if {*words} <= {*KERNELS}:
        return frozenset(KERNELS) - {*words}
    if {*words} <= {f"-{kernel}" for kernel in KERNELS}:
        return frozenset(word[1:] for word in words)
    raise Ds4jaxError(
        f"{name} must be 'all', 'none', or a list such as '-attention,-moe' from {', '.join(KERNELS)}; not {value!r}"
    )


def address(name: str, value: str) -> None:
    if not (match := re.fullmatch(r"[\w.:\[\]-]+:([0-9]{1,5})", value, re.ASCII)) or not 0 < int(match[1]) < 65536:
        raise Ds4jaxError(f"{name} must be a host and a port, such as node1:7100, not {value!r}")


def checked_seed(seed: int | None) -> int:
    return secrets.randbits(64) if seed is None else whole("seed", seed, -(2**63), 2**64 - 1) % 2**64
