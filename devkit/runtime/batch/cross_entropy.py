"""torch's cross-entropy and NLL, made to remember their results and what they divided by.

Ignored targets and class weights give each rank another denominator. The autograd node of the plain case keeps it, but
label smoothing and compiled code do not, and a rank's 0 / 0 would spoil the terms that are added to it. So the two
operators are wrapped. The wrappers make no collective, and their gradients are torch's outside `Runtime.backward`.
"""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from devkit.core import private
from devkit.core.shards import is_dtensor, whole
from devkit.runtime.batch.stack import Frame, call_stack
from devkit.runtime.batch.terms import Cover, Term

_NONE, _MEAN = 0, 1  # ATen's numbers for a reduction
_SUMS = ("sum", "nansum", "dot", "inner", "matmul", "__matmul__", "einsum")
_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")

recent_means = deque[tuple[torch.Tensor, torch.Tensor]](maxlen=8)  # each with its count, for `Runtime.mean`


@functools.cache
def install() -> None:
    private.wrap_loss_operators(_remembering)
    # The compiler's cache cannot see the wrappers, and would hand out graphs that were made without them.
    torch.compiler.config.cache_key_tag += "devkit-cross-entropy-means"


def _remembering(operator: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def loss(
        logits: torch.Tensor,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        reduction: int = _MEAN,
        ignore_index: int = -100,
        *smoothing: float,
    ) -> torch.Tensor:
        if not dist.is_initialized() or private.is_in_func_transform():
            return operator(logits, target, weight, reduction, ignore_index, *smoothing)
        each = operator(logits, target, weight, _NONE, ignore_index, *smoothing)
        if reduction != _NONE:
            count = _count(target, weight, ignore_index, each)
            result = _reduced(whole(each), logits, target, count, reduction == _MEAN)
        elif each.requires_grad and each.dim() and each.numel() and dist.get_world_size() > 1:
            result = _followed(each, logits, target, _count(target, None, ignore_index, each))
        else:
            return each
        return type(each).from_local(result, each.device_mesh) if is_dtensor(each) else result  # under loss_parallel

    return loss


def nonzero(count: torch.Tensor) -> torch.Tensor:
    """The count as a divisor, with which 0 / 0 is 0."""
    return count + (count == 0)


def _count(target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int, each: torch.Tensor) -> torch.Tensor:
    target = whole(target)
    if target.is_floating_point():  # For probabilities torch divides by the rows, whatever the weights.
        return target.new_full((), each.numel(), dtype=torch.float32)
    counted = target.long() != ignore_index
    terms = counted if weight is None else whole(weight).detach()[target.long() * counted] * counted
    return terms.sum(dtype=torch.float32 if weight is None else torch.promote_types(weight.dtype, torch.float32))


def _stack() -> list[Frame]:
    return call_stack(with_loops=True) if dist.get_world_size() > 1 else []


def _total(values: torch.Tensor) -> torch.Tensor:
    return values.sum(dtype=torch.promote_types(values.dtype, torch.float32))


def _is_opaque(tensor: torch.Tensor) -> bool:
    return torch.compiler.is_compiling() or type(tensor) is not torch.Tensor


def _reduced(
    each: torch.Tensor, logits: torch.Tensor, target: torch.Tensor, count: torch.Tensor, is_mean: bool
) -> torch.Tensor:
    value = _total(each) / nonzero(count) if is_mean else _total(each)
    if _is_opaque(value):
        return _OpaqueTerm.apply(value, count, is_mean).to(each.dtype)
    kept = value.detach().clone()  # The program may change its loss in place.
    if value.grad_fn:
        Term(kept, count, is_mean, _stack(), Cover.of(target, logits)).attach(value)
    if is_mean:
        recent_means.append((kept.to(each.dtype), count))
    return value.to(each.dtype)


def _followed(each: torch.Tensor, logits: torch.Tensor, target: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    if _is_opaque(each):
        return _OpaqueTerm.apply(whole(each), count, True)
    return Unreduced.of(each, _Origin(each.numel(), count, Cover.of(target, logits)))


class _Origin(NamedTuple):
    """The call that unreduced losses came from."""

    size: int
    targets: torch.Tensor  # that are not ignored
    cover: Cover
    divisor: Any = None  # a single number that they have been divided by, which may be their count


class Unreduced(torch.Tensor):
    """The losses of `reduction="none"`, and what is made of them target by target. Their sum or mean is a term."""

    origin: _Origin

    @classmethod
    def of(cls, values: torch.Tensor, origin: _Origin) -> "Unreduced":
        followed = values if isinstance(values, cls) else values.as_subclass(cls)
        followed.origin = origin
        return followed

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = torch.Tensor.__torch_function__(func, (), args, kwargs), getattr(func, "__name__", "")
        if name == "__get__" or torch.compiler.is_compiling() or type(result) not in (torch.Tensor, cls):
            return result
        given = [each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg])]
        source = next((each for each in given if isinstance(each, cls)), None)
        if source is None or not result.requires_grad:
            return result
        origin = source.origin
        if not result.dim():
            return source._term(name, result) if name in (*_SUMS, "mean") else result
        if name in _DIVISIONS and args[1:] and source is args[0] and not getattr(args[1], "ndim", 0):
            origin = origin._replace(divisor=args[1] if origin.divisor is None else origin.divisor * args[1])
        argument = args[1] if args[1:] else (kwargs or {}).get("dim")
        is_of_targets = _keeps_targets(name, argument, is_smaller=result.numel() < source.numel())
        return cls.of(result, origin) if is_of_targets else result

    def _term(self, name: str, result: torch.Tensor) -> torch.Tensor:
        origin, is_mean = self.origin, name == "mean"
        value = _total(self.as_subclass(torch.Tensor) if is_mean else result)
        # Ignored targets may be padding, of which the whole batch has more than its parts.
        hides_count = is_mean and self.numel() == origin.size and origin.targets < origin.size
        size, divisor = origin.targets.new_full((), self.numel()), None
        if origin.divisor is not None:  # It is moved behind the sum, where `Runtime.backward` looks for it.
            value, divisor, is_mean = value * origin.divisor, origin.divisor * (nonzero(size) if is_mean else 1), False
        elif is_mean:
            value = value / max(self.numel(), 1)
        count = size if is_mean else origin.targets * (value != 0)  # A mask may have left a sum no target.
        Term(value.detach().clone(), count, is_mean, _stack(), origin.cover, hides_count).attach(value)
        return (value if divisor is None else value / divisor).to(result.dtype)


