"""The memory of one block's activations, from a record of its operators and of how long their results are needed.

The record is of eager code. The compiler's effect follows from one rule: it fuses every operator but matrix multiplies,
attention and the like, and stores only what those read and write. The backward pass recomputes the rest.
"""

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Literal

import torch

from devkit.run.memory.private import TorchDispatchMode

# The traced batch's rows. No layer's size is a multiple of this prime, so any tensor's that is grows with the batch.
ROWS = 1009
_PRODUCT = re.compile(r"mm$|linear|attention")
_UNFUSED = re.compile(r"mm$|attention|convolution|sort|topk|cumsum|scatter|index_add|index_put|bernoulli|dropout")

# Tensor parallelism cuts what is inner, and sequence parallelism what is outer. A column layer's input is gathered,
# unless the layer does that itself as it multiplies. What latent attention's uncut layers read and write stays whole.
Region = Literal["outer", "gathered", "inner", "whole"]


class TraceTooLong(Exception):
    """The block loops over its positions."""


@dataclass(eq=False)
class Buffer:
    """The storage of a traced tensor."""

    nbytes: float  # for each row. It is 0 for weights, their gradients and whatever else does not grow with the batch.
    region: Region = "outer"
    made_at: int = 0
    sources: list["Buffer"] | None = None  # what it could be recomputed from, if a fusible operator made it
    is_stored: bool = True  # by compiled code
    is_product: bool = False
    feeds_matmul: bool = False
    feeds_attention: bool = False
    freed_at: int = 0  # A variable may hold it long after its last use.


@dataclass(frozen=True)
class BlockMemory:
    """Bytes for each row of a micro-batch."""

    saved: float  # from the forward pass until the backward pass
    peak: float  # during either, with what is saved


@dataclass
class Trace:
    """The operators of a block's forward and backward pass, each as its inputs and its outputs."""

    steps: list[tuple[list[Buffer], list[Buffer]]] = field(default_factory=list)
    hidden: Buffer = field(default_factory=lambda: Buffer(0))  # the block's input
    backward_starts: int = 0
    joined: list[list[Buffer]] = field(default_factory=list)  # the outputs of layers that can multiply as one

    def scale(self, factor: float) -> None:
        for buffer in {self.hidden, *(buffer for _, outputs in self.steps for buffer in outputs)}:
            buffer.nbytes *= factor

    def multiplied(self, shares: Mapping[Region, float]) -> float:
        """The bytes for each row of all that the forward pass's linear layers read."""
        made = {self.hidden, *(buffer for _, outputs in self.steps[: self.backward_starts] for buffer in outputs)}
        return sum(buffer.nbytes * shares[buffer.region] for buffer in made if buffer.feeds_matmul)

    def memory(
        self, shares: Mapping[Region, float], *, compiled: bool, fp8: bool, joins: bool, checkpointing: object
    ) -> BlockMemory:
        """`shares` is the part of each region that one rank holds."""

        def size(buffer: Buffer) -> float:
            return buffer.nbytes * shares[buffer.region]

        @functools.cache
        def read(buffer: Buffer, in_backward: bool) -> frozenset[Buffer]:
            """The stored buffers that an operator reads in this one's place."""
            # FP8 casts a matrix multiply's input for each pass apart, and the cast is fused with what made the input.
            is_remade = in_backward and buffer.made_at < self.backward_starts and fp8 and buffer.feeds_matmul
            if not compiled or buffer.sources is None or (buffer.is_stored and not is_remade):
                return frozenset([buffer])
            return frozenset().union(*(read(source, in_backward) for source in buffer.sources))

        last_use = {self.hidden: 0}
        for time, (inputs, outputs) in enumerate(self.steps):
            if stored := [buffer for buffer in outputs if buffer.is_stored or not compiled]:
                reads = [each for buffer in inputs for each in read(buffer, time >= self.backward_starts)]
                last_use |= dict.fromkeys([*reads, *stored], time)
        for buffer in last_use if not compiled else ():
            if buffer.freed_at < self.backward_starts:
                last_use[buffer] = max(last_use[buffer], buffer.freed_at)
        for views in self.joined if joins else ():  # Any one of them keeps the whole result.
            last_use |= dict.fromkeys(views, max(last_use[view] for view in views))
        changes = [0.0] * (len(self.steps) + 1)
        for buffer, time in last_use.items():
            changes[buffer.made_at] += size(buffer)
            changes[time + 1] -= size(buffer)
        saved = [buffer for buffer, time in last_use.items() if buffer.made_at < self.backward_starts <= time]
        if checkpointing == "selective" and compiled:  # The compiler sees little gain in recomputing narrow inputs.
            narrow = [buffer for buffer in saved if buffer.feeds_matmul and buffer.nbytes <= self.hidden.nbytes]
            narrow += [buffer for buffer in saved if fp8 and buffer.feeds_attention]
            saved = list({self.hidden, *narrow, *(buffer for buffer in saved if buffer.is_product)})
        elif checkpointing == "selective":
            products = [buffer for buffer in last_use if buffer.is_product and buffer.made_at < self.backward_starts]
            saved = [self.hidden, *products]
        elif checkpointing:
            saved = [self.hidden]
            changes[0] += size(self.hidden)  # The gradient has arrived when the forward pass runs again.
            changes[self.backward_starts] -= size(self.hidden)
        return BlockMemory(sum(map(size, saved)), max(itertools.accumulate(changes)))


