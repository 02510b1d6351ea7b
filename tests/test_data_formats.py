"""The same documents give the same tokens, however they were saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import checkpoint_kit as kit
import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from data_kit import END, corpus, packed, tokens

from devkit.core.errors import Refusal
from devkit.data import files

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
    "a.parquet.gz": gzip.compress(_arrow(pq.write_table)),
    "marked.jsonl": JSONL.encode("utf-8-sig"),
    "marked.csv": table_text().encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-unmarked.tsv": table_text(separator="\t").encode("utf-16-be"),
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


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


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
    corpus(tmp_path, said=(said := []))
    assert "all its files are trained on, even eval.txt" in said[0]
