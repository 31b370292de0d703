"""Text to token ids and back."""

import codecs
import functools
import hashlib
import itertools
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import tokenizers

from converters import Ds4jaxError, Vocabulary
from converters.arguments import boolean
from ds4jax.text.bpe import BYTE_OF_SYMBOL, build_encoder, token_bytes

# Reasoning and tool calls are found by these, and model files disagree on whether they are control tokens.
ALWAYS_SHOWN = ("<think>", "</think>", "｜DSML｜", "<|tool_call|>", "<tool_call>", "</tool_call>")
LONG_TEXT, LONGEST_SLICE = 20_000, 1 << 18  # characters
# Every architecture's patterns split text here, whatever lies on either side.
WORD_END = re.compile(r"(?<=[^\W_])[\s!-/:-@\[-`{-~、。，]|(?<=[A-Za-z])[0-9]")
MAX_ADDED_LENGTH, MAX_ADDED_TOTAL = 128, 1 << 18  # characters, of one added token and of all

type Part = str | int | None  # plain text, a token, or a place whose position among the tokens is wanted


class TextStream:
    """Decodes token by token, holding back the bytes of a character until it is complete."""

    def __init__(self, spell: Callable[[SupportsIndex], bytes]) -> None:
        self._spell = spell
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: SupportsIndex) -> str:
        """Returns the text that `token` completes, which may be none."""
        return self._decoder.decode(self._spell(token))

    def flush(self) -> str:
        """Ends the text: an unfinished character becomes U+FFFD."""
        return self._decoder.decode(b"", final=True)


class Tokenizer:
    """A model's byte-level BPE tokenizer. `architecture` picks the patterns that split text before merging."""

    def __init__(self, vocabulary: Vocabulary, architecture: str) -> None:
        _check_vocabulary(vocabulary)
        self.size: int = len(vocabulary.tokens)
        self.bos: int | None = vocabulary.bos
        self.stops: frozenset[int] = frozenset(vocabulary.stops)

        self._tokens = vocabulary.tokens
        self.added_ids = frozenset([*vocabulary.control, *vocabulary.user_defined])
        self.added: dict[str, int] = {self._tokens[i]: i for i in sorted(self.added_ids) if self._tokens[i]}
        self._hidden = {i for i in (*vocabulary.control, *self.stops) if self._tokens[i] not in ALWAYS_SHOWN}
        self._encoder = build_encoder(vocabulary, architecture)
        self._missing_bytes = {b for symbol, b in BYTE_OF_SYMBOL.items() if self._encoder.token_to_id(symbol) is None}

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Returns the ids of `text`, with no BOS or markers. Only with `special` are added tokens recognised."""
        check_text(text, "the text")
        return self.encode_parts(self.split_added(text) if boolean("special", special) else [text])

    def encode_parts(self, parts: Iterable[Part]) -> list[int]:
        """Encodes plain text mixed with ids. Neighbouring strings count as one."""
        return self.encode_with_places(parts)[0]

    def encode_with_places(
        self, parts: Iterable[Part], check: Callable[[list[int], list[int]], None] = lambda ids, more: None
    ) -> tuple[list[int], list[int]]:
        """Also returns, for each None among the parts, how many tokens lie wholly before it.

        `check` is shown the ids so far and the next slice's, and may raise.
        """
        ids: list[int] = []
        places: list[int] = []
        for more, own in self.encode_slices(parts):
            check(ids, more)
            places += [len(ids) + place for place in own]
            ids += more
        return ids, places

    def encode_slices(self, parts: Iterable[Part]) -> Iterator[tuple[list[int], list[int]]]:
        """The same, a slice at a time: the library takes 170 bytes for each character, and cannot be interrupted."""
        for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str | None)):
            run: list[Any] = list(group)
            if not is_text:
                yield list(map(int, run)), []
                continue
            ends = itertools.accumulate(len(part or "") for part in run)
            offsets = [end for end, part in zip(ends, run, strict=True) if part is None]
            text = "".join(filter(None, run))
            for start, end in itertools.pairwise(_cuts(text)):
                encoding = self._encode_plain(text[start:end])
                found = (encoding.char_to_token(x - start) for x in offsets if start <= x < end + (end == len(text)))
                yield encoding.ids, [len(encoding) if index is None else index for index in found]

    def spellable(self, text: str) -> str:
        """With U+FFFD for each character that the vocabulary cannot spell, or `?` if that is one."""
        if self._missing_bytes.isdisjoint(text.encode() if self._missing_bytes else b""):
            return text
        other = "\ufffd" if self._missing_bytes.isdisjoint("\ufffd".encode()) else "?"
        return text.translate({ord(c): other for c in set(text) if not self._missing_bytes.isdisjoint(c.encode())})

    def marker(self, text: str) -> int:
        """Returns the id of an added token that a chat format needs."""
        if text not in self.added:
            raise Ds4jaxError(f"the model's vocabulary lacks the chat marker {text}")
        return self.added[text]

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """Equal where ids mean the same."""
        return hashlib.sha256(json.dumps([self._tokens, sorted(self.added_ids)]).encode()).digest()

    def split_added(self, text: str) -> list[str | int]:
        """Returns the ids of the added tokens in `text`, and the text around them."""
        return [self.added[part] if i % 2 else part for i, part in enumerate(self.added_pattern.split(text))]

    @functools.cached_property
    def added_pattern(self) -> re.Pattern[str]:
        """Matches the text of an added token, the longest where several begin at one place."""
        return re.compile(f"({_longest_of(sorted(self.added)) if self.added else '(?!)'})")

    def decode(self, tokens: Iterable[SupportsIndex], *, special: bool = False) -> str:
        """Returns the text, with U+FFFD for invalid bytes. Only with `special` do control and stop tokens show."""
        if not isinstance(tokens, Iterable):
            raise Ds4jaxError(f"tokens must be a sequence of ids, not {type(tokens).__name__}")
        special = boolean("special", special)
        return b"".join(self.spell(token, special=special) for token in tokens).decode(errors="replace")

    def stream(self, *, special: bool = False) -> TextStream:
        """Returns a decoder whose pieces join to `decode` of all the tokens pushed."""
        return TextStream(functools.partial(self.spell, special=boolean("special", special)))

    def _encode_plain(self, text: str) -> tokenizers.Encoding:
        # The library drops a byte that has no token without a word, and Granite lacks a few.
        if self._missing_bytes and not self._missing_bytes.isdisjoint(text.encode()):
            character = next(c for c in text if not self._missing_bytes.isdisjoint(c.encode()))
            raise Ds4jaxError(f"the model's vocabulary cannot spell the character U+{ord(character):04X}")
        if len(text) > LONG_TEXT:  # Only a batch lets go of the interpreter's lock, which decoding threads need.
            return self._encoder.encode_batch([text], add_special_tokens=False)[0]
        return self._encoder.encode(text, add_special_tokens=False)

    def spell(self, token: SupportsIndex, *, special: bool) -> bytes:
        """Returns one token's bytes, which may be part of a character."""
        try:
            index = operator.index(token)
        except TypeError:
            raise Ds4jaxError(f"a token id must be an integer, not {type(token).__name__}") from None
        if not 0 <= index < self.size:
            raise Ds4jaxError(f"token id {index} is outside the vocabulary, 0 to {self.size - 1}")
        if index in self._hidden and not special:
            return b""
        return self._tokens[index].encode() if index in self.added_ids else token_bytes(self._tokens[index])


