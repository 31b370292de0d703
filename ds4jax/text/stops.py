"""Ending streamed text at a stop string."""

import re
from collections.abc import Sequence

from converters import Ds4jaxError
from ds4jax.text.tokenizer import Tokenizer, check_text

STAND_INS = range(0xD801, 0xE000)  # lone surrogates, which no text holds
STAND_IN = re.compile("[\ud801-\udfff]")


class Finder:
    """Passes text through, up to the first stop string to be completed; of two that end together, the longer.

    The result does not depend on how the text is cut into pieces.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None
        self.rest = ""  # what followed it in its piece

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str) -> str:
        """Returns the text that can no longer be part of a stop string. After a stop, that is none."""
        if self.stopped:
            return ""
        text = self._held + text
        spans = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if spans:
            end, start = min(spans)
            self._held, self.found, self.rest = "", text[start:end], text[end:]
            return text[:start]
        safe = min((_unfinished_from(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Ends the text, and returns what was held back."""
        held, self._held = self._held, ""
        return held


class StopStrings(Finder):
    """A user's stop strings, checked."""

    def __init__(self, stops: Sequence[str], tokenizer: Tokenizer | None = None) -> None:
        """With a tokenizer they may hold control tokens, which have no text. Push each one's `stand_ins` for it."""
        stops = [stops] if isinstance(stops, str) else list(stops)
        for stop in stops:
            check_text(stop, "a stop string")
            if not stop:
                raise Ds4jaxError("a stop string cannot be empty")
        self.stand_ins: dict[int, str] = {}
        self._given = {stop: stop for stop in stops}
        if tokenizer:
            splits = {stop: tokenizer.split_added(stop) for stop in stops}
            tokens = {part for parts in splits.values() for part in parts if isinstance(part, int)}
            hidden = sorted(token for token in tokens if not tokenizer.spell(token, special=False))
            self.stand_ins = dict(zip(hidden, map(chr, STAND_INS), strict=False))
            for stop, parts in splits.items():
                texts = (x if isinstance(x, str) else self.stand_ins.get(x) or tokenizer.decode([x]) for x in parts)
                self._given["".join(texts) or stop] = stop
        super().__init__(list(self._given))

    def push(self, text: str) -> str:
        text = super().push(text)
        self.found = self.found and self._given[self.found]
        return STAND_IN.sub("", text)

    def flush(self) -> str:
        return STAND_IN.sub("", super().flush())


def _unfinished_from(text: str, stop: str) -> int:
    """Returns where the longest ending of `text` that begins `stop` starts: at `len(text)` if there is none."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
