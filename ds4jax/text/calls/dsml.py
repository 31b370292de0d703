"""DeepSeek V4's markup: tags like XML's, around strings with no escapes and other values in JSON."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from converters import Ds4jaxError
from ds4jax.text.calls.base import Scanner, json_rule, marked
from ds4jax.text.messages import Tool, ToolCall
from ds4jax.text.values import from_json, to_json

MARKER = "｜DSML｜"
DSML = marked(MARKER)
OPEN, CLOSE, END_CALL = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>", f"</{DSML}invoke>"
INVOKE = re.compile(rf'\s*(?:{OPEN}\s*)?<{DSML}invoke name="([^"\n]+)">\s*')
PARAMETER = re.compile(rf'<{DSML}parameter name="([^\n]*?)" string="(true|false)">')
TAG = re.compile(f"{DSML}(?:parameter|invoke|tool_calls)")


class DsmlScanner:
    def __init__(self) -> None:
        self._characters: list[str] = []
        self.closed = False

    def push(self, character: str) -> str | None:
        self._characters.append(character)
        if character != ">" or not "".join(self._characters[-len(CLOSE) :]).endswith((CLOSE, END_CALL)):
            return None
        text, self._characters = "".join(self._characters), []
        self.closed = text.endswith(CLOSE)
        return None if text.strip() == CLOSE else text


class Dsml:
    marker = MARKER
    openers: Sequence[str] = (f"\n\n{OPEN}", f"\n{OPEN}", OPEN)
    lead = "\n\n<"
    scanner: Callable[[], Scanner] = DsmlScanner
    raw_value: tuple[bytes, bytes] | None = (b'" string="true">', b"</")

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = [f"\n\n{OPEN}"]
        for call in calls:
            parameters = "\n".join(_parameter(key, value) for key, value in call.arguments.items())
            lines += [f'<{DSML}invoke name="{call.name}">', parameters, END_CALL]
        return "\n".join([*lines, CLOSE])

    def parse(self, text: str, tools: Sequence[Tool], unmark: Callable[[str], str]) -> ToolCall:
        if not (invoke := INVOKE.match(text)):
            raise Ds4jaxError("the call has no name")
        *parameters, ending = text[invoke.end() :].split(f"</{DSML}parameter>")
        if ending.strip() != END_CALL:
            raise Ds4jaxError("the call is not closed")
        arguments = {}
        for parameter in map(str.lstrip, parameters):
            if not (head := PARAMETER.match(parameter)) or TAG.search(parameter, head.end()):
                raise Ds4jaxError("a parameter's tags do not match")
            value = unmark(parameter[head.end() :])
            arguments[unmark(head[1])] = value if head[2] == "true" else from_json(value, "a parameter")
        return ToolCall(unmark(invoke[1]), arguments)

    def grammar(self, tools: Sequence[Tool], *, several: bool) -> str:
        return rf"""
calls: "\n\n<" marker "tool_calls>\n" invoke{"+" if several else ""} "</" marker "tool_calls>"
invoke: "<" marker "invoke name=\"" NAME "\">\n" ("\n" | parameter*) "</" marker "invoke>\n"
parameter: "<" marker "parameter name=\"" KEY (string | other) marker "parameter>\n"
string: "\" string=\"true\">" RAW
other: "\" string=\"false\">" value "</"
value: {json_rule({})}
NAME: {" | ".join(to_json(tool["name"]) for tool in tools)}
KEY: /[^"\n]{{1,256}}/
RAW: /(?s:.*)/ "</"
"""


def _parameter(key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    text = value if is_string else to_json(value)
    return f'<{DSML}parameter name="{key}" string="{to_json(is_string)}">{text}</{DSML}parameter>'
