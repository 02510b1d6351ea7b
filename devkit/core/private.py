"""The private names of other libraries that the device layer needs. tests/core/test_private.py names each."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_map, tree_map_only

T = TypeVar("T")

map_leaves, foreach_div_ = tree_map, torch._foreach_div_


def map_tensors(function: Callable[[torch.Tensor], object], tree: T) -> T:
    """A copy of nested tuples, lists and dicts, with `function` applied to each tensor."""
    return tree_map_only(torch.Tensor, function, tree)


def wrap_loss_operators(wrap: Callable[[Callable[..., torch.Tensor]], Callable[..., torch.Tensor]]) -> None:
    """Replace the operators that `F.cross_entropy` and `F.nll_loss` look up at each call."""
    for name in ("cross_entropy_loss", "nll_loss_nd"):
        setattr(torch._C._nn, name, wrap(getattr(torch._C._nn, name)))


def is_in_func_transform() -> bool:
    """Whether this runs under `torch.func`'s vmap or grad, or is being traced by `torch.jit`."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def output_shapes(node: Any) -> list[Sequence[int]]:
    """The shapes of the forward outputs of an autograd node."""
    return [output.shape for output in node._input_metadata]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor of which this one is a view."""
    return tensor._base


def past_ddp(node: Any, index: int) -> tuple[Node | None, int]:
    """An edge, or the one behind it if it leads to the node through which DDP finds a model's unused weights."""
    if node is None or node.name() != "_DDPSinkBackward":
        return node, index
    has_gradient = node.needs_input_grad[1:]  # Its outputs count a None among the model's, and its edges do not.
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return edges[sum(has_gradient[:index])] if has_gradient[index] else (None, 0)


def call_node(node: Any, gradients: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    """The gradients of a built-in autograd node's inputs. It runs no hook, and frees nothing."""
    result = node(*gradients)
    return result if isinstance(result, tuple) else (result,)


def divisor_of(node: Any) -> torch.Tensor | float:
    """What a division's autograd node divided by: a tensor, or a number if the program gave one."""
    divisor = node._saved_other
    if not isinstance(divisor, torch.Tensor) or divisor.element_size() < 8:
        return divisor
    # torch has wrapped a number in a tensor, which differs from others only in that it widens no type.
    narrow = torch.empty((), dtype=torch.half if divisor.is_floating_point() else torch.int8)
    return divisor.item() if torch.result_type(divisor, narrow) == narrow.dtype else divisor


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def count_writes(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place."""
    return tensor._version


def forget_initialisation(model: nn.Module) -> None:
    """Remove the marks by which transformers skips the modules that it has initialised before."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)


def takes_grad_scale(optimizer: object) -> bool:
    """Whether the optimizer's kernel divides by `grad_scale` and skips on `found_inf`, as fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside torch.compile's wrapper, or None if this is no such wrapper."""
    return dict(module.named_children()).get("_orig_mod")


def argument_names(operator: Any) -> list[str]:
    """The names of an ATen operator's arguments. A higher-order operator has none."""
    return [argument.name for argument in operator._schema.arguments] if hasattr(operator, "_schema") else []


def compiler_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def configure_compiler() -> None:
    # Blocks are compiled apart, so DDP overlaps with them already. Splitting their graphs breaks FP8.
    torch._dynamo.config.optimize_ddp = False
    # torch's own layers, such as embeddings and norms, all count against one limit, which is 8 by default.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 16)
    # Otherwise the backward graph is compiled when it first runs, where a failure cannot be caught.
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
        torch._functorch.config.force_non_lazy_backward_lowering = True


def aggressive_recomputation(mark_saved: Callable[[torch.fx.Graph], None], file: str) -> AbstractContextManager[object]:
    """A block in which the compiler recomputes all but matrix multiplies and what `mark_saved`, of `file`, marks."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            mark_saved(graph)

        def uuid(self) -> bytes:  # for the compiler's cache
            return get_hash_for_files((file,))

    stack = ExitStack()
    stack.enter_context(torch._functorch.config.patch(aggressive_recomputation=True))
    stack.enter_context(torch._inductor.config.patch(joint_custom_post_pass=Pass()))
    return stack


def is_fsdp_unit(module: nn.Module) -> bool:
    """Without importing FSDP, which takes a second."""
    return hasattr(module, "_get_fsdp_state")


def gathered_weights(unit: Any) -> list[tuple[int, torch.Tensor]]:
    """The tensors that an FSDP unit gathers its own weights into, numbered. There are none before its first pass."""
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    weights = enumerate(weight for group in groups if group for weight in group.fsdp_params)
    return [(index, weight._unsharded_param) for index, weight in weights if hasattr(weight, "_unsharded_param")]


def fp8_master_weight(shard: torch.Tensor) -> torch.Tensor | None:
    """The fp32 tensor inside torchao's wrapper for FP8 all-gather, or None for any other tensor."""
    return getattr(shard, "_tensor", None)


def fp8_gathered_shard(weight: torch.Tensor) -> torch.Tensor | None:
    """torchao's wrapper around this rank's shard, if FSDP gathers the weight in FP8."""
    shard = getattr(weight, "_local_tensor", None)
    return shard if hasattr(shard, "_precomputed_scale") else None


def set_fp8_scales(shards: Sequence[Any], reduce_max: Callable[[torch.Tensor], object]) -> None:
    """Give each wrapper the scale of its largest magnitude, which `reduce_max` makes the whole weight's in place."""
    from torchao.float8.float8_utils import amax_to_scale

    reduce_max(largest := torch.stack(torch._foreach_norm([shard._tensor for shard in shards], torch.inf)))
    for shard, scale in zip(shards, amax_to_scale(largest, shards[0]._dtype), strict=True):
        shard._precomputed_scale = scale


def collectives_started() -> dict[str, int]:
    """How many collectives this rank has started, by process group."""
    counts = {}
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    for group, name in list(names.items()):
        with suppress(Exception):  # Not every collective library keeps count.
            counts[name] = group._get_sequence_number_for_group()
    return counts
