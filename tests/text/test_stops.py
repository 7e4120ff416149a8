import random

import pytest

from nybble.errors import OptionError
from nybble.text import StopStrings


def test_no_part_of_a_stop_string_is_released():
    stops = StopStrings(["DEFGHIJ"])
    assert [stops.push(text) for text in ("abDEF", "G", "HI", "Jk", "l")] == ["ab", "", "", "", ""]
    assert stops.stopped
    assert stops.flush() == ""


def test_a_false_start_arrives_whole():
    stops = StopStrings(["DEFGHIJ"])
    assert [stops.push(text) for text in ("DEF", "G", "x")] == ["", "", "DEFGx"]
    assert not stops.stopped


def test_an_empty_stop_string_is_refused():
    with pytest.raises(OptionError, match="non-empty"):
        StopStrings(["a", ""])


def releasable(text, strings):
    """By brute force: what may be shown of `text`, and whether it has stopped."""
    for start in range(len(text)):
        if any(text.startswith(stop, start) for stop in strings):
            return text[:start], True
    for start in range(len(text)):
        if any(stop.startswith(text[start:]) for stop in strings):
            return text[:start], False
    return text, False


def test_matches_brute_force():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("ab🐢", k=rng.randint(shortest, longest)))

    for _ in range(3000):
        strings = [word(1, 5) for _ in range(rng.randint(0, 3))]
        stops, text, released = StopStrings(strings), "", ""
        for piece in (word(0, 4) for _ in range(6)):
            text, released = text + piece, released + stops.push(piece)
            assert (released, stops.stopped) == releasable(text, strings)
            if stops.stopped:
                break
        else:
            assert released + stops.flush() == text
