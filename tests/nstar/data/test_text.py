"""Bytes come back as the text that was saved."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nstar.data.delimited import CODE_PAGES
from nstar.data.text import decode

NUMBERS = "".join(f"{i * 0.37:.2f};{i}\r\n" for i in range(30_000))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("word", ["Größe", "Prix unitaire (€)", "Température °C", "São Paulo"])
def test_one_accented_word_above_or_below_many_numbers_is_kept(word, encoding):
    for text in (f"{word};Anzahl\r\n{NUMBERS}", f"Wert;Anzahl\r\n{NUMBERS}{word};1"):
        assert decode(text.encode(encoding), CODE_PAGES) == text


@pytest.mark.parametrize("word", ["café", "año", "µm", "°C", "±x½", "Høyde", "Città", "m²"])
def test_a_western_word_among_few_others_is_kept(word):
    for text in (f"{word};y\n1,5;2\n", f"arm,d\ncnn,0\n{word},8\ncnn,16\n{word},24\n"):
        assert decode(text.encode("cp1252"), CODE_PAGES) == text


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=["Cc", "Cs"]), max_size=20))
def test_any_label_in_utf_8_is_kept(label):
    text = f"arm,d\n{label},8\n"
    assert decode(text.encode(), CODE_PAGES) == text


def test_colour_codes_from_a_log_are_text():
    text = "arm,d\n\x1b[1mcnn\x1b[0m,8\n\x1a"
    assert decode(text.encode()) == text
