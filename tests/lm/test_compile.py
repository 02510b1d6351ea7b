"""--compile against the plain loop: with the real compiler on an accelerator's defaults, and traced on the CPU's."""

import pytest
import torch
import torch.nn.functional as F

from backends.cpu import CpuBackend
from devkit.runtime.compiling import wrap_blocks
from tests.support import harness, layouts
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401


def _keep_the_compiler_out_of_the_backend(rank):
    """A vendor's answers come from its driver. Asked for inside a block, each would cut the graph."""
    CpuBackend.attends_grouped_heads = torch.compiler.disable(CpuBackend.attends_grouped_heads)


outcome = layouts.matrix(
    {2: ["llama"]},
    slow={
        2: ["gpt2 --pp 2 --activation-checkpointing", "llama --pp 2"],
        4: ["llama --compile --tp 2 --cp 2 --dp-mode fsdp"],
    },
    backend="tuned",
    before=_keep_the_compiler_out_of_the_backend,
)


@pytest.mark.usefixtures("simulated_backends")
def test_training_matches_the_plain_loop(outcome):
    layouts.assert_matches_plain(outcome)
    chosen = outcome.run_json["model"]["speed"]
    assert chosen["compile"] and chosen["fused_loss"] and chosen["checked"] and not chosen["graph_breaks"]
    assert chosen["graphs"] == (outcome.run_json["layout"]["tp"] == outcome.run_json["layout"]["pp"] == 1)


traced = layouts.matrix(
    {
        2: [
            f"{case} --compile"
            for case in (
                "llama --cp 2",
                "three-heads --cp 2",
                "qwen3 --tp 2 --sequence-parallel --activation-checkpointing selective",
            )
        ]
    },
    before=layouts.trace_only,
)


@pytest.mark.slow
def test_tracing_keeps_each_collectives_gradient(traced):
    layouts.assert_matches_plain(traced)


@pytest.mark.slow
def test_blocks_share_their_graphs_in_low_precision_too(tmp_path):
    """`train_cases` counts the graphs. Past 8 of them, torch would leave the other blocks uncompiled."""
    cases = [f"{family} --compile --dp-mode fsdp --precision bf16" for family in ("gpt2", "llama")]
    for found in layouts.train_cases(tmp_path, 2, cases, before=layouts.trace_only).values():
        assert layouts.first_gradient_gap(found) < 8e-2


class _Dropped(torch.nn.Module):
    def forward(self, hidden, added):
        return F.dropout(F.scaled_dot_product_attention(hidden, hidden, hidden) + added, 0.5)


def _checkpoint_selectively(rt):
    block, hidden, added = _Dropped(), torch.rand(1, 2, 8, 16) + 1, torch.zeros(1, 2, 8, 16)
    wrap_blocks(rt.backend, [block], compile=True, activation_checkpointing="selective")
    output = block(hidden.requires_grad_(), added.requires_grad_())
    with torch.profiler.profile() as profile:
        output.sum().backward()
    assert torch.equal(added.grad, 2.0 * (output != 0)) and 0 < output.count_nonzero() < output.numel()
    attentions = {event.name for event in profile.events() if "attention" in event.name and "aten::" in event.name}
    assert attentions and all("backward" in name for name in attentions)


def test_compiled_selective_checkpointing_keeps_the_dropout_masks_and_attention():
    harness.run_ranks(_checkpoint_selectively, 1, precision="fp32", timeout=300)
