"""The choice of how a model's logits become its loss: in chunks where its head allows it, else through its own head."""

from contextlib import nullcontext
from typing import Any

import torch

from devkit.config.settings import BatchShape, Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.launchers.cpu_collectives import first_problem
from devkit.lm.amp.mixed_precision import weight_dtype
from devkit.lm.engine.criterion import Criterion
from devkit.lm.engine.model import LanguageModel, make_micro_batch
from devkit.lm.engine.network import MicroBatch, Network
from devkit.lm.loss.base import RowLoss
from devkit.lm.loss.chunked import HeadLoss
from devkit.lm.loss.custom import check_custom_loss
from devkit.lm.parallel import tensor
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.verify.head_probe import HeadReport, probe_head, probe_tokens
from devkit.runtime.data_parallel import release_gathered_weights
from devkit.runtime.runtime import Runtime


def choose_loss(
    rt: Runtime,
    network: Network,
    meshes: Meshes,
    settings: Settings,
    vocabulary: int,
    custom: RowLoss | None,
    teacher: LanguageModel | None = None,
) -> tuple[Criterion, str]:
    """The criterion that gives this model's own loss, and its kind for run.json."""
    if custom is not None:
        check_custom_loss(custom, vocabulary, rt.device, teacher is not None)
    elif teacher is not None:
        raise Refusal("A teacher's logits go to a loss of your own. Give loss=f(logits, targets, teacher_logits) too.")
    teacher_head = None if teacher is None else teacher.teacher_head()
    if custom is not None and teacher_head is not None:
        custom = teacher_head.teach(custom)
    row_length = BatchShape.of(settings).seq_len // settings.cp
    report = _probe(rt, network, meshes, row_length, vocabulary) if network.is_last else HeadReport()
    head_loss = None
    if network.is_last and report.obstacle is None:
        options: dict[str, Any] = {"dtype": rt.dtype, "scale": report.scale, "cap": report.cap}
        if meshes.tp is not None and settings.loss_parallel:
            size = network.model.get_output_embeddings().out_features
            first_token, part_size = tensor.vocabulary_part(size, meshes.tp)
            options.update(group=meshes.tp.get_group(), first_token=first_token, part_size=part_size, vocabulary=size)
        head_loss = HeadLoss(backend=rt.backend, z_loss=settings.z_loss, custom=custom, **options)
    criterion = Criterion(
        settings.z_loss, custom, head_loss, report.adds_loss_terms, report.reads_decoder, teacher=teacher_head
    )
    if found := first_problem(rt, report.obstacle):
        say(f"note: using the model's own head, which holds all the logits, because {found[1]}.")
    return criterion, "the model's own head" if found else "chunked"


def _probe(rt: Runtime, network: Network, meshes: Meshes, row_length: int, vocabulary: int) -> HeadReport:
    # The smallest batch that every layout and FP8 accept.
    length = min(8 * meshes.layout.tp, row_length)
    length, rows = (length, 2) if length % 8 == 0 else (max(row_length, 2), 16)
    tokens = probe_tokens(rows, length, vocabulary, shared=1).to(rt.device)
    micro_batch = make_micro_batch(meshes, tokens, tokens)
    dtype, inputs = weight_dtype(rt.dtype, meshes.layout), tokens
    if any(weight.dtype == torch.bfloat16 for weight in network.parameters()):  # LoRA's frozen ones
        dtype = torch.bfloat16
    if not network.is_first:
        hidden = torch.randn(rows, length, network.width, generator=torch.Generator().manual_seed(0))
        inputs = hidden.to(rt.device, dtype)

    def probe(network: Network, micro_batch: MicroBatch) -> None:
        with torch.autocast(rt.device.type, enabled=False) if dtype == torch.float32 else nullcontext():
            reports.append(probe_head(network, micro_batch))

    reports: list[HeadReport] = []  # FSDP would look for tensors in a result.
    with torch.no_grad():
        network.eval()(inputs, micro_batch, probe)
    release_gathered_weights(network.train())
    return reports[0]
