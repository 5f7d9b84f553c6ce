from hypothesis import given, strategies as st

from isoflop import text

CELLS = st.text(st.characters(categories=["L", "N"], max_codepoint=0x24F), min_size=1, max_size=12)


def test_a_table_aligns_words_left_and_numbers_right():
    rows = [("web", "1.4T", "2.3 [2.2, 2.4]"), ("code and prose", "70", "12.1 [9.0, 15.2]"), ("other",)]
    assert text.table(rows, ("corpus", "tokens", "loss"), "Sources") == [
        "Sources",
        "  corpus           tokens   loss",
        "  web                1.4T   2.3 [2.2, 2.4]",
        "  code and prose       70   12.1 [9.0, 15.2]",
        "  other",
    ]


def test_what_is_empty_leaves_no_title_or_gap():
    assert text.paragraphs(["a"], text.table([], ("N",), "Runs"), text.bullets("Warnings", []), ["b"]) == "a\n\nb"


@given(st.lists(st.lists(CELLS, min_size=1, max_size=5), min_size=1, max_size=6))
def test_a_table_keeps_every_cell_in_order(rows):
    assert [line.split() for line in text.table(rows)] == rows


@given(st.lists(st.text(min_size=1), min_size=1, max_size=5))
def test_no_text_adds_a_line_or_a_control_character(lines):
    printed = text.paragraphs(lines).split("\n")
    assert list(map(len, printed)) == list(map(len, lines)) and all(map(str.isprintable, printed))


def test_a_long_path_or_option_is_not_broken():
    words = ["Give", "/data/" + "x" * 120, *["--unique-tokens"] * 20]
    assert " ".join(text.bullets("Warnings", [" ".join(words)])).split() == ["Warnings", "-", *words]


def test_counts_lists_and_intervals():
    assert [text.plural(count, "run") for count in (0, 1, 1200)] == ["0 runs", "1 run", "1,200 runs"]
    assert [text.listing("abc", most) for most in (2, 3)] == ["a, b and 1 more", "a, b, c"]
    assert text.with_interval(2.314, (2.25, 2.4), "{:.2f}".format) == "2.31 [2.25, 2.40]"
