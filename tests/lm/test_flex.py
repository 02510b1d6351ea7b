"""Whole models on FlexAttention against the plain loop. The CPU has only torch's unfused backward pass for it."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.attention.flex_attention as flex

from backends import flex as flex_kernel
from backends.cpu import CpuBackend
from devkit.lm.attention import block_masks, interface
from tests.lm.test_documents import assert_matches_each_alone
from tests.support import layouts


def _only_flex(rank):
    """No layer may compute its own scores, or make a block mask of its own."""
    warnings.simplefilter("ignore")
    flex._validate_device = lambda *tensors: None
    torch._dynamo.config.automatic_dynamic_shapes = False  # as in the compiled kernel
    CpuBackend.attention_kernel = lambda *args: flex_kernel.FlexAttention(compiled=False)
    assert block_masks.causal_block_mask is flex_kernel.causal_block_mask
    flex_kernel.causal_block_mask = mock.Mock(side_effect=AssertionError("A layer made a mask."))
    by_scores = interface.attention_by_scores

    def only_in_probes(query, *tensors, **options):
        assert not (query.requires_grad and query.size(2) == layouts.SEQ_LEN), "The scores were held."
        return by_scores(query, *tensors, **options)

    interface.attention_by_scores = only_in_probes


outcome = layouts.matrix(
    {},
    slow={
        2: [
            *("capped --cp 2 --document-attention", "gpt_oss --tp 2", "three-heads --cp 2"),
            "mistral --document-attention --dp-mode fsdp",
            "capped --pp 2 --activation-checkpointing",
        ]
    },
    before=_only_flex,
)


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="before torch 2.9 the unfused kernel has no gradient here")
def test_caps_sinks_and_documents_match_the_plain_loop_with_one_mask_a_micro_batch(outcome):
    assert outcome.run_json["model"]["speed"]["attention_kernel"]
    is_packed = outcome.run_json["settings"]["document_attention"]
    (assert_matches_each_alone if is_packed else layouts.assert_matches_plain)(outcome)
