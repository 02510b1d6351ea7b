"""Held-out data is never trained on."""

import shutil

import datasets
import pytest

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.data.sources.splits import validation_part
from tests.support.data_inputs import jsonl, llm_c, write
from tests.support.data_kit import corpus, packed, sides, tokens


@pytest.fixture
def folder(tmp_path):
    """Each file holds its own name."""
    for name in ("00", "01", "val", "test"):
        write(tmp_path / "data", f"{name}.jsonl", jsonl([name]))
    return tmp_path / "data"


@pytest.mark.parametrize("form", ["folder", "pattern", "shell", "zip", "zip in a folder"])
def test_one_rule_gives_the_splits(folder, tmp_path, form):
    archive = shutil.make_archive(tmp_path / "zipped" / "dev-corpus", "zip", folder)
    data = {"folder": folder, "pattern": folder / "*.jsonl", "shell": sorted(folder.iterdir()), "zip": archive}
    if form == "zip in a folder":  # The archive's own name must not make all of it validation data.
        (folder / "00.jsonl").rename(folder / "00-train.jsonl")
        shutil.make_archive(tmp_path / "zipped" / "dev-corpus", "zip", folder)
    data = data.get(form, tmp_path / "zipped")
    assert sides(data, said=(said := [])) == (packed(["00", "01"]), packed(["val"]))
    assert "test.jsonl" in "".join(said)
    assert tokens(data, split="all") == packed(["00", "01", "test", "val"])


def test_folders_that_a_shell_lists_keep_their_splits(tmp_path):
    files = [write(tmp_path, f"{split}/part.txt", split) for split in ("train", "val")]
    assert sides(files) == sides([file.parent for file in files]) == (packed(["train"]), packed(["val"]))


def test_held_out_files_train_only_when_they_are_asked_for(folder):
    assert tokens(folder / "val.jsonl") == tokens(folder / "val*") == tokens(folder, split="val") == packed(["val"])
    with pytest.raises(Refusal, match="no split 'train'"):
        corpus(folder / "[tv]*")


def test_an_evaluation_reads_the_held_out_split_unless_told_otherwise(folder):
    def names(data, **options):
        (found,) = validation_part(Settings(data=str(data), **options), None)
        return [file.name for file in found.files()]

    assert (names(folder), names(folder, split="test")) == (["val.jsonl"], ["test.jsonl"])
    assert names(folder / "0*") == ["00.jsonl", "01.jsonl"]


def test_shards_of_tokens_follow_the_rule(tmp_path):
    ids = {"tales_train_1": [4, 5, 6], "tales_train_2": [7, 8], "tales_val_0": [9, 10, 11, 12]}
    for name, each in ids.items():
        write(tmp_path, f"{name}.bin", llm_c(each))
    write(tmp_path, "tales.txt", "the text that they were made from")
    expected = [4, 5, 6, 7, 8], [9, 10, 11, 12]
    assert sides(tmp_path) == sides(tmp_path / "*.bin") == expected
    assert sides(tmp_path / "*.bin", val_data=str(tmp_path / "tales_val_0.bin")) == expected


def test_validation_data_inside_the_data_is_taken_out_of_it(folder, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(folder / "01.jsonl")
    for name in (folder / "01.jsonl", tmp_path / "link.jsonl"):
        assert sides(folder, val_data=str(name), said=(said := [])) == (packed(["00"]), packed(["01"]))
        assert "validation data: 01.jsonl" in "".join(said)
    assert sides(folder, val_data=str(folder)) == (packed(["00", "01"]), packed(["val"]))
    both = (str(folder / "01.jsonl"), str(folder / "test.jsonl"))
    assert sides(folder, val_data=both) == (packed(["00"]), packed(["01", "test"]))


def test_the_same_data_on_both_sides_is_refused_and_a_copy_is_left_out(folder, tmp_path):
    with pytest.raises(Refusal, match="nothing else that it trains on"):
        corpus(folder / "0*", val_data=str(folder / "0*"))
    for name, content in (("copy.txt", "01"), ("copy.jsonl", jsonl(["01"]))):
        train, _ = sides(folder, val_data=str(write(tmp_path, name, content)), said=(said := []))
        assert train[:2] == packed(["00"]) and ord("1") not in train
        assert any("not trained on" in line and "01.jsonl" in line for line in said)
        with pytest.raises(Refusal, match="validation data"):
            corpus(folder / "01.jsonl", val_data=str(tmp_path / name))


def test_source_code_is_data_whatever_its_name(tmp_path):
    names = ["eval/run.py", "manifest.py", "train.py", "validation.py"]
    files = [write(tmp_path, f"src/{name}", name) for name in names]
    assert tokens(tmp_path / "src/**/*.py") == tokens(files) == packed(names)
    files = [write(tmp_path, f"sets/{split}/test_a.py", split) for split in ("train", "val")]
    assert sides(tmp_path / "sets/**/*.py") == sides(files) == (packed(["train"]), packed(["val"]))


def test_a_dataset_validates_on_no_split_that_it_trains_on(tmp_path):
    rows = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
    datasets.DatasetDict(rows).save_to_disk(three := str(tmp_path / "three"))
    datasets.DatasetDict(train=rows["train"]).save_to_disk(one := str(tmp_path / "one"))
    assert sides(three, val_data=three) == (packed(["train"]), packed(["validation"]))
    assert sides(three, val_data=three, split="train+validation") == (packed(["train", "validation"]), packed(["test"]))
    with pytest.raises(Refusal, match="no split but those that are trained on"):
        corpus(one, val_data=one + "/")
    with pytest.raises(Refusal, match="is validation data"):
        corpus(three, val_data=three + "/train")


def test_validating_on_the_last_of_several_kinds_points_to_mix(tmp_path):
    def said(*names):
        for name in names:
            write(tmp_path, name, jsonl([name * 30]))
        corpus(tmp_path, val_fraction=None, said=(lines := []))
        return "".join(lines)

    assert "--mix" not in said("web-00-0a1b2c3d4e.jsonl", "web-01-ffee001122.jsonl")
    assert "wiki.jsonl. To validate on each kind, make each a source of --mix" in said("wiki.jsonl")
