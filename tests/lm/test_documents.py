"""--document-attention, against each document run alone."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tokenizers.processors import TemplateProcessing

from backends.cpu import CpuBackend
from backends.flex import FlexAttention
from devkit.config.settings import Settings
from devkit.data.batches import Feed
from devkit.data.sampling.sampler import step_indices
from devkit.lm.attention import sdpa
from devkit.models.config.tokenizer import bytes_tokenizer
from tests.support import checkpoint_kit as kit
from tests.support import layouts, plain
from tests.support.data_inputs import jsonl, write
from tests.support.data_kit import corpus
from tests.support.layouts import BATCH, END, STEPS
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401

ON = "--document-attention"

# Not "llama": on these documents its plain fp32 gradients are themselves 1.5e-5 from float64 after one update.
outcome = layouts.matrix(
    {
        1: [f"gpt2 {ON} --activation-checkpointing selective"],
        2: [f"mistral {ON} --dp-mode fsdp", f"three-heads {ON} --cp 2", f"gpt2 {ON} --pp 2"],
        4: [f"qwen2 {ON} --cp 2 --tp 2 --sequence-parallel", f"qwen3 {ON} --cp 2 --pp 2 --activation-checkpointing"],
    }
)


def each_alone(rows):
    """Each document of each row, with the token that follows it as its last target."""
    for row in rows:
        starts = [0, *(place + 1 for place, token in enumerate(row[:-2]) if token == END), len(row) - 1]
        yield from (row[start : stop + 1] for start, stop in itertools.pairwise(starts))


def assert_matches_each_alone(outcome):
    rows, validation = (layouts._rows(texts, packing=True) for texts in (layouts.TRAINING, layouts.VALIDATION))
    batches = [
        list(each_alone(rows[index] for index in step_indices(0, len(rows), BATCH, step)))
        for step in range(1, STEPS + 1)
    ]
    assert len(batches[0]) > 1.5 * BATCH
    model = plain.load(layouts.config_of(outcome.family), layouts.first_weights(outcome.family))
    expected = plain.train(model, batches, list(each_alone(validation)), lr=layouts.LR, clip_norm=layouts.CLIP_NORM)
    assert [line["loss"] for line in outcome.metrics] == pytest.approx(expected.losses, abs=1e-5)
    assert outcome.metrics[-1]["val_loss"] == pytest.approx(expected.val_loss, abs=1e-5)
    torch.testing.assert_close(outcome.gradients, expected.gradients, rtol=0, atol=1e-5)


def test_every_layout_matches_each_document_alone(outcome):
    assert_matches_each_alone(outcome)


@pytest.mark.usefixtures("simulated_backends")
def test_the_tuned_path_matches_each_document_alone(tmp_path):
    cases = [f"mistral {ON} --no-graphs", f"mistral {ON} --graphs --no-compile"]
    compiled, recorded = layouts.train_cases(tmp_path, 1, cases, "tuned", before=layouts.trace_only).values()
    assert compiled.run_json["model"]["speed"]["compile"] and recorded.run_json["model"]["speed"]["graphs"]
    assert_matches_each_alone(compiled)
    assert_matches_each_alone(recorded)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_masks_and_flex_attention_agree_with_each_document_alone(monkeypatch):
    monkeypatch.setattr(sdpa, "_MASKED_QUERIES", 16)
    query, key, value = torch.randn(3, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    lengths = [3, 1, 22, 14]
    documents = torch.cat([torch.arange(length) for length in lengths]).int().unsqueeze(0)
    pieces = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*piece, is_causal=True) for piece in pieces], 2)
    for kernel in (sdpa.plain_attention, FlexAttention(compiled=False)):
        found = kernel(query[:, :, 20:], key, value, window=None, dropout=0.0, scale=None, documents=documents)
        torch.testing.assert_close(found, expected[:, :, 20:], rtol=0, atol=1e-6)


def test_what_the_backward_pass_keeps_grows_linearly(monkeypatch):
    monkeypatch.setattr(sdpa, "_MASKED_QUERIES", 64)

    def kept(length):
        tensor, storages = torch.randn(1, 1, length, 4, requires_grad=True), {}

        def note(saved):
            storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
            return saved

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            output = sdpa.plain_attention(
                tensor, tensor, tensor, window=None, dropout=0.0, scale=None, documents=torch.arange(length)[None]
            )
        output.sum().backward()
        return sum(storages.values())

    assert 0 < kept(512) <= 4 * kept(128)


@pytest.mark.parametrize(("packing", "seq_len"), [(True, 3), (True, 7), (False, 6)])
def test_a_bos_that_is_also_the_eos_begins_its_document(tmp_path, packing, seq_len):
    tokenizer, texts = bytes_tokenizer(), ["ab", "c", "defg", "hi", "j", "klm"]
    special = [(tokenizer.eos_token, END)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{special[0][0]} $A", special_tokens=special)
    rows = corpus(write(tmp_path, "a.jsonl", jsonl(texts)), tokenizer, packing=packing, seq_len=seq_len).train
    settings = Settings(document_attention=True, seq_len=seq_len, batch_size=1, micro_batch_size=1)
    rt = SimpleNamespace(rank=0, world_size=1, backend=CpuBackend(), device="cpu")
    batches = list(Feed(rt, settings, END, tokenizer).validation(rows))
    assert batches[0].inputs.flatten()[:2].tolist() == [END, ord("a")]
    found = [batch.documents[batch.targets >= 0].tolist() for batch in batches]
    if packing:
        whole = [place for text in texts for place in range(len(text) + 2)]
        windows = [whole[start : start + seq_len] for start in range(0, len(found) * seq_len, seq_len)]
        assert found == [[min(pair) for pair in enumerate(window)] for window in windows]
    else:
        assert found == [list(range(len(text) + 1)) for text in texts]


def test_raw_tokens_need_their_end_of_text_id(tmp_path):
    assert "eos_token_id=N" in kit.refused(tmp_path / "run", ON)
    assert "ends with token 5" in kit.train(tmp_path / "run", ON, "--model-set", "eos_token_id=5", "--steps", 1).stdout
