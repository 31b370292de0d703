"""Holding an answer to a schema, a call or a thinking budget while it is drawn."""

import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from converters import Ds4jaxError
from ds4jax.chat.requests import ChatRequest
from ds4jax.chat.trial import try_grammar
from ds4jax.messages import Leeway
from ds4jax.text import ChatFormat, Tokenizer
from ds4jax.text.calls.base import CallFormat, json_rule

if TYPE_CHECKING:
    import llguidance

MAX_GRAMMAR_CHARACTERS = 65_536
TAIL_BYTES = 64  # more than any markup that the guide looks back for


class ReplyGuide:
    """Reasoning is free, within its budget. Then the matcher rules; or, if it `waits`, from the first call on."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        calls: CallFormat,
        matcher: "llguidance.LLMatcher | None",
        *,
        waits: bool,
        end_of_reasoning: int | None,
        budget: int | None,
    ) -> None:
        self._tokenizer, self._calls, self._matcher = tokenizer, calls, matcher
        self._marker = tokenizer.added.get(calls.marker)
        self._end_of_reasoning, self._budget = end_of_reasoning, budget
        # In a free stretch: the text that ends it if the marker follows. The matcher is given that text alone.
        self._free_until: bytes | None = calls.lead.encode() if waits else None
        self._in_calls, self._tail = False, b""

    @property
    def error(self) -> str:
        """Why the grammar ended the answer early, if it did."""
        return _cause(self._matcher) if self._matcher else ""

    def leeway(self) -> Leeway:
        if self._end_of_reasoning is not None:
            if self._budget == 0:
                return Leeway(self._only([self._end_of_reasoning]))
            return Leeway(tokens=self._budget, until=self._end_of_reasoning)
        if self._matcher is None:
            return Leeway()
        if self._free_until is not None:
            return Leeway(until=self._marker)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        return Leeway(allowed if allowed.any() else self._only(self._tokenizer.stops))

    def push(self, token: int) -> None:
        if self._end_of_reasoning is not None:
            self._budget = self._budget and self._budget - 1
            if token == self._end_of_reasoning:
                self._end_of_reasoning = None
        elif self._matcher is not None:
            self._follow(self._matcher, token)

    def _follow(self, matcher: "llguidance.LLMatcher", token: int) -> None:
        if token == self._marker and self._free_until is not None and self._tail.endswith(self._free_until.strip()):
            matcher.consume_tokens(self._tokenizer.encode(self._free_until.decode()))
            self._free_until = None
        spelling = self._tokenizer.spell(token, special=False)
        self._tail = self._tail[-TAIL_BYTES:] + spelling
        if self._free_until is not None:
            return
        matcher.consume_token(token)
        if token == self._marker:
            self._in_calls, self._tail = True, b""
        elif self._in_calls and self._calls.raw_value and self._calls.raw_value[0] in self._tail:
            # The matcher must not be left inside a character.
            self._free_until = self._calls.raw_value[1] if spelling[-1:].isascii() else None

    def _only(self, tokens: Iterable[int]) -> Bool[np.ndarray, " vocab"]:
        allowed = np.zeros(self._tokenizer.size, bool)
        allowed[list(tokens)] = True
        return allowed


class Guides:
    """Makes the guides for one model."""

    def __init__(self, tokenizer: Tokenizer, chat: ChatFormat) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        self._lock = threading.Lock()
        self._trie: llguidance.LLTokenizer | None = None

    def guide(self, request: ChatRequest, *, thinking: bool) -> ReplyGuide | None:
        grammar = self._grammar(request)
        if grammar is None and not (thinking and request.thinking_budget is not None):
            return None
        return ReplyGuide(
            self._tokenizer,
            self._chat.calls,
            None if grammar is None else self._matcher(grammar),
            waits=request.schema is None and request.tool_choice != "required",
            end_of_reasoning=self._tokenizer.marker(self._chat.end_of_reasoning or "") if thinking else None,
            budget=request.thinking_budget,
        )

    def _grammar(self, request: ChatRequest) -> str | None:
        required, rules = request.tool_choice == "required", {}
        if request.schema is not None and not required:
            rules["answer"] = f"answer: {json_rule(request.schema)}"
        if request.tools and request.tool_choice != "none" and (required or rules or not request.parallel_calls):
            tools = [tool for tool in request.tools if request.tool_name in (None, tool["name"])]
            if not required:  # A call that is the model's own choice is not refused for its tool's schema.
                tools = [{"name": tool["name"], "parameters": {}} for tool in tools]
            several = request.parallel_calls and request.tool_name is None
            rules["calls"] = self._chat.calls.grammar(tools, several=several)
        return "\n".join([f"start: {' | '.join(rules)}", *rules.values()]) if rules else None

    def _matcher(self, grammar: str) -> "llguidance.LLMatcher":
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise Ds4jaxError(f"the schema is too large to enforce: the limit is {MAX_GRAMMAR_CHARACTERS:,} characters")
        try_grammar(f"{grammar}\nmarker: <[0]>")
        if "\ncalls:" in grammar:
            grammar += f"\nmarker: <[{self._tokenizer.marker(self._chat.calls.marker)}]>"
        import llguidance

        with self._lock:
            if self._trie is None:
                wrapper = llguidance.TokenizerWrapper(_Spellings(self._tokenizer))
                slices = llguidance.LLTokenizer.json_slices()
                self._trie = llguidance.LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.stops), slices=slices)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._trie, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise Ds4jaxError(f"the schema cannot be enforced: {_cause(matcher)}")
        return matcher


class _Spellings:
    """A tokenizer, as llguidance takes it. Added tokens are special, so that no string in a grammar matches one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.spell(token, special=True) for token in range(tokenizer.size)]
        self.special_token_ids = sorted(tokenizer.added_ids | tokenizer.stops)
        self.eos_token_id, self.bos_token_id = min(tokenizer.stops), None

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode())


def _cause(matcher: "llguidance.LLMatcher") -> str:
    """One line, without the excerpt of the grammar that follows it."""
    message = re.split(r"\n *[0-9]+ \||<non-verbose/>|, traceback:", matcher.get_error())[0]
    return " ".join(message.rpartition("JSON schema: ")[2].split())[:200]
