"""DDP for any module, and the bookkeeping that keeps its copies equal even when a pass goes around the wrapper."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from backends.base import Backend


class Replicas:
    """The models that a Runtime has replicated."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Each one's weights at that time. DDP leaves out those that are added later, and those that were frozen.
        self._models = weakref.WeakKeyDictionary[nn.Module, list[nn.Parameter]]()
        self._frozen = weakref.WeakKeyDictionary[nn.Module, list[nn.Parameter]]()
        self._will_average = weakref.WeakSet[nn.Module]()  # whose next backward pass DDP will average
        self._not_averaged = weakref.WeakSet[nn.Module]()
        self._wrappers = weakref.WeakSet[DistributedDataParallel]()
        self._hooked = weakref.WeakSet[nn.Module]()
        self.tensor_parallel = weakref.WeakSet[nn.Module]()  # Their unsharded weights get equal gradients anyway.

    def __contains__(self, model: object) -> bool:
        return isinstance(model, DistributedDataParallel) and model.module in self._models

    def add(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        """The model in DDP's wrapper, or as it is if it has nothing to train, which DDP refuses."""
        self._models[model] = list(model.parameters())
        self._frozen[model] = [weight for weight in model.parameters() if not weight.requires_grad]
        if len(self._frozen[model]) == len(self._models[model]):
            return model
        replicated = DistributedDataParallel(model, **{"gradient_as_bucket_view": True, **ddp_options})
        vars(replicated)["logger"] = _UntimedLogger(replicated.logger)
        replicated.register_forward_pre_hook(ForwardHook(self.note_forward))
        self._wrappers.add(replicated)
        return replicated

    def weights(self) -> list[nn.Parameter]:
        """The weights whose copies stay equal."""
        lists = [*self._models.values(), *(model.parameters() for model in self.tensor_parallel)]
        return [weight for weights in lists for weight in weights]

    @property
    def is_accumulating(self) -> bool:
        """Whether a model is inside DDP's `no_sync`."""
        return any(not wrapper.require_backward_grad_sync for wrapper in self._wrappers)

    def note_forward(self, replicated: DistributedDataParallel) -> None:
        if replicated.module not in self._hooked:
            self._hooked.add(replicated.module)
            self._average_through_backend(replicated)
        if torch.is_grad_enabled() and replicated.require_backward_grad_sync:
            self._will_average.add(replicated.module)

    def note_backward(self) -> None:
        self._not_averaged = weakref.WeakSet(model for model in self._models if model not in self._will_average)
        self._will_average.clear()

    @torch.no_grad()
    def average_what_ddp_missed(self, stepped: Sequence[torch.Tensor]) -> None:
        """Average the gradients of passes that went around DDP. Averaging the others again changes nothing."""
        missed = {id(weight) for model in self._not_averaged for weight in model.parameters() if weight.requires_grad}
        missed |= {id(weight) for weights in self._frozen.values() for weight in weights if weight.requires_grad}
        if not missed or not (weights := [weight for weight in stepped if id(weight) in missed]):
            return
        used = torch.tensor([float(weight.grad is not None) for weight in weights]).to(self._backend.device)
        dist.all_reduce(used)
        for weight, users in zip(weights, used.tolist(), strict=True):
            if users:
                total = torch.zeros_like(weight) if weight.grad is None else weight.grad
                dist.all_reduce(summed := total.to_dense().contiguous())
                weight.grad = torch.zeros_like(weight).add_(summed, alpha=1 / dist.get_world_size())

    def _average_through_backend(self, replicated: DistributedDataParallel) -> None:
        # DDP's own hook trusts the collective's future, which legacy ccl completes before the sum is done.
        is_sparse = any(getattr(module, "sparse", False) is True for module in replicated.modules())
        has_own_sum = type(self._backend).start_sum is not Backend.start_sum
        if has_own_sum and not is_sparse and replicated.process_group is dist.group.WORLD:
            with suppress(RuntimeError):  # There can be one hook only, and the user's comes first.
                replicated.register_comm_hook(self._backend, _average_bucket)


class _UntimedLogger:
    """DDP's logger, but for its timings. Reading those waits for the device, in ten steps and every hundredth."""

    def __init__(self, logger: object) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def set_runtime_stats_and_log(self) -> None:
        pass


class ForwardHook:
    """A forward hook that a copy of the model, such as a moving average, does not inherit."""

    def __init__(self, note: Callable[[Any], None] | None = None) -> None:
        self._note = note

    def __call__(self, model: nn.Module, inputs: object) -> None:
        if self._note is not None:
            self._note(model)

    def __reduce__(self) -> tuple[type, tuple]:
        return ForwardHook, ()


def _average_bucket(backend: Backend, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return backend.start_sum(bucket.buffer().div_(dist.get_world_size()), last=bucket.is_last())