def _keeps_targets(name: str, argument: object, *, is_smaller: bool) -> bool:
    """Whether an operator's result still has all samples' targets: mapped, picked from, or summed sample by sample."""
    if name == "__getitem__":
        return not isinstance(argument[0] if isinstance(argument, tuple) and argument else argument, int)
    if name in (*_SUMS, "mean"):
        return name == "sum" and argument in (1, -1)
    return name == "masked_select" or not is_smaller


@torch.library.custom_op("devkit::term_gradient", mutates_args=())
def _term_gradient(gradient: torch.Tensor, value: torch.Tensor, count: torch.Tensor, is_mean: bool) -> torch.Tensor:
    term = Term(value.clone(), count.clone(), is_mean, hides_count=bool(value.dim()))
    return term.on_gradient(gradient).clone(memory_format=torch.contiguous_format)


_term_gradient.register_fake(lambda gradient, value, count, is_mean: gradient.new_empty(gradient.shape))


class _OpaqueTerm(torch.autograd.Function):
    """A compiled graph has no hooks, but it calls an operator that it cannot see into."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, count: torch.Tensor, is_mean: bool) -> torch.Tensor:
        ctx.save_for_backward(value, count)
        ctx.is_mean = is_mean
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _term_gradient(gradient, *ctx.saved_tensors, ctx.is_mean), None, None