def _cuts(text: str) -> Iterator[int]:
    """From 0 to the end. Only a slice with no end of a word in it is cut where that may change a token."""
    yield (place := 0)
    while place + LONGEST_SLICE < len(text) or WORD_END.search(text, place + LONG_TEXT + 1):
        found = WORD_END.search(text, place + LONG_TEXT + 1, place + LONGEST_SLICE)
        yield (place := found.start() if found else place + LONGEST_SLICE)
    yield len(text)


def check_text(text: object, name: str) -> None:
    """Refuses all but a string that UTF-8 can hold. `name` is what the error calls it."""
    if not isinstance(text, str):
        raise Ds4jaxError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = f"U+{ord(text[error.start]):04X} at character {error.start}"
        raise Ds4jaxError(f"{name} is not valid Unicode: it has a lone surrogate, {found}") from None


def _longest_of(texts: list[str]) -> str:
    """A pattern for sorted texts, as a tree of their beginnings: a flat list would try each of them at each place."""
    if len(texts) == 1:
        return re.escape(texts[0])
    runs = itertools.groupby(filter(None, texts), operator.itemgetter(0))
    branches = [re.escape(first) + _longest_of([text[1:] for text in run]) for first, run in runs]
    return f"(?:{'|'.join(branches)}{'' if texts[0] else '|'})"


def _check_vocabulary(vocabulary: Vocabulary) -> None:
    size = len(vocabulary.tokens)
    if not size:
        raise Ds4jaxError("damaged vocabulary: it has no tokens")
    check_text("".join(vocabulary.tokens), "damaged vocabulary: a token")
    named = {
        "control": vocabulary.control,
        "user-defined": vocabulary.user_defined,
        "stop": vocabulary.stops,
        "BOS": [] if vocabulary.bos is None else [vocabulary.bos],
    }
    for kind, ids in named.items():
        for token in ids:
            if not 0 <= token < size:
                raise Ds4jaxError(f"damaged vocabulary: {kind} token {token} is not among its {size} tokens")
    lengths = [len(vocabulary.tokens[token]) for token in (*vocabulary.control, *vocabulary.user_defined)]
    if max(lengths, default=0) > MAX_ADDED_LENGTH or sum(lengths) > MAX_ADDED_TOTAL:
        limit = f"{MAX_ADDED_LENGTH} characters each, or {MAX_ADDED_TOTAL:,} in all"
        raise Ds4jaxError(f"damaged vocabulary: its added tokens pass the limit of {limit}")
