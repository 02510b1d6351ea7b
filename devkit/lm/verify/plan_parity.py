"""The parity check of a derived or registered plan: a tiny model takes a step under it, and another step whole."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import nn

from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal, summarise
from devkit.core.messages import collected, say
from devkit.core.seeds import host_generators_kept, random_state_kept
from devkit.core.shards import local, local_region
from devkit.data.batches import Batch
from devkit.launchers.cpu_collectives import first_problem
from devkit.lm.engine.model import LanguageModel
from devkit.lm.plans.plan import Plan, find_plan, is_built_in
from devkit.lm.verify.compare import PassResult, Tolerance, disagreement
from devkit.lm.verify.kernel_parity import TrialPass
from devkit.lm.verify.tiny_config import Target
from devkit.lm.verify.tiny_model import NoTinyModel, Probe, TinyModel
from devkit.models.config.spec import ModelSpec
from devkit.runtime.runtime import Runtime

T = TypeVar("T")
LayOut = Callable[[Runtime, ModelSpec, Settings], LanguageModel]

# Of each gradient's norm. fp32's rounding through a hundred layers stays far below, and a mistake far above.
_TOLERANCE = 1e-3
_TOLERANCE_IN_TF32 = 3e-2
# Rounding can tip a router's choice or a ReLU, on some tokens. A mistake shows on all.
_ATTEMPTS = 3


def check_plan_parity(rt: Runtime, spec: ModelSpec, settings: Settings, plan: Plan, lay_out: LayOut) -> bool:
    """Whether the plan leaves the gradients as they are. If not, a run that needs it is refused.

    Call it on every rank. `lay_out` builds a model with this plan.
    """
    if is_built_in(plan):  # The tests hold these to plain PyTorch.
        return True
    kind, is_derived = spec.config.model_type, find_plan(spec.config) is None
    subject, flags = f"{'derived' if is_derived else 'registered'} plan for {kind}", _flags(settings)
    under, is_optional = " ".join(flags) or "this layout", is_derived and not flags
    try:
        problem = _try_out(rt, spec, settings, lay_out)
        problem = problem and f"fails under {under}: {problem.rstrip('.')}"
        fix = ", or give it a plan with devkit.register_plan" if is_derived else ", or correct the plan"
    except NoTinyModel as error:
        problem, fix = f"cannot be checked, because no tiny copy of the model runs ({error})", ""
        is_optional = not flags
    if problem is None:
        say(f"plan: the {subject} gives a tiny model the same gradients as one rank under {under}")
    elif is_optional:
        say(f"note: training with transformers' own attention, which is slower, because the {subject} {problem}.")
    else:
        raise Refusal(f"The {subject} {problem}. {_advice(flags)}{fix}.")
    return problem is None


def check_sequence_parallel(rt: Runtime, spec: ModelSpec, settings: Settings, plan: Plan, lay_out: LayOut) -> bool:
    """Whether a plan that has passed without sequence parallelism, as some steps may run, also passes with it."""
    if is_built_in(plan):
        return True
    try:
        problem = _try_out(rt, spec, replace(settings, sequence_parallel=True), lay_out)
    except NoTinyModel as error:
        problem = f"no tiny copy of the model runs ({error})"
    if problem is not None:
        say(f"note: training without sequence parallelism, because with it, {problem.rstrip('.')}.")
    return problem is None


def _try_out(rt: Runtime, spec: ModelSpec, settings: Settings, lay_out: LayOut) -> str | None:
    # What the tiny model says of itself is of no use.
    with host_generators_kept(), random_state_kept(rt.backend), torch.enable_grad(), _without_tf32(), collected():
        return _find_problem(_CheckRuntime(rt.job, precision="fp32"), spec, settings, lay_out)


def _flags(settings: Settings) -> list[str]:
    flags = [f"--{axis} {size}" for axis in ("tp", "cp", "pp") if (size := getattr(settings, axis)) > 1]
    if settings.sequence_parallel and settings.tp > 1:
        flags.append("--sequence-parallel")
    if settings.document_attention:
        flags.append("--document-attention")
    return flags


def _advice(flags: list[str]) -> str:
    if flags == ["--document-attention"]:
        return "Use --no-packing instead"
    if len(flags) > 1:
        return "Drop one of these flags, with --dp-mode fsdp to save memory"
    return "Use --dp-mode fsdp instead" if flags else "Remove its register_plan call"


@dataclass(frozen=True)
class _Failure:
    problem: str
    kind: type[Exception]


class _Abandoned(Exception):
    """Some rank has met an error."""


class _CheckRuntime(Runtime):
    """A runtime on which a rank that fails says so in place of its next `gather`, so that no other waits for it."""

    def gather(self, value: T) -> list[T]:
        values = super().gather(value)
        for each in values:
            if isinstance(each, _Failure):
                raise each.kind(each.problem) from None
        return values

    @contextmanager
    def together(self, kind: type[Exception] = _Abandoned) -> Iterator[None]:
        """Raise any rank's error on all ranks, as a `kind`."""
        failure = None
        try:
            yield
        except (_Abandoned, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = _Failure(_describe(error), kind)
        self.gather(failure)


def _describe(error: Exception) -> str:
    """The error's gist, with the name of the innermost layer that was running."""
    if isinstance(error, Refusal | NoTinyModel):
        return str(error).split(". ")[0]  # without its advice
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    running = [module for frame in frames if isinstance(module := frame.f_locals.get("self"), nn.Module)]
    model = next((module for module in running if hasattr(module, "config")), None)
    model = getattr(running[0], "model", model) if running and not hasattr(running[0], "config") else model
    names = {} if model is None else {module: name for name, module in model.named_modules()}
    layer = next((names[module] for module in reversed(running) if names.get(module)), "the model")
    return f"{layer} raises {summarise(error)}"


def _find_problem(rt: _CheckRuntime, spec: ModelSpec, settings: Settings, lay_out: LayOut) -> str | None:
    target, layout = Target.of(settings), Layout.of(settings, rt.world_size)
    with rt.together(NoTinyModel):
        whole = TinyModel(spec.config, target, rt.device, settings.document_attention, spec.trust_remote_code)
    first, second = whole.first_probe.logits[:, 0]
    tolerance = _TOLERANCE_IN_TF32 if _rounds_products(rt.device) else _TOLERANCE
    try:
        with rt.together():
            if (first - second).norm() > tolerance * first.norm():
                raise Refusal("the model reads later tokens")
            small = ModelSpec(whole.config, None, None, spec.trust_remote_code, target.vocabulary, None)
            model = lay_out(rt, small, _small_settings(settings, layout, target))
            _take_weights(model, whole)
        if layout.pp > 1:
            held = {name for names in rt.gather(list(model.tensors())) for name in names}
            if lost := [name for name in whole.first_probe.result.gradients if name not in held]:
                return f"no stage holds {lost[0]}"
            with rt.together():  # Each stage alone first: in a pipeline, the others would wait for one that fails.
                shape, packed = (2, target.length // layout.cp), settings.document_attention
                TrialPass(rt, model._runner, model._meshes, shape, target.ordinary_tokens, packed).read(dropout=False)
        for attempt in range(_ATTEMPTS):
            with rt.together():
                probe = whole.probe(attempt) if attempt else whole.first_probe
                own = _compare(model, probe, layout, rt, tolerance)
            if not (found := first_problem(rt, own)):
                return None
    except _Abandoned as abandoned:
        return f"in a tiny model, {abandoned}"
    return found and f"in a tiny model, {found[1]}"


def _small_settings(settings: Settings, layout: Layout, target: Target) -> Settings:
    """The run's layout, on the plain path. Each rank takes the same two rows, however many ranks there are."""
    kept = ("dp", "dp_mode", "dp_shard", "tp", "cp", "pp", "ep", "loss_parallel")
    return Settings(
        **{name: getattr(settings, name) for name in (*kept, "document_attention", "trust_remote_code")},
        sequence_parallel=bool(settings.sequence_parallel),
        seq_len=target.length,
        micro_batch_size=2,
        batch_size=2 * layout.dp * layout.pp,
        router_bias_rate=0.0,
        precision="fp32",
        compile=False,
        graphs=False,
    )


@torch.no_grad()
def _take_weights(model: LanguageModel, whole: TinyModel) -> None:
    weights = whole.weights()
    for name, tensor in model.tensors().items():
        local(tensor).copy_(weights[name][local_region(tensor)])


def _compare(model: LanguageModel, probe: Probe, layout: Layout, rt: Runtime, tolerance: float) -> str | None:
    """How this rank's gradients differ from the same parts of the whole model's, if they do."""
    at = layout.coordinates(rt.rank)
    inputs, targets = (
        rows.chunk(layout.cp, 1)[at.cp].repeat(layout.pp, 1, 1) for rows in (probe.tokens, probe.targets)
    )
    documents = None if probe.documents is None else probe.documents.repeat(layout.pp, 1, 1)
    model.module.eval().zero_grad()
    share = model.forward_backward(Batch(step=1, inputs=inputs, targets=targets, tokens=0, documents=documents))
    gradients = probe.result.copy().gradients
    for name, weight in model.tensors().items():
        if weight.grad is not None:
            gradients[name][local_region(weight)] = local(weight.grad)
    limits = Tolerance(tolerance, tolerance, tolerance, floor=0.01)
    return disagreement(PassResult(rt.sum(share), gradients), probe.result, limits, "the whole model")


@contextmanager
def _without_tf32() -> Iterator[None]:
    with ExitStack() as restore:
        with suppress(RuntimeError):  # It raises once a program has used torch's newer switches, which then stay.
            if (before := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                restore.callback(torch.set_float32_matmul_precision, before)
        yield


def _rounds_products(device: torch.device) -> bool:
    """Whether fp32 matrices are still multiplied in fewer bits, as a driver's variable can demand."""
    matrix = torch.full((64, 64), 1 + 2**-14, device=device)
    return not torch.equal(matrix @ torch.eye(64, device=device), matrix)
