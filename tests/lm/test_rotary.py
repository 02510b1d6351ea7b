"""Rotary frequencies that depend on the length are those that each document gets alone, in transformers."""

import itertools

import pytest
import torch

import devkit
from devkit.config.layout import Layout
from devkit.core.shards import local, local_region
from devkit.data.batches import Batch
from tests.support import families, harness, layouts, plain
from tests.support.layouts import SEQ_LEN, TOKENS, prepared, small_batch

_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_LONG |= {"original_max_position_embeddings": 6, "factor": 4.0}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
PADDED, PACKED = [(6,), (7,), (16,), (2,)], [(6, 7, 3), (7, 2), (16,), (3, 3, 6)]  # the inputs of each document


def _batch(rt, rows, layout):
    """The batch, and its documents as lists of tokens."""
    inputs, targets = TOKENS[:, :-1].clone(), TOKENS[:, 1:].clone()
    positions, documents = torch.zeros_like(inputs), []
    for row, lengths in enumerate(rows):
        bounds = [0, *itertools.accumulate(lengths)]
        documents += [TOKENS[row, start : stop + 1].tolist() for start, stop in itertools.pairwise(bounds)]
        inputs[row, bounds[-1] :], targets[row, bounds[-1] :] = TOKENS[row, bounds[-1]], -100
        positions[row] = torch.cat([torch.arange(length) for length in (*lengths, SEQ_LEN - bounds[-1])])
    at = layout.coordinates(rt.rank)
    inputs, targets, positions = (
        part.chunk(layout.dp)[at.dp].view(-1, 2, SEQ_LEN) for part in (inputs, targets, positions)
    )
    inputs, targets = (part.chunk(layout.cp, 2)[at.cp].clone() for part in (inputs, targets))
    return Batch(
        step=1, inputs=inputs, targets=targets, tokens=0, documents=positions if rows is PACKED else None
    ), documents


def _long_rope(rt):
    cases = [("llama", rows, layout) for rows in (PADDED, PACKED) for layout in ({}, {"cp": 2}, {"pp": 2}, {"tp": 2})]
    for family, rows, layout in [*cases, ("granite", PADDED, {}), ("granite", PACKED, {"cp": 2})]:
        fields = {"micro_batch_size": 2, "document_attention": rows is PACKED, **layout}
        model = prepared(rt, family, config={"rope_parameters": _LONG}, **fields)
        batch, documents = _batch(rt, rows, Layout.of(devkit.Settings(**layout), rt.world_size))
        config = layouts.config_of(family)
        config.rope_parameters = _LONG
        expected = plain.load(config, layouts.first_weights(family))
        loss = plain.mean_loss(expected, documents)
        loss.backward()
        assert model.validation_loss([batch]) == pytest.approx(loss.item(), abs=1e-5), (family, rows, layout)
        model.forward_backward(batch)
        for name, weight in model.tensors().items():
            wanted = expected.get_parameter(name).grad[local_region(weight)]
            torch.testing.assert_close(local(weight.grad), wanted, rtol=0, atol=1e-5)


def test_longrope_follows_each_documents_own_length_under_every_layout():
    harness.run_ranks(_long_rope, 2, precision="fp32", threads=1, timeout=240)


def test_phimoes_scale_follows_each_documents_own_length_whatever_the_kind():
    scaled = {"rope_type": "yarn", "factor": 4.0, "short_mscale": 1.0, "long_mscale": 1.5}
    scaled |= {"original_max_position_embeddings": 8}
    cases = [("phimoe", {"rope_parameters": rope}, [{"document_attention": True}]) for rope in (None, scaled)]
    assert all(result.matches for (result,) in families.sweep(cases, ranks=1))


def _dynamic_rope(rt):
    model = prepared(rt, config={"rope_parameters": _DYNAMIC, "max_position_embeddings": SEQ_LEN})
    before = model.validation_loss([small_batch(rt)])
    model.module(input_ids=TOKENS.view(1, -1))  # A longer sample leaves other frequencies in the module.
    assert model.validation_loss([small_batch(rt)]) == before
    with pytest.raises(devkit.Refusal, match="Use --seq-len 8 or less"):
        prepared(rt, config={"rope_parameters": _DYNAMIC, "max_position_embeddings": 8})


def test_dynamic_rope_keeps_no_history_and_is_refused_where_it_would_follow_the_padding():
    harness.run_ranks(_dynamic_rope, 1, precision="fp32", threads=1)
