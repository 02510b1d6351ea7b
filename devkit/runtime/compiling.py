"""torch.compile and activation checkpointing, block by block."""

import copy
import functools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from backends.base import Backend
from devkit.core import private
from devkit.core.errors import Refusal, option, summarise
from devkit.core.messages import say

Forward = Callable[..., Any]

_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm", "_linear_pointwise"}
_MATMULS |= {"cast_linear", "grouped_linear", "nf4_linear", "overlapped_linear"}  # devkit's own operators


class Compiler:
    """Compiles the modules of one model, and reports each graph break."""

    def __init__(
        self, *, refuses: bool = True, options: dict[str, Any] | None = None, has_collectives: bool = False
    ) -> None:
        """Where the compiler fails, a Refusal is raised, or without `refuses` all parts go on in eager code."""
        self.is_on = True
        self.refuses, self.options, self.has_collectives = refuses, options, has_collectives
        self.failure: str | None = None
        self.breaks: dict[str, str] = {}  # the cause, by the module's class

    def compile(self, module: nn.Module, *, selective: bool = False) -> None:
        private.configure_compiler()
        vars(module)["forward"] = _Compiled(self, type(module).__name__, module.forward, selective)

    def function(self, function: Forward) -> Forward:
        """The function, compiled whenever the modules are. If that fails, as it may on one rank, only it is eager."""
        private.configure_compiler()
        compiled = _Compiled(Compiler(refuses=False), function.__name__, function, selective=False)
        return lambda *args: (compiled if self.is_on and not self.failure else function)(*args)

    def note_break(self, kind: str, cause: str) -> None:
        self.breaks[kind] = cause
        say(
            f"note: {kind} runs partly or wholly in eager code, which is slower ({cause}). "
            "TORCH_LOGS=graph_breaks,recompiles shows where."
        )

    def note_failure(self, kind: str, cause: str) -> None:
        if self.refuses:
            raise Refusal(f"{kind} cannot be compiled ({cause}). Turn compiling off ({option('compile', False)}).")
        self.failure = f"{kind} cannot be compiled ({cause})"
        say(f"note: {self.failure}, so the run goes on in eager code, which may need more memory.")


class _Compiled:
    """A module's compiled `forward`. Asking for one whole graph first makes the compiler say why it cannot."""

    def __init__(self, compiler: Compiler, kind: str, forward: Forward, selective: bool) -> None:
        self._compiler, self._kind, self._selective = compiler, kind, selective
        self._eager = functools.partial(_checkpointed, forward, True) if selective else forward
        # Other ranks' blocks may still be compiled, and those do not repeat their collectives in the backward pass.
        self._after_failure = forward if compiler.has_collectives else self._eager
        self._whole = torch.compile(forward, dynamic=False, fullgraph=True, options=compiler.options)
        self._in_pieces = torch.compile(forward, dynamic=False, options=compiler.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiler, cause = self._compiler, None
        if not compiler.is_on:
            return self._eager(*args, **kwargs)
        if compiler.failure:
            return self._after_failure(*args, **kwargs)
        errors = private.compiler_errors()
        with (
            private.aggressive_recomputation(_save_seeds_and_attention, __file__) if self._selective else nullcontext()
        ):
            if self._kind not in compiler.breaks:
                try:
                    return self._whole(*args, **kwargs)
                except errors as error:
                    cause = summarise(error)
            try:
                output = self._in_pieces(*args, **kwargs)
            except errors as error:
                failure = summarise(error)
            else:
                if cause is not None:
                    compiler.note_break(self._kind, cause)
                return output
        compiler.is_on = False  # for the functions that it calls too, which a recomputation will run eagerly
        try:
            output = self._after_failure(*args, **kwargs)  # First, so that the model's own fault is raised as itself.
        finally:
            compiler.is_on = True
        compiler.note_failure(self._kind, failure)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        # A copy of the model, such as a moving average, must not run the original's weights.
        return copy.deepcopy(self._eager, memo)


def _save_seeds_and_attention(graph: torch.fx.Graph) -> None:
    # torch's own list of what is never recomputed lacks several attention kernels, our multiply with its collective,
    # and the compiler's dropout seeds. Drawn again, those would give the backward pass other masks.
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        name = getattr(node.target, "__name__", "")
        if is_random or "attention" in name or name.startswith("overlapped_linear."):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def wrap_blocks(
    backend: Backend,
    blocks: Iterable[nn.Module],
    *,
    compile: bool | Compiler,
    activation_checkpointing: bool | str | None,
) -> None:
    """Compile or checkpoint each block's `forward`. Weights keep their names, and FSDP's hooks stay outside."""
    compiler = Compiler() if compile is True else compile
    selective = activation_checkpointing == "selective"
    for block in blocks:
        if compiler:
            compiler.compile(block, selective=selective)
        else:
            backend.tune_layers(block)
        # Outside the compiler: given a checkpointed transformers block, it gives up.
        if activation_checkpointing and not (compiler and selective):
            vars(block)["forward"] = functools.partial(_checkpointed, block.forward, selective)


def _checkpointed(forward: Forward, selective: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if selective:
        kwargs["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _save_matmuls)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _save_matmuls(context: object, operator: Forward, *args: object, **kwargs: object) -> CheckpointPolicy:
    name = getattr(operator, "overloadpacket", operator).__name__
    if name in _MATMULS:
        return CheckpointPolicy.MUST_SAVE
    if "attention" in name and (names := private.argument_names(operator)):
        given = dict(zip(names, args, strict=False)) | kwargs
        # A kept result draws no random numbers the second time, so every later dropout mask would change.
        if not given.get("dropout_p"):
            return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE
