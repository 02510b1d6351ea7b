"""Which tokens get a trained row of the embedding and the head under LoRA: those that the base model never learned."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from devkit.models.config.spec import MOST_TOKEN_ROWS, ModelSpec
from devkit.models.weights.adapters import vocabulary_layers
from devkit.models.weights.build import template_of
from devkit.models.weights.load import stored_weights
from devkit.runtime.runtime import Runtime

# Of a typical row's distance from the mean. SmolLM2-135M's chat tokens lie within 0.03 of a reserved token's row, those
# of its instruction-tuned release 0.17 away, and ordinary tokens 0.47 or more from any other.
_ALIKE = 0.1
_SKETCH_WIDTH = 128  # A random projection to so many features keeps distances to about a tenth.


def choose_token_rows(rt: Runtime, spec: ModelSpec, ids_in_data: Callable[[], np.ndarray]) -> ModelSpec:
    """The spec, with a row for each unlearned token of the data that has none yet. Call it on every rank."""
    if spec.trains_whole_vocabulary:
        return spec
    with rt.suspend_watchdog():
        unlearned = _unlearned_tokens(spec, torch.tensor(ids_in_data())) if rt.is_main else set()
    ids = sorted(rt.broadcast(unlearned) - set(spec.token_ids))
    if ids and not spec.token_rows and (len(ids) > MOST_TOKEN_ROWS or not _peft_can_replace_rows(spec)):
        return replace(spec, trains_whole_vocabulary=True, starts_training_tokens=True)
    return replace(spec, token_rows=(*spec.token_rows, tuple(ids)), starts_training_tokens=True) if ids else spec


def _peft_can_replace_rows(spec: ModelSpec) -> bool:
    """Whether the embedding only looks rows up and scales them. peft would leave out anything else, such as a norm."""
    model = template_of(spec)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # peft finds a layer by the end of its name, and GIT's head is called `output`, as is a part of each block.
    heads = tuple(f".{name}" for name, layer in model.named_modules() if layer is head)
    if any(name.endswith(heads) for name, _ in model.named_modules()):
        return False
    return type(embedding).forward is torch.nn.Embedding.forward or hasattr(embedding, "embed_scale")


def vocabulary_tables(spec: ModelSpec) -> dict[str, torch.Tensor]:
    """The base model's embedding, and its head unless that is tied, by their layers' names."""
    template = template_of(spec)
    names = {f"{name}.weight" for name in vocabulary_layers(template)}
    return {name.removesuffix(".weight"): table for name, table in stored_weights(template, spec, names.__contains__)}


def _unlearned_tokens(spec: ModelSpec, in_data: torch.Tensor) -> set[int]:
    known = spec.vocab_size if spec.tokenizer is None else min(len(spec.tokenizer), spec.vocab_size)
    added = [] if spec.tokenizer is None else [token for token in spec.tokenizer.added_tokens_decoder if token < known]
    reserved = torch.tensor([*added, *range(known, spec.vocab_size)], dtype=torch.long)
    # An adapter has to bring every row that its base model lacks.
    found = set(range(spec.grown_from or known, known)) | spec.new_tokens.intersection(in_data.tolist())
    for table in vocabulary_tables(spec).values():
        unlearned = is_unlearned(table, reserved[reserved < len(table)])  # A head may lack the spare rows.
        found.update(in_data[torch.isin(in_data, unlearned.nonzero())].tolist())
    return found


def is_unlearned(table: torch.Tensor, reserved: torch.Tensor) -> torch.Tensor:
    """For each row, whether it equals another, or nearly equals zero, the mean or another of the `reserved` rows.

    Pretraining pushes the rows of all tokens that it never meets in the same way, or leaves them to decay.
    """
    projection = torch.randn(table.size(1), _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    rows = torch.cat([part.float() @ projection for part in table.split(4096)])
    mean = rows.mean(0)
    rows, zero = rows - mean, -mean
    nearest = torch.minimum(rows.norm(dim=1), (rows - zero).norm(dim=1))
    for some in reserved.split(256):
        distances = torch.cdist(rows, rows[some])
        distances[some, torch.arange(len(some))] = torch.inf
        nearest = torch.cat([nearest[:, None], distances], 1).amin(1)
    limit, order = _ALIKE * rows.norm(dim=1).median(), rows[:, 0].argsort()
    is_twin = rows[order].diff(dim=0).norm(dim=1) <= limit / 100  # Sorting puts equal rows side by side.
    nearest[order[1:][is_twin]] = nearest[order[:-1][is_twin]] = 0
    return nearest <= limit
