"""Each private name of torch in devkit/lm/moe/private.py, so that an upgrade that changes one fails here."""

import pytest
import torch

from devkit.lm.moe import private


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its grouped multiply is missing or fragile on the CPU")
def test_grouped_mm():
    matrices = torch.stack([torch.eye(8), 2 * torch.eye(8)]).bfloat16()
    assert private.grouped_mm(torch.ones(3, 8).bfloat16(), matrices, torch.tensor([1, 2]))[:, 0].tolist() == [1, 2, 2]


def test_is_view():
    assert private.is_view(torch.ones(2)[1:]) and not private.is_view(torch.ones(2))
