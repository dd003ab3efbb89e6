import random

import pytest

from disagg.service.router.text import Language, Transcript
from tests.service.fakes import save_language


@pytest.fixture(params=["bytes", "pieces"])
def language(request, tmp_path):
    return Language(save_language(tmp_path, request.param))


def transcribe(language, ids, stops=(), continues=True):
    transcript, parts = Transcript(language, stops, continues), []
    for id in ids:
        if not transcript.stopped:
            parts.append(transcript.add(id))
    return [*parts, transcript.finish()]


def test_text_is_cut_at_the_first_stop_that_ends_and_no_character_is_split(language):
    rng = random.Random(0)
    for _ in range(300):
        text, *stops = ("".join(rng.choices("ab é😀語", k=k)) for k in (30, 2, 3))
        parts = transcribe(language, language.encode(text, 999), stops)
        ends = sorted((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text)
        assert "".join(parts) == (text[: ends[0][1]] if ends else text)


def test_a_token_has_its_own_bytes_even_in_the_middle_of_a_character(language):
    assert b"".join(map(language.token_bytes, language.encode(" a é😀", 99))) == " a é😀".encode()


def test_bytes_that_are_no_text_lose_none_of_their_neighbours(language):
    whole = language.encode("é😀", 99)
    text = "".join(transcribe(language, [*whole[:-1], *language.encode("ab", 9), *whole[:3]]))
    assert text.startswith("é\ufffd") and "\ufffdab" in text and text.endswith("\ufffd")


def test_a_long_run_of_such_bytes_is_not_kept(language):
    stray, transcript = language.encode("é", 9)[1], Transcript(language, (), True)
    assert len("".join(transcript.add(stray) for _ in range(1000))) > 900