class Recorder(TorchDispatchMode):
    """Writes a `Trace` of the operators that run under it."""

    def __init__(self, hidden: torch.Tensor, most_operators: float) -> None:
        super().__init__()
        self._operators_left = most_operators
        self.region: Region = "outer"
        self.trace = Trace(hidden=Buffer(hidden.nbytes / ROWS))
        self._buffers = weakref.WeakKeyDictionary({hidden.untyped_storage(): self.trace.hidden})
        self._watches: dict[int, object] = {}  # A result in place takes its input's over.

    def buffer_of(self, tensor: torch.Tensor) -> Buffer:
        return self._buffers.setdefault(tensor.untyped_storage(), Buffer(0))

    def run_backward(self, output: torch.Tensor, hidden: torch.Tensor) -> None:
        self.buffer_of(output).is_stored = True
        first = self.trace.backward_starts = len(self.trace.steps)
        grad_output = torch.empty(output.shape, dtype=output.dtype)
        self.buffer_of(grad_output).is_stored = True
        output.backward(grad_output)
        assert hidden.grad is not None
        self.buffer_of(hidden.grad).is_stored = True
        for buffer in (buffer for _, outputs in self.trace.steps[first:] for buffer in outputs):
            buffer.region = "gathered" if buffer.nbytes == self.trace.hidden.nbytes else "inner"
        # Autograd holds the incoming gradient until the block's pass ends.
        self.trace.steps.append(([self.buffer_of(grad_output)], [Buffer(0, made_at=len(self.trace.steps))]))

    def __torch_dispatch__(
        self,
        operator: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result, steps = operator(*args, **(kwargs or {})), self.trace.steps
        self._operators_left -= 1
        if self._operators_left < 0:
            raise TraceTooLong
        namespace, name, *_ = str(operator).split(".")
        is_in_place, is_fused = name.endswith("_"), namespace == "aten" and not _UNFUSED.search(name)
        inputs, outputs = [self.buffer_of(tensor) for tensor in _tensors([args, *(kwargs or {}).values()])], []
        for tensor in _tensors(result):
            if (storage := tensor.untyped_storage()) in self._buffers and not is_in_place:
                continue  # a view
            nbytes = 0 if storage.nbytes() % ROWS else storage.nbytes() / ROWS
            is_reduction = 4 * nbytes < max((buffer.nbytes for buffer in inputs), default=0)
            # The compiler adds one product to another, such as an adapter's, inside the matrix multiply.
            is_product = _PRODUCT.search(name) or (name == "add" and all(buffer.is_product for buffer in inputs))
            is_stored = bool(is_reduction or is_product or not is_fused)
            made = Buffer(nbytes, self.region, len(steps), None if is_stored else inputs, is_stored, bool(is_product))
            self._buffers[storage] = made
            self._watches[id(storage)] = weakref.ref(storage, functools.partial(_note_freed, made, steps))
            outputs.append(made)
        for buffer in inputs if outputs and not is_fused else ():
            buffer.is_stored, buffer.feeds_matmul = True, buffer.feeds_matmul or name in ("mm", "addmm")
            buffer.feeds_attention |= "attention" in name
        if outputs:
            steps.append((inputs, outputs))
        return result


def _note_freed(buffer: Buffer, steps: Sized, storage: object) -> None:
    buffer.freed_at = len(steps) - 1


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
