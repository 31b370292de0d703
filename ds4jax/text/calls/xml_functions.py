"""Qwen's markup: a block for each call, whose tags hold bare values. Only the tool's schema tells `30` from "30"."""

import re
from collections.abc import Sequence

from ds4jax.text.calls import tags
from ds4jax.text.calls.base import MARK, marked
from ds4jax.text.calls.tags import Tag, TagFormat
from ds4jax.text.messages import Tool, ToolCall
from ds4jax.text.values import to_json

MARKER, CLOSE = "<tool_call>", "</tool_call>"
OPEN, OPEN_VALUE, CLOSE_VALUE = marked(MARKER), "<parameter=", "</parameter>"
NAMED = re.compile(r"""<(function|parameter)(?:=| name=)(["']?)(.*)\2>""")
ENDS = {CLOSE_VALUE: tags.END_VALUE, "</function>": tags.END_CALL}


class XmlFunctions(TagFormat):
    marker, lead, pads_values = MARKER, "", True
    raw_value: tuple[bytes, bytes] | None = None
    unfinished = re.compile(rf"[<{MARK}]/?[\w|]{{0,20}}|<(?:function|parameter)[= ][^\n<>{MARK}]{{0,300}}")

    def tag(self, source: str) -> Tag | None:
        if named := NAMED.fullmatch(source):
            return Tag(tags.CALL if named[1] == "function" else tags.VALUE, source, named[3])
        if source in ENDS:
            return Tag(ENDS[source], source)
        if tags.BLOCK_WORD.fullmatch(source[1:-1].removeprefix("/")):
            return Tag(tags.END_BLOCK if source[1] == "/" else tags.BLOCK, source)
        return None

    def call_tag(self, name: str) -> str:
        return f"<function={name}>"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{OPEN}{inside(call)}{CLOSE}" for call in calls)

    def grammar(self, tools: Sequence[Tool], *, several: bool) -> str:
        rules, bodies, more = [], [], r'("\n" call)*' if several else ""
        for i, tool in enumerate(tools):
            body = "" if tool.get("strict") else " parameter*"
            for j, own in enumerate(tags.properties(tool) if tool.get("strict") else ()):
                forms = ["raw"] * own.raw or [to_json(f"\n{text}\n{CLOSE_VALUE}") for text in own.choices]
                if own.json and not own.raw:
                    forms.append(rf'"\n" value_{i}_{j} "\n{CLOSE_VALUE}"')
                    rules.append(f"value_{i}_{j}: {own.json}")
                body += rf' ("{OPEN_VALUE}" {to_json(own.name)} ">" ({" | ".join(forms)}) "\n"){"?" * own.optional}'
            bodies.append(to_json(f"{tool['name']}>\n") + body)
        return rf"""
calls: "\n\n"? call {more}
call: marker "\n<function=" ({" | ".join(bodies)}) "</function>\n{CLOSE}"
parameter: "{OPEN_VALUE}" KEY ">" raw "\n"
raw[lazy]: "\n" /(?s:.*)/ "{CLOSE_VALUE}"
KEY: /[^>\n]{{1,256}}/
""" + "\n".join(rules)


def inside(call: ToolCall) -> str:
    """What stands between a call's two added tokens."""
    texts = {key: value if isinstance(value, str) else to_json(value) for key, value in call.arguments.items()}
    parameters = "".join(f"{OPEN_VALUE}{key}>\n{text}\n{CLOSE_VALUE}\n" for key, text in texts.items())
    return f"\n<function={call.name}>\n{parameters}</function>\n"
