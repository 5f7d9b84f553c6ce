import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, strategies as st

from isoflop.data.readers.documents import passages, read_documents
from isoflop.data.readers.tabular import json_documents
from isoflop.errors import UserError

TEXTS = ["first\nline", "zwei Wörter \u2028 here", "三", "last"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def read(path, content=None, column="text"):
    if content is not None:
        path.write_bytes(content)
    return [document.decode() for documents, _ in read_documents(path, column) for document in documents]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")),
        ("a.ndjson", LINES + b'{"text": null}\n{"text": " "}'),
        ("a.json.gz", gzip.compress(LINES, mtime=0)),
        ("a.jsonl.bz2", bz2.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.v1.jsonl.zst", zstandard.compress(LINES[:20]) + zstandard.compress(LINES[20:])),
        ("a.jsonl.gz", gzip.compress(LINES[:20], mtime=0) + gzip.compress(LINES[20:], mtime=0) + bytes(40_000)),
        *((name, LINES) for name in ("train.jsonl.00", "part-00000", "items.jl", "a.txt", "a.jsonl.bak", "xaa")),
        *(
            (name, gzip.compress(LINES, mtime=0))
            for name in ("part-00000.gz", "a.jsonl.00.gz", "a.json.gz-00001-of-00002")
        ),
        *((name, json.dumps([{"text": text} for text in TEXTS], indent=1).encode()) for name in ("a.json", "dump")),
        ("a.json", json.dumps(TEXTS).encode()),
        ("a.json", "".join(json.dumps({"text": text}, indent=1) for text in TEXTS).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_however_saved(tmp_path, name, content):
    assert read(tmp_path / name, content) == TEXTS


@pytest.mark.parametrize("content", ['{"version": 3}\n', "{ a; }\n{ b; }\n", "[1] A note\n", '{\n "cells": []\n}\n'])
def test_text_that_only_starts_like_json_stays_text(tmp_path, content):
    assert read(tmp_path / "a.map", content.encode()) == [content]


documents = st.lists(st.text('ab ,;"\n\t\\[]{}é😀', min_size=1).filter(str.strip), min_size=1)


@given(documents, st.sampled_from([None, 1]), st.integers(1, 40))
def test_a_json_array_is_read_wherever_its_blocks_end(texts, indent, size):
    whole = json.dumps([{"id": -1.5e10, "ok": False, "text": text} for text in texts], indent=indent)
    blocks = (whole[first : first + size] for first in range(0, len(whole), size))
    assert [text.decode() for some in json_documents(blocks, "text", "") for text in some] == texts


@given(documents, st.sampled_from(",;\t"), st.sampled_from(["", "\ufeff", "A title\r\n\r\n"]))
def test_csv_however_saved(tmp_path_factory, texts, delimiter, above):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("id", " Text"), *enumerate([*texts, "", "NA", "007"])])
    path = tmp_path_factory.getbasetemp() / "a.csv"
    assert read(path, (above + table.getvalue()).encode()) == [*texts, "NA", "007"]


def test_nested_fields(tmp_path):
    rows = [{"doc": {"id": 1, "body": {"text": text}}} for text in TEXTS] + [{"doc": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "part-00000")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("part-00000", "a.jsonl"):
        assert read(tmp_path / name, column="doc.body.text") == TEXTS
        with pytest.raises(UserError, match=r"'doc' has no column 'title'\. Its columns are 'id', 'body'"):
            read(tmp_path / name, column="doc.title")
    wrapped = json.dumps({"data": [{"text": text} for text in TEXTS]}, indent=1)
    assert read(tmp_path / "a.json", wrapped.encode(), "data.text") == TEXTS
    assert read(tmp_path / "a.jsonl", b'{"a.b": "x", "a": {"b": "y"}}', "a.b") == ["x"]


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_tables(tmp_path, kind):
    table = pa.table({"id": range(1000), "text": [*TEXTS, None] * 200})
    path = tmp_path / ("a.parquet" if kind == "parquet" else "a.arrow")
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=300)
    else:
        with getattr(pa.ipc, f"new_{kind}")(path, table.schema) as writer:
            writer.write_table(table, 300)
    assert read(path) == TEXTS * 200
    with pytest.raises(UserError, match=r"no column 'body'\. Its columns are 'id', 'text'"):
        list(read_documents(path, "body"))


def test_a_text_file_is_one_document_however_saved(tmp_path):
    assert read(tmp_path / "a.txt", "\ufeffé\r\n\r\nb\r\n".encode()) == ["é\n\nb\n"]


def test_a_large_text_file_is_cut_as_if_it_were_read_whole(tmp_path, texts):
    whole = "\n".join(texts(12_000, letters="aéb三")).encode()
    assert len(whole) > 3e6
    assert read(tmp_path / "a.txt", whole) == [passage.decode() for passage in passages(whole)]


@given(st.lists(st.tuples(st.sampled_from(["a", " ", "\n", "\n\n", "é", "😀"]), st.integers(1, 5000)), max_size=8))
def test_passages_lose_nothing_and_are_final(runs):
    text = "".join(piece * count for piece, count in runs)
    pieces = passages(text.encode())
    assert "".join(piece.decode() for piece in pieces) == text
    assert all(len(piece) <= 6144 and passages(piece) == [piece] for piece in pieces)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + b'{"text": "cut\n', r"a\.jsonl, line 5 is not valid JSON"),
        ("a.jsonl", b'{"text": "x"}\n' * 100_000 + b"oops", "line 100001 is not valid JSON"),
        ("a.jsonl", b'{"body": "x", "url": "y"}', "line 1 has no column 'text'. Its columns are 'body', 'url'"),
        ("a.jsonl", b'\n{"text": [1, 2]}', "line 2: the column 'text' holds list"),
        ("a.json", b'[{"text": "x"},\n [1]]', "line 2 is a JSON list"),
        ("a.json", b'[{"text": "x"},\n{"text": "y"}', "line 2 is not valid JSON"),
        ("a.json", b'[{"text": "x"}]\n[{"text": "y"}]', "line 2 is not valid JSON"),
        (
            "a.json",
            b"[\n" + b'{"text": "x"},\n' * 20_000 + b"{oops}" + b" " * 99 + b"]",
            "line 20002 is not valid JSON",
        ),
        ("a.jsonl", b'{"text": {"body": "x", "id": 1}}', "holds dict values.*one of text.body, text.id"),
        ("part-00000", b'{"body": "x"}\n{"body": "y"}', "line 1 has no column 'text'"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.csv", b"id;body\n1;x\n", "no column 'text'. Its columns are 'id', 'body'"),
        ("a.csv", b"id,text\n1,x\n2,one, two\n", r"line 3 is not valid CSV \(3 fields where the header has 2"),
        ("a.csv", b'id,text\n1,"cut', "line 2 is not valid CSV"),
        ("a.jsonl.gz", gzip.compress(LINES, mtime=0)[:-12], "cannot be read as jsonl.gz"),
        ("a.txt.zst", zstandard.compress(LINES * 9)[:-5], "cannot be read as text.zst"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "cannot be read as parquet"),
        ("a.arrow", b"not an arrow file", "cannot be read as arrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)
