"""Ending streamed text at a stop string."""

from collections.abc import Sequence

from converters import Ds4jaxError
from ds4jax.text.tokenizer import check_text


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

    def __init__(self, stops: Sequence[str]) -> None:
        super().__init__([stops] if isinstance(stops, str) else list(stops))
        for stop in self._stops:
            check_text(stop, "a stop string")
            if not stop:
                raise Ds4jaxError("a stop string cannot be empty")


def _unfinished_from(text: str, stop: str) -> int:
    """Returns where the longest ending of `text` that begins `stop` starts: at `len(text)` if there is none."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
