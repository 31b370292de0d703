import random

import pytest

from converters.errors import Ds4jaxError
from ds4jax.text import StopStrings


def run(stops, pieces):
    watcher = StopStrings(stops)
    return "".join(map(watcher.push, pieces)) + watcher.flush(), watcher.stopped


@pytest.mark.parametrize(
    ("stops", "text", "expected"),
    [
        ([], "abc", ("abc", False)),
        (["END"], "one END two END", ("one ", True)),
        (["END"], "one EN", ("one EN", False)),
        (["aab"], "aaab", ("a", True)),
        (["abcd", "bc"], "abcd", ("a", True)),
        (["bc", "abc"], "xabc", ("x", True)),
        (["😀\n"], "😀 😀\n", ("😀 ", True)),
        ("END", "DEN END", ("DEN ", True)),
    ],
)
def test_same_result_at_every_split(stops, text, expected):
    assert run(stops, text) == expected
    for cut in range(len(text) + 1):
        assert run(stops, [text[:cut], text[cut:]]) == expected


def test_overlapping_stops_give_the_same_result_whole_and_by_character():
    rng = random.Random(0)
    for _ in range(1000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        text = "".join(rng.choices("abc", k=16))
        assert run(stops, [text]) == run(stops, text)


def test_holds_back_only_what_may_begin_a_stop():
    watcher = StopStrings(["END"])
    assert [watcher.push(piece) for piece in ("the E", "N", "TRY", "END", "more")] == ["the ", "", "ENTRY", "", ""]


@pytest.mark.parametrize(("stop", "cause"), [("", "empty"), (None, "must be a string")])
def test_bad_stop_is_refused(stop, cause):
    with pytest.raises(Ds4jaxError, match=cause):
        StopStrings(["END", stop])
