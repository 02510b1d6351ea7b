"""The private names of torch that this package needs. tests/lm/test_moe.py names each."""

import torch
from torch.utils.checkpoint import SAC_IGNORED_OPS


def checkpoint_without_profiler_marks() -> None:
    """Let a selective checkpoint's recomputation set other marks for the profiler than its forward pass did.

    An FSDP unit inside a block does so on an accelerator, and torch 2.14 takes that for a change of the computation.
    """
    marks = torch.ops.profiler
    SAC_IGNORED_OPS.update({marks._record_function_enter_new.default, marks._record_function_exit._RecordFunction})
