"""Each private name of torch that the backends use still does what it did."""

import pytest
import torch

from backends import private


def test_norms_are_taken_together():
    assert private.norms([torch.ones(4), torch.tensor([3.0, 4.0])]) == (2, 5)


def test_flash_attention_takes_a_window_and_fewer_queries_than_keys():
    query, key = (torch.empty(1, positions, 2, 64, dtype=torch.bfloat16, device="meta") for positions in (8, 16))
    assert private.causal_flash_attention(query, key, key, 4, 0.0, None).shape == query.shape


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_multiplies():
    assert private.has_onednn_linear()
    assert private.onednn_linear(torch.ones(2, 3), torch.ones(1, 3), torch.ones(1)).tolist() == [[4], [4]]
