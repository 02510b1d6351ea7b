"""Counts the kernels that torch.compile would make for a GPU, on a machine that has none.

Each graph moves to a CUDA device that does not exist, and goes through Inductor's own passes, lowering and scheduler,
which decide what is fused and what is stored. No code is generated. This uses Inductor's internals, as of torch 2.13.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from roofline_operators import Counter, Kernel, unwritten
from torch._inductor import compile_fx, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

_GPU = torch.device("cuda", 0)
# Of an H100. They steer only where the compiler splits a reduction.
_PROPERTIES = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
_ROW_IN_REGISTERS = 1024  # A kernel loops over a longer row, once for each reduction that waits for another.
_ROW_IN_CACHE = 16384  # A longer row has left the cache before the next loop, because every processor has its own.
_UNSPOKEN = {"convert_element_type", "copy", "copy_", "expand", "full", "getitem", "iota", "permute", "reshape"}


@contextmanager
def compiled_for_a_gpu(counter: Counter) -> Iterator[None]:
    """Inside, a compiled function adds its kernels to `counter`, and returns tensors that were never written."""
    failures: list[Exception] = []

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[[list[Any]], Any]:
        outputs = torch.fx.node.map_arg(graph.graph.output_node().args[0], lambda node: node.meta["val"])
        try:
            kernels = _kernels_of(graph, inputs, options)
        except Exception as error:
            failures.append(error)
            raise

        def run(inputs: list[Any]) -> Any:
            inputs.clear()
            for kernel in kernels:
                counter.add(kernel)
            return tree_map_only(torch.Tensor, unwritten, outputs)

        run._boxed_call = True
        return run

    with (
        mock.patch.object(
            compile_fx, "compile_fx", functools.partial(compile_fx.compile_fx, inner_compile=compile_graph)
        ),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    if failures:  # devkit goes on in eager code, whose count would pass for the compiled one.
        raise RuntimeError(f"torch {torch.__version__} could not schedule a graph for a GPU.") from failures[0]


def _kernels_of(original: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> list[Kernel]:
    graph = torch.fx.GraphModule(original, copy.deepcopy(original.graph))
    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: _GPU, (node.args, dict(node.kwargs)))
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    kind = {key: options.get(key, False) for key in ("is_inference", "is_backward")}
    with _disable_current_modes(), _pretended_gpu(), torch._guards.tracing(torch._guards.TracingContext(fake_mode)):
        with fake_mode:
            inputs = tree_map_only(torch.Tensor, lambda tensor: unwritten(tensor, _GPU), inputs)
        with torch.no_grad(), V.set_fake_mode(fake_mode):
            compile_fx.view_to_reshape(graph)
            compile_fx.fake_tensor_prop(graph, inputs)
            compile_fx._recursive_record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph, is_inference=kind["is_inference"])
            lowering = GraphLowering(graph, example_inputs=inputs, shape_env=fake_mode.shape_env, **kind)
            with DebugContext(), V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                lowering.init_wrapper_code()
                return [kernel for node in scheduler.Scheduler(lowering.operations).nodes for kernel in _launches(node)]


@contextmanager
def _pretended_gpu() -> Iterator[None]:
    described = SimpleNamespace(**_PROPERTIES._asdict(), minor=0, name="H100", gcnArchName="H100")
    answers = [
        (scheduler, "has_triton", True),
        (DeviceProperties, "create", _PROPERTIES),
        (torch.cuda, "get_device_properties", described),
        (torch.cuda, "get_device_capability", (9, 0)),
        (torch.cuda, "current_device", 0),
    ]
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, return_value=answer))
        # The method would select the device, which a build without CUDA cannot do. The operator does not.
        stack.enter_context(mock.patch.object(FakeTensor, "copy_", lambda *args: torch.ops.aten.copy_(*args)))
        yield


def _launches(node: scheduler.BaseSchedulerNode) -> list[Kernel]:
    if isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
        return []
    if not isinstance(node, scheduler.ExternKernelSchedulerNode):
        origins = {origin.target for part in node.get_nodes() for origin in part.node.get_origins()}
        names = sorted({target.__name__.split(".")[0] for target in origins if callable(target)} - _UNSPOKEN)
        return [Kernel(f"fused {' '.join(names) or 'copy'}", "other", _fused_bytes(node.get_nodes()))]
    # A matrix multiply, attention, or whatever else the compiler leaves to torch: counted as it is in eager code.
    call = node.node.fx_node
    args, kwargs = torch.fx.node.map_arg((call.args, call.kwargs), lambda argument: argument.meta["val"])
    args, kwargs = tree_map_only(torch.Tensor, unwritten, (args, dict(kwargs)))
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
    with Counter() as counter:
        call.target(*args, **kwargs)
    return counter.kernels


def _fused_bytes(parts: list[scheduler.SchedulerNode]) -> int:
    """What the kernel reads from memory and writes to it. Values that only its own parts use stay in registers."""
    row = max((int(part.group[1][1]) for part in parts if part.is_reduction()), default=1)
    makers = {buffer.get_name(): part for part in parts for buffer in part.get_outputs()}
    loops: dict[scheduler.SchedulerNode, int] = {}
    reads: dict[tuple[str, int], set[MemoryDep]] = defaultdict(set)
    spilled = set()
    for part in parts:
        accesses = [access for access in part.read_writes.reads if isinstance(access, MemoryDep)]
        sources = [makers[access.name] for access in accesses if makers.get(access.name) in loops]
        loops[part] = max((loops[source] + source.is_reduction() for source in sources), default=0)
        for access in accesses:
            maker = makers.get(access.name)
            if maker not in loops or maker is part:
                reads[access.name, loops[part] if row > _ROW_IN_CACHE else 0].add(access)
            elif row > _ROW_IN_REGISTERS and loops[maker] < loops[part] and not maker.is_reduction():
                spilled.add(access.name)  # Made in one loop and used in a later one, it waits in memory.
                if row > _ROW_IN_CACHE:
                    reads[access.name, loops[part]].add(access)
    moved = sum(_bytes(name, accesses) for (name, _), accesses in reads.items())
    for part in parts:
        for buffer in part.get_outputs():
            is_used_outside = any(user.node not in loops for user in buffer.users if not user.is_weak)
            if is_used_outside or buffer.get_mutations() or buffer.get_aliases() or buffer.get_name() in spilled:
                writes = {access for access in part.read_writes.writes if isinstance(access, MemoryDep)}
                moved += _bytes(buffer.get_name(), writes)
    return moved


def _bytes(name: str, accesses: set[MemoryDep]) -> int:
    """Each access counts in full, although two may overlap, but together no more than the whole buffer."""
    elements = sum(int(_reach(access)) for access in accesses)
    return min(elements, int(V.graph.get_numel(name))) * V.graph.get_dtype(name).itemsize


def _reach(access: MemoryDep) -> Any:
    return ir.sympy_product(access.size) if access.is_indirect() else access.get_numel()
