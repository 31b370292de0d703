"""Holding an answer to a schema, a call or a thinking budget while it is drawn."""

import copy
import functools
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from converters import Ds4jaxError
from ds4jax.messages import Constraint
from ds4jax.text import Tokenizer
from ds4jax.text.calls.base import CallFormat
from ds4jax.text.trial import cause_of

if TYPE_CHECKING:
    import llguidance

TAIL_BYTES = 64  # more than any markup that is looked back for
ANY_TEXT = " \t~\t "  # only a free value takes this


class Grammar:
    """A mask has a bit for each token id, and is never all zeros. None allows any token."""

    def __init__(
        self, constraint: Constraint, tokenizer: Tokenizer, calls: CallFormat, matcher: "llguidance.LLMatcher | None"
    ) -> None:
        self._tokenizer, self._calls, self._matcher = tokenizer, calls, matcher
        self._marker = tokenizer.added.get(calls.marker)
        self._probe = tokenizer.encode(ANY_TEXT) if matcher and calls.raw_value else []
        self._end_of_reasoning, self._budget = constraint.end_of_reasoning, constraint.budget
        # In a free stretch: the text that ends it if the marker follows. The matcher is given that text alone.
        self._free_until: bytes | None = calls.lead.encode() if constraint.waits else None
        self._in_calls, self._tail, self.matched = False, b"", 0  # the tokens that the matcher has been given

    def mask(self) -> bytes | None:
        if self._end_of_reasoning is not None:
            return mask_of([self._end_of_reasoning]) if self._budget == 0 else None
        if self._matcher is None or self._free_until is not None:
            return None
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise Ds4jaxError(f"the schema could not be enforced: {cause_of(self._matcher.get_error())}")
        return mask if mask.count(0) < len(mask) else mask_of(self._tokenizer.stops)

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        """For the next token, and the one after each draft, up to the first that is not allowed or ends the turn."""
        masks, ahead = [self.mask()], copy.copy(self)
        for token in drafts:
            allowed = masks[-1] is None or any(byte >> token % 8 & 1 for byte in masks[-1][token // 8 :][:1])
            if not allowed or token in self._tokenizer.stops:
                break
            ahead.push(token)
            masks.append(ahead.mask())
        if self._matcher and ahead.matched > self.matched:
            self._matcher.rollback(ahead.matched - self.matched)
        return masks

    def push(self, token: int) -> None:
        """Every token drawn, in order, but for the one that ends the turn."""
        if self._end_of_reasoning is not None:
            self._budget = self._budget and self._budget - 1
            if token == self._end_of_reasoning:
                self._end_of_reasoning = None
        elif self._matcher is not None:
            self._matcher.consume_tokens(tokens := self._follow(token))
            self.matched += len(tokens)
            if tokens and self._in_calls and (raw := self._calls.raw_value) and raw[0] in self._tail:
                # The matcher must not be left inside a character, nor in a value that a strict tool narrows.
                is_free = self._tail[-1:].isascii() and self._matcher.validate_tokens(self._probe) == len(self._probe)
                self._free_until = raw[1] if is_free else None

    def _follow(self, token: int) -> list[int]:
        """Returns what the matcher is to be given."""
        lead = []
        if token == self._marker and self._free_until is not None and self._tail.endswith(self._free_until.strip()):
            lead, self._free_until = self._tokenizer.encode(self._free_until.decode()), None
        spelling = self._tokenizer.spell(token, special=False)
        self._tail = self._tail[-TAIL_BYTES:] + spelling
        if self._free_until is not None:
            return self._after_plain_marker()
        if token == self._marker:
            self._in_calls, self._tail = True, b""
        return [*lead, token]

    def _after_plain_marker(self) -> list[int]:
        """If the text ends with one, and at most the start of a call, the free stretch is over."""
        if self._calls.plain_marker is None:
            return []
        _, found, rest = self._tail.rpartition(self._calls.plain_marker.encode())
        if not found or not b'[{"'.startswith(rest):
            return []
        self._free_until = None
        return self._tokenizer.encode((found + rest).decode())


def mask_of(tokens: Iterable[int]) -> bytes:
    bits = sum(1 << int(token) for token in tokens)
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


class Grammars:
    """Makes them for one model, on any thread."""

    def __init__(self, tokenizer: Tokenizer, calls: CallFormat) -> None:
        self._tokenizer, self._calls, self._lock = tokenizer, calls, threading.Lock()
        self.ends = tokenizer.stops

    @functools.cached_property
    def trie(self) -> "llguidance.LLTokenizer":
        """It takes about a second to build."""
        import llguidance

        wrapper, slices = llguidance.TokenizerWrapper(_Spellings(self._tokenizer)), llguidance.LLTokenizer.json_slices()
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.stops), slices=slices)

    def start(self, constraint: Constraint, answered: Sequence[int] = ()) -> Grammar:
        matcher = None
        if constraint.grammar is not None:
            import llguidance

            with self._lock:
                trie, limits = self.trie, llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(trie, constraint.grammar, log_level=0, limits=limits)
        grammar = Grammar(constraint, self._tokenizer, self._calls, matcher)
        for token in answered:
            grammar.push(token)
        return grammar


class _Spellings:
    """A tokenizer, as llguidance takes it. Added tokens are special, so that no string in a grammar matches one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.spell(token, special=True) for token in range(tokenizer.size)]
        self.special_token_ids = sorted(tokenizer.added_ids | tokenizer.stops)
        self.eos_token_id, self.bos_token_id = min(tokenizer.stops), None

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode())
