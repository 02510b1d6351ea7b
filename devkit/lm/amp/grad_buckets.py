"""fp32 gradients at fixed addresses, in flat buckets that replicas sum while the backward pass goes on.

torch's DDP keeps its buckets to itself, is wrong for tensor-parallel weights, and cannot be recorded in a graph.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from backends.base import Backend
from devkit.core.shards import local, with_sharding_of
from devkit.lm.private import gradient_hook_count

_BUCKET_VALUES = 25 * 2**20 // 4  # DDP's 25 MiB
_ALIGNMENT = 64  # values. Compiled code would work on a copy of a tensor that is not aligned.


@dataclass(eq=False)
class _Bucket:
    values: torch.Tensor
    weights: list[nn.Parameter]
    awaited: set[nn.Parameter] = field(default_factory=set)


class GradientBuckets:
    """Each step is `begin`, the backward passes, and `finish`. Gradients are summed over the replicas, not averaged."""

    def __init__(
        self,
        backend: Backend,
        units: Sequence[Sequence[nn.Parameter]],
        replicas: dist.ProcessGroup | None,
        *,
        written_directly: bool,
    ) -> None:
        """The gradients of each unit lie side by side. Units come in the order in which the backward pass ends them.

        With `written_directly`, kernels may add to the gradients without autograd, so each step starts from zeros.
        """
        self._backend, self._replicas, self._written_directly = backend, replicas, written_directly
        self._buckets: list[_Bucket] = []
        self._views: dict[nn.Parameter, torch.Tensor] = {}
        self._spans: dict[nn.Parameter, torch.Tensor] = {}  # a whole unit's values, by its first weight
        self._hooks: list[RemovableHandle] = []
        self._sums: list[Any] = []
        self._marks: list[Callable[[], AbstractContextManager[object]]] = []  # where a graph completes each bucket
        self._is_last_pass = self._is_marking = self._has_sound_marks = False
        members: list[Sequence[nn.Parameter]] = []
        for count, unit in enumerate(units, 1):
            members.append(unit)
            if count == len(units) or sum(map(_padded_size, members)) >= _BUCKET_VALUES:
                self._add_bucket(members)
                members = []

    @torch.no_grad()
    def _add_bucket(self, units: Sequence[Sequence[nn.Parameter]]) -> None:
        sizes = list(map(_padded_size, units))
        values = torch.zeros(sum(sizes), dtype=torch.float32, device=self._backend.device)
        bucket = _Bucket(values, [weight for unit in units for weight in unit])
        self._buckets.append(bucket)
        start = 0
        for unit, size in zip(units, sizes, strict=True):
            end = start
            for weight in unit:
                count = local(weight).numel()
                self._views[weight] = with_sharding_of(weight, values[end : end + count].view(local(weight).shape))
                end += count
            self._spans[unit[0]], start = values[start:end], start + size
        for weight in bucket.weights if self._replicas is not None else ():
            self._hooks.append(weight.register_post_accumulate_grad_hook(functools.partial(self._arrive, bucket)))
            if self._written_directly:
                self._hooks.append(weight.register_hook(functools.partial(self._arrive_directly, bucket, weight)))

    def matrix(self, first: nn.Parameter) -> torch.Tensor:
        """This rank's gradients of the unit that begins with `first`, one below the other."""
        # `.data` has a version of its own: autograd must not take a neighbour's gradient for a change to this one.
        return self._spans[first].view(-1, local(first).size(-1)).data

    def has_other_hooks(self) -> bool:
        """Whether someone else has a hook on a gradient, which a kernel that writes it directly would pass over."""
        return sum(map(gradient_hook_count, self._views)) > len(self._hooks)

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def begin(self) -> None:
        for bucket in self._buckets:
            if any(weight.grad is not None for weight in bucket.weights):
                for weight in bucket.weights:
                    self._adopt(weight)
                if self._replicas is not None:  # Every replica holds what is there, and the sum must count it once.
                    bucket.values.div_(self._replicas.size())
            elif self._written_directly:
                bucket.values.zero_()
                for weight in bucket.weights:
                    weight.grad = self._views[weight]

    def expect_last_pass(self) -> None:
        """In the next backward pass, each bucket's sum starts as soon as its gradients are complete."""
        self._is_last_pass = True
        for bucket in self._buckets:
            bucket.awaited = set(bucket.weights)

    @contextmanager
    def marking(self) -> Iterator[None]:
        """A pass for a graph, in which a complete bucket leaves a mark. A collective in it would bind every replay."""
        self.expect_last_pass()
        self._marks, self._is_marking = [], True
        try:
            yield
        finally:
            self._is_last_pass = self._is_marking = False

    @torch.no_grad()
    def check_marks(self) -> None:
        """Right after a replay: trust the marks only if each bucket held its last values there."""
        early = []
        for after_mark, bucket in zip(self._marks, self._buckets, strict=False):
            with after_mark():
                early.append(bucket.values.sum())
        self._backend.synchronize()
        self._has_sound_marks = all(seen == each.values.sum() for seen, each in zip(early, self._buckets, strict=False))

    def start_marked_sums(self) -> None:
        """Right after a step's last replay: have each bucket's sum start when the device reaches its mark."""
        for after_mark in self._marks if self._has_sound_marks else ():  # The graph needs them to live on either way.
            with after_mark():
                self._start_next_sum()

    @torch.no_grad()
    def finish(self) -> None:
        self._is_last_pass = False
        if self._replicas is None:
            return
        while len(self._sums) < len(self._buckets):
            self._start_next_sum()
        sums, self._sums = self._sums, []
        for pending in sums:
            pending.wait()

    def _adopt(self, weight: nn.Parameter) -> None:
        view = self._views[weight]
        if weight.grad is None:
            weight.grad = view.zero_()
        elif weight.grad is not view:
            weight.grad = view.copy_(weight.grad)

    def _arrive(self, bucket: _Bucket, weight: nn.Parameter) -> None:
        self._adopt(weight)
        if self._is_last_pass:
            bucket.awaited.discard(weight)
            # Always in one order, so that ranks agree even if one of them did not use some weight.
            begun = self._marks if self._is_marking else self._sums
            while len(begun) < len(self._buckets) and not self._buckets[len(begun)].awaited:
                if self._is_marking:
                    self._marks.append(self._backend.mark_capture())
                else:
                    self._start_next_sum()

    def _arrive_directly(self, bucket: _Bucket, weight: nn.Parameter, gradient: torch.Tensor | None) -> None:
        """Autograd comes here once every use of the weight is done, with None if they all wrote the gradient."""
        if gradient is None:
            self._arrive(bucket, weight)

    def _start_next_sum(self) -> None:
        bucket = self._buckets[len(self._sums)]
        for weight in bucket.weights:
            self._adopt(weight)
        if self._replicas is dist.group.WORLD:
            self._sums.append(self._backend.start_sum(bucket.values, last=bucket is self._buckets[-1]))
        else:
            self._sums.append(dist.all_reduce(bucket.values, group=self._replicas, async_op=True))


def _padded_size(unit: Sequence[nn.Parameter]) -> int:
    return -(-sum(local(weight).numel() for weight in unit) // _ALIGNMENT) * _ALIGNMENT
