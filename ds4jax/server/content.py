"""A message's parts, as text. An agent sends its whole history each time, so no part is refused for its kind."""

import re
from typing import Any

from ds4jax.server.errors import Json
from ds4jax.text.values import to_json

type Content = str | list[str | Json] | Json

MEDIA = {"image": "An image", "screenshot": "An image", "audio": "Audio", "video": "A video"}
MEDIA |= {"file": "A file", "document": "A file"}


def note(kind: Any) -> str:
    """For what the model cannot read. It depends on the kind alone, so the prompt stays the same from turn to turn."""
    kind = re.sub(r"[^\w.-]", "", str(kind))[:64]
    what = next((name for word, name in MEDIA.items() if word in kind), f"A part of type {kind}")
    return f"[{what} is left out here: the model reads only text.]"


def _text(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "text" | "input_text" | "output_text"}:
            return ""
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"[The tool {name} can now be called.]"
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "document", "source": {"content": inner}} | {"type": "search_result", "content": inner}:
            return text_of(inner)
        case {"type": kind}:
            return note(kind)
    return to_json(part)


def text_of(content: Any, separator: str = "\n") -> str:
    return separator.join(map(_text, content)) if isinstance(content, list) else _text(content)
