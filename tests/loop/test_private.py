"""Each private name of torch in devkit/loop/private.py, so that an upgrade that changes one fails here."""

from importlib import import_module

import torch

from devkit.loop import private
from devkit.loop.checkpoint.storage import Piece, write_index, write_pieces


def test_storage_prefix_names_the_file_and_the_index_has_the_listed_records(tmp_path):
    files = write_index([write_pieces({"weight": Piece.of(torch.ones(2))}, ["weight"], tmp_path, "3")], tmp_path)
    assert sorted(files) == [".metadata", "__3_0.distcp"]
    for module, name in private.INDEX_RECORDS:
        assert hasattr(import_module(module), name) and name.encode() in (tmp_path / ".metadata").read_bytes()


def test_optimizer_step_post_hooks_exist_only_after_torchs_constructor():
    assert private.has_optimizer_hooks(torch.optim.SGD([torch.ones(1, requires_grad=True)]))
    assert not private.has_optimizer_hooks(object.__new__(torch.optim.SGD))


def test_wrapped_by_lr_sched_marks_a_scheduled_optimizer():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert not private.has_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 3)
    assert private.has_scheduler(optimizer)
