"""The private names of torch that optimizers need. tests/optim/test_private.py names each."""

import torch

foreach_add_, foreach_mul_ = torch._foreach_add_, torch._foreach_mul_


def declare_grad_scale(optimizer: torch.optim.Optimizer, takes_it: bool) -> None:
    """Say whether `step` divides by `grad_scale` and skips on `found_inf`, as torch's fused optimizers do."""
    vars(optimizer)["_step_supports_amp_scaling"] = takes_it
