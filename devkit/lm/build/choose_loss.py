"""Decides how a model's logits become its loss: in chunks where its head allows it, else through its own head."""

from contextlib import nullcontext
from typing import Any

import torch

from devkit.config.settings import Settings
from devkit.core.messages import say
from devkit.lm.amp.mixed_precision import weight_dtype
from devkit.lm.engine.model import make_micro_batch
from devkit.lm.engine.network import Network
from devkit.lm.loss.chunked import HeadLoss, RowLoss, check_custom_loss
from devkit.lm.parallel import tensor
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.verify.head_probe import HeadReport, probe_head, probe_tokens
from devkit.runtime.data_parallel import release_gathered_weights
from devkit.runtime.runtime import Runtime


def choose_loss(
    rt: Runtime, network: Network, meshes: Meshes, settings: Settings, vocabulary: int, custom: RowLoss | None
) -> str:
    """Sets the network's loss, and returns its kind for run.json."""
    if custom is not None:
        check_custom_loss(custom, vocabulary, rt.device)
    network.z_loss, network.custom_loss = settings.z_loss, custom
    report = _probe(rt, network, meshes, settings, vocabulary) if network.is_last else None
    if report is not None:
        network.adds_loss_terms = report.adds_loss_terms
        if not report.reads_decoder:  # Something between the two, such as a transform's hook, must not be passed over.
            network.decoder = None
    if report is not None and report.obstacle is None:
        options: dict[str, Any] = {"dtype": rt.dtype, "scale": report.scale, "cap": report.cap}
        if meshes.tp is not None and settings.loss_parallel:
            size = network.model.get_output_embeddings().out_features
            first_token, part_size = tensor.vocabulary_part(size, meshes.tp)
            options.update(group=meshes.tp.get_group(), first_token=first_token, part_size=part_size, vocabulary=size)
        network.head_loss = HeadLoss(backend=rt.backend, z_loss=settings.z_loss, custom=custom, **options)
    obstacle = rt.gather(report and report.obstacle)[-1]
    if obstacle is None:
        return "chunked"
    say(f"note: using the model's own head, which holds all the logits, because {obstacle}.")
    return "the model's own head"


def _probe(rt: Runtime, network: Network, meshes: Meshes, settings: Settings, vocabulary: int) -> HeadReport:
    # The smallest batch that every layout and FP8 accept.
    row_length = (settings.seq_len or 1) // settings.cp
    length = min(8 * settings.tp, row_length)
    length, rows = (length, 2) if length % 8 == 0 else (max(row_length, 2), 16)
    tokens = probe_tokens(rows, length, vocabulary, shared=1).to(rt.device)
    micro_batch = make_micro_batch(meshes, tokens, tokens)
    dtype, inputs = weight_dtype(rt.dtype, meshes.layout), tokens
    if any(weight.dtype == torch.bfloat16 for weight in network.parameters()):  # LoRA's frozen ones
        dtype = torch.bfloat16
    if not network.is_first:
        hidden = torch.randn(rows, length, network.width, generator=torch.Generator().manual_seed(0))
        inputs = hidden.to(rt.device, dtype)
    reports = []
    with torch.no_grad(), nullcontext() if dtype == torch.float32 else rt.autocast():
        network.eval()
        network(inputs, micro_batch, lambda: reports.append(probe_head(network, micro_batch)))
        network.train()
    release_gathered_weights(network)
    return reports[0]
