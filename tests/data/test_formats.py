"""The same documents give the same tokens, however they were saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import struct
import sys
import zipfile
from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.corpus import is_tokenised
from devkit.data.formats import files
from devkit.data.formats.records import read_records
from devkit.data.formats.registry import FORMATS
from tests.support import checkpoint_kit as kit
from tests.support.data_inputs import LFS_POINTER, write
from tests.support.data_kit import END, corpus, packed, tokens

DOCUMENTS = [
    "Plain, with a comma; and more.",
    'Two\nlines "quoted"\tand tabbed',
    "007",
    "NA",
    "<|endoftext|>",
    "é 漢字 🙂",
    "1e3",
]
TABLE = pa.table({"id": range(len(DOCUMENTS)), "text": DOCUMENTS})
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
RECORDS = [{"text": text} for text in DOCUMENTS]
ZSTD = pa.compress(JSONL.encode(), "zstd", asbytes=True)


def table_text(documents=DOCUMENTS, separator=",", header="text"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([("id", header), *enumerate(documents)])
    return text.getvalue()


def _arrow(write):
    sink = io.BytesIO()
    write(TABLE, sink)
    return sink.getvalue()


def _arrow_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def _zip(table, sink):
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("inner/a.jsonl", JSONL)


FILES = {
    "a.jsonl": JSONL,
    "a.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2),
    "strings.json": json.dumps(DOCUMENTS),
    "columns.json": json.dumps({"text": DOCUMENTS}),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in DOCUMENTS]}),
    "a.csv": table_text(),
    "a.tsv": table_text(separator="\t"),
    "a.parquet": _arrow(pq.write_table),
    "a.feather": _arrow(pyarrow.feather.write_feather),
    "a.arrow": _arrow(_arrow_stream),
    "a.zip": _arrow(_zip),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(table_text().encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "frames.jsonl.zst": b"".join(pa.compress(part.encode(), "zstd", asbytes=True) for part in (JSONL[:50], JSONL[50:])),
    "pzstd.jsonl.zst": struct.pack("<III", 0x184D2A50, 4, len(ZSTD)) + ZSTD,
    # A frame that declares a window of 2 GiB, and holds one stored block.
    "long.jsonl.zst": ZSTD[:4] + b"\0\xa8" + (len(JSONL.encode()) * 8 + 1).to_bytes(3, "little") + JSONL.encode(),
    "a.jsonl.lz4": pa.compress(JSONL.encode(), "lz4", asbytes=True),
    "unpacked-by-a-browser.jsonl.gz": JSONL,
    "compressed-unsaid.jsonl": gzip.compress(JSONL.encode()),
    "described.json": json.dumps({"text": "About these stories. " * 40, "data": RECORDS}),
    "tagged.json": json.dumps({"tags": ["a", "b"], "stories": RECORDS}),
    "twice-wrapped.json": json.dumps({"result": {"rows": RECORDS}}),
    "by-id.json": json.dumps({f"id{number}": record for number, record in enumerate(RECORDS)}),
    "a.parquet.gz": gzip.compress(_arrow(pq.write_table)),
    "marked.jsonl": JSONL.encode("utf-8-sig"),
    "marked.csv": table_text().encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf32.tsv": table_text(separator="\t").encode("utf-32"),
    "windows.jsonl": JSONL.replace("\n", "\r\n"),
    "windows.csv": table_text().replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "semicolons.csv": table_text(separator=";"),
    "tabs.csv": table_text(separator="\t"),
    "title.csv": "My stories, all of them\n\n" + table_text(),
    "capital.csv": table_text(header="Text"),
    "capital.jsonl": JSONL.replace('"text"', '"Text"'),
    "UPPER.JSONL": JSONL,
    "mes données [1].csv": table_text(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file(tmp_path, name):
    assert tokens(write(tmp_path, name, FILES[name])) == packed(DOCUMENTS)


def test_a_folder_and_a_glob_of_text_files(tmp_path):
    for number, text in enumerate(DOCUMENTS):
        write(
            tmp_path, f"deep/{number}.txt", text.replace("\n", "\r\n").encode("utf-16" if number % 2 else "utf-8-sig")
        )
    write(tmp_path, "README.md", "About the data")
    write(tmp_path, "deep/._0.txt", b"\0\5\x16\7")
    assert tokens(tmp_path) == tokens(tmp_path / "**" / "*.txt") == packed(DOCUMENTS)


def test_a_saved_dataset_and_its_slices(tmp_path):
    splits = {"train": {"text": DOCUMENTS}, "test": {"text": ["held out"]}}
    datasets.DatasetDict({name: datasets.Dataset.from_dict(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path
    )
    assert tokens(tmp_path) == packed(DOCUMENTS)
    assert tokens(tmp_path, split="train[1:3]+test") == packed([*DOCUMENTS[1:3], "held out"])


def test_a_dataset_repository_with_configs_and_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    card = "---\nconfigs:\n- config_name: en\n  data_files: en/*.csv\n- config_name: fr\n  data_files: fr/*.csv\n---\n"
    folder = write(tmp_path, "repo/README.md", card).parent
    numbers = [f"{number:03}" for number in range(200)]
    write(folder, "en/a.csv", table_text())
    write(folder, "fr/a.csv", table_text(numbers))
    assert tokens(folder, data_config="en") == packed(DOCUMENTS)
    assert tokens(folder, data_config="fr", split="train[:1%]") == packed(numbers[:2])
    with pytest.raises(Refusal, match=r"--data-config.*'en', 'fr'"):
        corpus(folder)
    with pytest.raises(Refusal, match="no split 'dev'"):
        corpus(folder, data_config="en", split="dev")


def test_every_format_gives_the_same_losses(tmp_path):
    names = ("a.jsonl", "windows.csv", "a.parquet")
    for name in names:
        flags = ("--model-set", "vocab_size=257", "--steps", 2)
        kit.train(tmp_path / f"run-{name}", *flags, data=write(tmp_path, name, FILES[name]))
    first, *others = (kit.numbers(tmp_path / f"run-{name}") for name in names)
    assert others == [first, first]


def test_empty_and_null_rows_are_skipped_and_counted(tmp_path):
    said = []
    assert tokens(write(tmp_path, "a.jsonl", '{"text": null}\n{"text": " "}\n{}\n' + JSONL), said=said) == packed(
        DOCUMENTS
    )
    assert "skipped 3 empty or null documents" in said[-1]


def test_an_encoding_and_a_column_can_be_named(tmp_path):
    path = write(tmp_path, "a.csv", table_text(["café", "naïve"], header="body").encode("cp1252"))
    assert tokens(path, encoding="cp1252", text_column="body") == packed(["café", "naïve"])


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", "", "holds no text"),
        ("a.txt", "x", "has 1 token, but one window"),
        ("a.txt", "fine\ncafé\n".encode("cp1252"), "a.txt, line 2: .* --encoding cp1252"),
        ("a.txt", bytes(range(256)) * 9 + bytes(999), "binary or corrupt"),
        ("a.csv", table_text(header="body"), "a.csv, line 1 has no column .* 'id', 'body'.*--text-column"),
        ("a.csv", "id,text\n1,fine\n2,one, too many\n", "line 3: the row has 3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n', "line 2: a quoted cell"),
        ("a.jsonl", JSONL + '{"text": "cut sho', "line 8: .* not valid JSON"),
        ("a.jsonl", '{"text": ["a"]}\n{"text": ["b"]}', "holds a list"),
        ("a.jsonl", json.dumps({"text": "x" * 2000}), "line 1: a record is over the limit of 1,000"),
        ("a.parquet", FILES["a.parquet"][:-9], "corrupt or cut short"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-20], "corrupt or cut short"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-20], "corrupt or cut short"),
        ("a.csv", "id,kind,body\n1,text,Hello\n", "line 1 has no column named 'text'"),
        ("a.dat", bytes([5, 0, 70, 0]) * 50, "binary or corrupt"),
        ("a.npy", b"\x93NUMPY" + bytes(99), "NumPy array"),
        ("a.txt", LFS_POINTER, "a.txt is a Git LFS pointer.*git lfs pull"),
        ("a.parquet", LFS_POINTER, "a.parquet is a Git LFS pointer"),
        ("a.zip", LFS_POINTER, "a.zip is a Git LFS pointer"),
        ("a.bin", LFS_POINTER, "a.bin is a Git LFS pointer"),
        ("a.bin", FILES["a.zip"], "zip archive, such as torch.save"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 201 + "]" * 201 + "}", "line 1: .* more than 200 deep"),
        ("a.json", '{"a":' * 100_000, "more than 200 deep"),
        ("a.jsonl", JSONL + JSONL.replace('"text"', '"content"'), "line 8: .* no 'text' .* has 'content'"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "--text-column train.text"),
        ("a.json", json.dumps({"text": "About", "stories": RECORDS}), "--text-column stories.text, or"),
        ("a.jsonl", '{"input_ids": [1, -100]}\n' * 2, "not text or token ids"),
        ("a.jsonl", '{"input_ids": [1, 300]}\n' * 2, "token id 300"),
        ("a.bin", (77).to_bytes(8, "little") * 50, "64-bit"),
        ("a.bin", bytes(101), "101 bytes, which is not a whole number of uint16"),
        ("a.bin", b"\x2c\x01" * 50, "token id 300, .* 301 rows .* has 257"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_data_is_refused_with_its_place(tmp_path, monkeypatch, name, content, said):
    monkeypatch.setattr(files, "RECORD_LIMIT", 1000)
    with pytest.raises(Refusal, match=said):
        corpus(write(tmp_path, name, content))


def test_without_packing_a_real_end_of_text_counts_and_padding_does_not(tmp_path):
    found = corpus(write(tmp_path, "a.json", '["ab", "abcdefg"]'), packing=False, seq_len=4)
    assert found.train.read([0, 1])[1].tolist() == [[98, END, -100, -100], [98, 99, 100, 101]]
    assert "66.6% of the training tokens are trained on" in found.summary


def test_a_named_encoding_leaves_a_folders_utf8_files_alone(tmp_path):
    for name, encoding in (("a.txt", "cp1252"), ("b.txt", "utf-8")):
        write(tmp_path, name, "café au lait".encode(encoding))
    assert tokens(tmp_path, encoding="cp1252") == packed(["café au lait"] * 2)


def test_the_outermost_name_gives_a_files_split_and_runs_are_not_data(tmp_path):
    for name in ("train/a.txt", "train/the-test.txt", "eval.txt", "runs/a/run.json", "runs/a/metrics.jsonl"):
        write(tmp_path, name, name)
    assert tokens(tmp_path) == packed(["train/a.txt", "train/the-test.txt"])
    write(tmp_path, "notes.txt", "notes")
    assert tokens(tmp_path) == packed(["notes", "train/a.txt", "train/the-test.txt"])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["hi", "Привет, как дела? Это тест.\n" * 9, "一个 测试 文本 abc def\n" * 9])
def test_utf16_without_a_mark_is_refused_until_its_encoding_is_named(tmp_path, text, encoding):
    path = write(tmp_path, "a.txt", text.encode(encoding))
    with pytest.raises(Refusal, match="--encoding utf-16-le"):
        corpus(path)
    assert tokens(path, encoding=encoding) == packed([text])


@pytest.mark.parametrize(
    "cells",
    [
        ['"Well, he said', "and so on", "and on", 'to the end"'],
        ['"Quoted as a whole"', 'a 5" nail'],
        ['"Yes," she said', "plain"],
    ],
)
def test_a_tsv_may_have_no_quoting(tmp_path, cells):
    text = "id\ttext\n" + "".join(f"{number}\t{cell}\n" for number, cell in enumerate(cells))
    assert tokens(write(tmp_path, "a.tsv", text)) == packed(cells)


def test_a_dot_leads_to_the_records_and_a_documents_own_parts_are_not_records(tmp_path):
    path = write(tmp_path, "a.json", json.dumps({"train": RECORDS, "test": [{"text": "held out"}]}))
    assert tokens(path, text_column="train.text") == packed(DOCUMENTS)
    path = write(tmp_path, "b.jsonl", "".join(json.dumps({"row": record}) + "\n" for record in RECORDS))
    assert tokens(path, text_column="row.text") == packed(DOCUMENTS)
    path = write(tmp_path, "c.json", json.dumps({"text": "one two", "segments": [{"text": "one"}, {"text": "two"}]}))
    assert tokens(path, said=(said := [])) == packed(["one two"])
    assert "'segments' are left out" in said[-1]


def test_only_the_first_row_may_have_another_key(tmp_path):
    header = '{"about": "stories"}\n'
    assert tokens(write(tmp_path, "a.jsonl", header + JSONL)) == packed(DOCUMENTS)
    with pytest.raises(Refusal, match="line 8: the row has no 'text'"):
        tokens(path := write(tmp_path, "b.jsonl", JSONL + header))
    assert tokens(path, stored={"fingerprint": "of release 0.2", "rules": 3}) == packed(DOCUMENTS)


def test_rows_with_another_key_can_be_left_out_on_purpose(tmp_path):
    path = write(tmp_path, "a.jsonl", JSONL + JSONL.replace('"text"', '"content"'))
    assert tokens(path, text_column="text", said=(said := [])) == packed(DOCUMENTS)
    assert "line 8 has 'content'" in "".join(said)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.json", "saved"])
def test_token_ids_train_as_they_are_without_their_padding(tmp_path, name):
    columns = {"input_ids": [[5, 70_000, 7], [0, 8, 9], [3, 4, 0]], "attention_mask": [[1, 1, 1], [0, 1, 1], [1, 1, 0]]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    write(tmp_path, "a.jsonl", "".join(json.dumps(row) + "\n" for row in pa.table(columns).to_pylist()))
    write(tmp_path, "a.json", json.dumps(columns))
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    assert is_tokenised(Settings(data=str(tmp_path / name)))
    assert tokens(tmp_path / name, vocab_size=70_001) == [5, 70_000, 7, 8, 9, 3, 4]
    rows = corpus(tmp_path / name, vocab_size=70_001, packing=False, seq_len=2).train
    assert rows.read([0, 1, 2])[1].tolist() == [[70_000, 7], [9, -100], [4, -100]]


@pytest.mark.parametrize("form", ["", "**/*", "zip"])
def test_files_about_the_data_are_left_out_and_named(tmp_path, form):
    sums = ("ab12" * 16 + "  data/a.jsonl\n") * 3
    about = {"README_zh.md": "About", "LICENSE.txt": "MIT", "sha256sums.txt": sums, "metadata.json": '{"rows": 7}'}
    for name, content in {**about, "list.txt": sums, "data/a.jsonl": JSONL}.items():
        write(tmp_path / "repo", name, content)
    data = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "repo") if form == "zip" else tmp_path / "repo" / form
    assert tokens(data, said=(said := [])) == packed(DOCUMENTS)
    assert all(name in "".join(said) for name in (*about, "list.txt"))


def test_a_clone_is_refused_only_for_the_pointers_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    card = "---\nconfigs:\n- config_name: en\n  data_files: en/*.txt\n- config_name: fr\n  data_files: fr/*.txt\n---\n"
    for name, content in {"README.md": card, "en/a.txt": "one\ntwo", "fr/a.txt": LFS_POINTER}.items():
        write(tmp_path / "repo", name, content)
    assert tokens(tmp_path / "repo", data_config="en") == packed(["one", "two"])
    with pytest.raises(Refusal, match="git lfs pull"):
        corpus(tmp_path / "repo", data_config="fr")
    with pytest.raises(Refusal, match="is validation data"):
        corpus(tmp_path / "repo", data_config="en", val_data=str(tmp_path / "repo/en/a.txt"))


@pytest.mark.parametrize("out", ["mine", ".", None])
@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_what_a_run_writes_inside_its_data_is_never_data(tmp_path, out, pattern):
    write(tmp_path, "a.jsonl", JSONL)
    for name in ("metrics.jsonl", "model/config.json", "model/notes.txt", "checkpoints/step-1/a.json"):
        write(tmp_path / (out or "runs/tiny-0123abcd"), name, '{"text": "output"}')
    assert tokens(tmp_path / pattern, out=out and str(tmp_path / out)) == packed(DOCUMENTS)


def test_every_source_is_read_in_the_order_given(tmp_path):
    paths = [write(tmp_path, "z.txt", "one"), write(tmp_path, "more/a.json", '["two", "three"]').parent]
    datasets.Dataset.from_dict({"text": ["four", "five"]}).save_to_disk(tmp_path / "saved")
    assert tokens([*paths, paths[0], tmp_path / "saved"]) == packed(["one", "two", "three", "four", "five"])
    rows = corpus([*paths, tmp_path / "saved"], packing=False, seq_len=3).train
    assert [bytes(row) for row in rows.read([0, 1, 2, 3])[0].tolist()] == [b"one", b"two", b"thr", b"fou"]


def test_a_files_name_is_printed_without_control_characters(tmp_path, capsys):
    write(tmp_path, "\x1b[2Jwipe.png", "")
    found = corpus([tmp_path, write(tmp_path, "\x1b]0;title\x07.txt", "text")], said=(said := []))
    say("".join(said))
    printed = capsys.readouterr().out.strip() + found.summary
    assert "wipe.png" in printed and "title" in printed and printed.isprintable()


def test_a_new_format_is_a_reader_and_a_line_of_the_table(tmp_path, monkeypatch):
    def read(file, column):
        return read_records(((at, {"text": line.strip()}) for at, line in enumerate(file.lines(), 1)), file, column)

    monkeypatch.setitem(sys.modules, "devkit.data.formats.lines", SimpleNamespace(read=read))
    monkeypatch.setitem(FORMATS, ".lines", "lines")
    write(tmp_path, "a.lines.gz", gzip.compress(b"one\ntwo\n"))
    assert tokens(tmp_path) == packed(["one", "two"])


def test_a_table_that_is_named_like_text_is_refused_if_its_column_is_asked_for(tmp_path):
    for content in (JSONL, table_text()):
        with pytest.raises(Refusal, match="named like text"):
            corpus(write(tmp_path, "a.txt", content), text_column="text")
