"""DeepSeek V4's chat format. The templates in GGUF files stray from it, so they supply only its fixed prose."""

import functools
from collections.abc import Iterator
from typing import Any

from converters import Ds4jaxError
from ds4jax.text.base import ChatFormat
from ds4jax.text.calls.dsml import DSML, MARKER, Dsml
from ds4jax.text.messages import Conversation, Message, ToolCall
from ds4jax.text.sandbox import Sandbox
from ds4jax.text.tokenizer import Part, Tokenizer, check_text
from ds4jax.text.values import to_json

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
END_THINK = "</think>"
TOOLS_HEADING, EFFORT_HEADING = "## Tools", "Reasoning Effort:"

# For a file whose template lacks the texts that the model was trained on.
EXAMPLE = Dsml().write([ToolCall("NAME", {"KEY": "raw text", "OTHER_KEY": [1, "JSON"]})]).replace(DSML, MARKER)
OWN_TOOLS_TEXT = (
    f"{TOOLS_HEADING}\n\nTo use tools, end your answer with a block like this, with one invoke for each call."
    f"{EXAMPLE}\n\n### Available Tool Schemas\n\n",
    "\n\nCall no other tools, and keep to their schemas.\n",
)
OWN_EFFORT_TEXTS = {
    "high": f"{EFFORT_HEADING} High. Work through the problem in full, and check each step.\n\n",
    "max": f"{EFFORT_HEADING} Maximum. Take all the time you need, and confirm the result in a second way.\n\n",
}


class DeepSeekFormat(ChatFormat):
    end_of_reasoning = END_THINK

    def __init__(self, tokenizer: Tokenizer, template: Sandbox) -> None:
        super().__init__(tokenizer, Dsml())
        self._template = template

    def parts(self, conversation: Conversation) -> list[Part]:
        return [*self._preamble(conversation), None, *self._turns(conversation), *self._opening(conversation)]

    def _preamble(self, conversation: Conversation) -> Iterator[Part]:
        yield self._tokenizer.marker(BOS)
        if conversation.thinking and conversation.effort in OWN_EFFORT_TEXTS:
            yield self._effort_texts[conversation.effort]
        yield "\n\n".join(message.content for message in conversation.preamble)
        if conversation.tools:
            before, after = map(self._tokenizer.split_added, self._tools_text)
            yield from ("\n\n", *before, "\n".join(map(to_json, conversation.tools)), *after)

    def _turns(self, conversation: Conversation) -> Iterator[Part]:
        """There is no marker for system text, so a later system message joins the user's turn at its place."""
        marker, kept = self._tokenizer.marker, conversation.keeps_reasoning
        messages, in_user_turn = conversation.messages[len(conversation.preamble) :], False
        for i, message in enumerate(messages, 1):
            if i == len(messages):
                yield None
            if message.role == "assistant":
                yield from (marker(ASSISTANT), marker(THINK if kept else END_THINK))
                yield from (*(message.sampled or self.turn(message, reasoning=kept)), marker(EOS))
            else:
                yield from ("\n\n" if in_user_turn else marker(USER), _user_text(message))
            in_user_turn = message.role != "assistant"

    def _opening(self, conversation: Conversation) -> Iterator[Part]:
        marker = self._tokenizer.marker
        yield marker(ASSISTANT)
        if conversation.opens_reasoning:
            yield from (None, marker(THINK))  # The next prompt may lack the reasoning.
        else:
            yield from [marker(THINK)] if conversation.keeps_reasoning else []
            yield from (marker(END_THINK), conversation.begun)

    @functools.cached_property
    def _tools_text(self) -> tuple[str, str]:
        """What stands before and after the schemas."""
        probe = {"name": "probe"}
        _, heading, section = self._template_preamble(tools=[probe]).partition(TOOLS_HEADING)
        before, found, after = section.partition(to_json(probe))
        return (heading + before, after) if found and before.endswith("\n") else OWN_TOOLS_TEXT

    @functools.cached_property
    def _effort_texts(self) -> dict[str, str]:
        """The first release has a text for `max` alone."""
        texts = {effort: self._template_preamble(reasoning_effort=effort) for effort in OWN_EFFORT_TEXTS}
        texts = {effort: text if text.startswith(EFFORT_HEADING) else "" for effort, text in texts.items()}
        return texts if any(texts.values()) else OWN_EFFORT_TEXTS

    def _template_preamble(self, **variables: Any) -> str:
        try:
            messages = [{"role": "user", "content": "?"}]
            prompt = self._template.render(messages, thinking=True, enable_thinking=True, **variables)
            check_text(prompt, "the prompt")
        except Ds4jaxError:
            return ""
        preamble, found, _ = prompt.removeprefix(BOS).partition(USER)
        return preamble if found else ""


def _user_text(message: Message) -> str:
    if message.role != "tool":
        return message.content
    return f"<tool_result>{message.content.replace('</tool_result>', '&lt;/tool_result>')}</tool_result>"
