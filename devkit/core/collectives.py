"""The collectives that torch 2.13 renamed, under their new names on every supported version."""

from typing import Any

import torch
import torch.distributed as dist


def all_gather_single(whole: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, own, **options)


def reduce_scatter_single(own: torch.Tensor, whole: torch.Tensor, **options: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(own, whole, **options)
