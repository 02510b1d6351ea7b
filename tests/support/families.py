"""Takes one step of many architectures in one launch, and holds each gradient to plain PyTorch."""

import contextlib
import copy
import io
import itertools
import math
import time
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import torch
import torch.nn.functional as F
from huggingface_hub.errors import StrictDataclassClassValidationError
from transformers import AutoConfig

import devkit
from devkit.config.layout import Layout
from devkit.core.shards import local, local_region
from devkit.data.batches import Batch
from devkit.lm.build import prepare
from devkit.lm.plans.plan import from_transformers
from devkit.lm.verify.tiny_config import Target, tiny_configs
from devkit.models.config.architecture import auto_class, change_config
from devkit.models.config.spec import ModelSpec
from tests.support import harness

TOLERANCE, SEQ_LEN, LAYERS = 1e-5, 16, 2
LAYOUTS = {
    "tp": {"tp": 2},
    "cp": {"cp": 2},
    "pp": {"pp": 2},
    "documents": {"document_attention": True},
}
# Windows then come out shorter than a row. Tables of positions must not.
_TARGET = Target(seq_len=2**31, tp=2, length=SEQ_LEN)
_DOCUMENTS = [(0, 11, 16), (0, 2, 16), (0, 16), (0, 6, 7, 16)]
_ROPE = {"rope_type": "default", "rope_theta": 1e4}

# What a family's default config lacks to be built at all, or to show what its released models have.
FIELDS = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "falcon": {"num_attention_heads": 64, "hidden_size": 4096, "num_kv_heads": 8, "new_decoder_architecture": True},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4, "moe_topk": 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "cohere": {"use_qk_norm": True},
    "phi3": {"num_key_value_heads": 8, "sliding_window": 2047},
    "olmo2": {"num_key_value_heads": 8},
    "smollm3": {"no_rope_layer_interval": 2},
    "starcoder2": {"sliding_window": 4096},
}


def default_config(family, **changes):
    try:
        config = AutoConfig.for_model(family, **copy.deepcopy(FIELDS.get(family, {})) | changes)
    except StrictDataclassClassValidationError as error:
        raise devkit.Refusal(f"transformers rejects its own default config: {error}") from error
    if getattr(config, "is_decoder", None) is False and not config.is_encoder_decoder:
        config.is_decoder = True
    return change_config(config, devkit.Settings(model=family))


def small_config(family, **changes):
    """The family's default config, with a layer of each kind and at a minute width. `changes` are made first."""
    config = default_config(family, **changes)
    fields = config.to_dict()
    text = config.get_text_config(decoder=True)
    _keep_few_layers(fields if text is config else fields["text_config"], text)
    fields.pop("model_type")
    with contextlib.suppress(Exception):  # Some configs number their layers in fields of their own, and keep them all.
        config = type(config)(**fields)
    failures = []
    for make in tiny_configs(config, _TARGET):
        try:
            small = make()
            for name in ("max_position_embeddings", "n_positions", "max_seq_len"):
                if name in vars(text := small.get_text_config(decoder=True)) and vars(text)[name] == 8:
                    vars(text)[name] = 2 * SEQ_LEN
            with torch.device("meta"):
                assert sum(weight.numel() for weight in _plain_model(small).parameters()) < 2e7, "too large"
            return small
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _keep_few_layers(fields, text):
    name = text.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if name not in fields:
        return
    count = fields[name]
    lists = {key: value for key, value in fields.items() if isinstance(value, list) and len(value) == count}
    overrides = {int(index): value for index, value in (fields.get("per_layer_config") or {}).items()}
    kinds = {}
    for index in range(count):
        kinds.setdefault(repr([value[index] for key, value in lists.items() if "type" in key or "rope" in key]), index)
    kept = sorted(kinds.values())[:4]
    kept = sorted({*kept, *[index for index in range(count) if index not in kept][: max(0, LAYERS - len(kept))]})
    fields.update({key: [value[index] for index in kept] for key, value in lists.items()}, **{name: len(kept)})
    fields.pop("hybrid_layer_ids", None)  # Zamba2 finds them again.
    if overrides:
        fields["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    for key in ("first_k_dense_replace", "num_dense_layers", "max_window_layers"):
        if key in fields:
            fields[key] = 1
    if fields.get("num_kv_shared_layers"):  # Each kind of layer comes again, and reads the first one's keys.
        fields.update({key: fields[key] * 2 for key in lists}, num_kv_shared_layers=len(kept), **{name: 2 * len(kept)})
        if overrides:
            fields["per_layer_config"] |= {new + len(kept): value for new, value in fields["per_layer_config"].items()}


def _plain_model(config):
    return auto_class(config).from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)


class Reference:
    """transformers' own eager model, on one row or one document at a time."""

    def __init__(self, config):
        torch.manual_seed(1)
        self.config, self.model = config, _plain_model(config).eval()
        for weight in self.model.parameters():
            is_matrix = weight.dim() >= 2 and weight.std() > 0
            weight.data = torch.randn_like(weight) * 0.1 + (0 if is_matrix else weight.data)
        self.rows = torch.randint(_TARGET.ordinary_tokens, (len(_DOCUMENTS), SEQ_LEN + 1))
        self._results = {}

    def result(self, has_documents):
        """The loss, and the gradients under devkit's names."""
        if has_documents not in self._results:
            self.model.zero_grad()
            pieces = [self.rows]
            if has_documents:
                spans = zip(self.rows, map(itertools.pairwise, _DOCUMENTS), strict=True)
                pieces = [row[None, start : stop + 1] for row, bounds in spans for start, stop in bounds]
            loss = sum(self._summed_loss(piece) for piece in pieces) / self.rows[:, 1:].numel()
            loss.backward()
            weights = self.model.named_parameters()
            gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights}
            self._results[has_documents] = loss.item(), from_transformers(self.config, gradients)
        return self._results[has_documents]

    def rounding(self, has_documents):
        """How far this very computation is from itself in float64, as a `Parity` measures it."""
        exact = Reference(self.config)
        exact.model.double().set_experts_implementation("eager")  # The grouped multiply has no float64.
        ours, wanted = self.result(has_documents)[1], exact.result(has_documents)[1]
        return max(_gap(ours[name] - wanted[name], name, wanted) for name in wanted)

    def _summed_loss(self, rows):
        logits = self.model(input_ids=rows[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum")


@dataclass(frozen=True)
class Parity:
    gap: float = math.nan  # the largest error in any gradient, against that gradient's own largest value
    where: str = ""
    refusal: str | None = None
    rounding: float = 0.0  # the reference's own, where the gap is beyond the tolerance

    @property
    def matches(self):
        return self.gap <= TOLERANCE


def _gap(error, name, wanted):
    # Some gradients, such as a key's bias, are zero but for rounding.
    floor = max(gradient.abs().max() for gradient in wanted.values()) / 20
    return (error.abs().max() / wanted[name].abs().max().clamp(min=floor)).nan_to_num(math.inf).item()


def step(rt, reference, **fields):
    """One step under a layout. Every rank returns the same result."""
    config = reference.config
    sizes = {"seq_len": SEQ_LEN, "batch_size": len(reference.rows), "micro_batch_size": 2, "router_bias_rate": 0.0}
    settings = devkit.Settings(**sizes | fields)
    try:
        spec = ModelSpec(copy.deepcopy(config), None, None, False, config.get_text_config().vocab_size, None)
        model = devkit.prepare_model(rt, spec, settings)
    except devkit.Refusal as refusal:
        return Parity(refusal=str(refusal))
    weights = from_transformers(config, reference.model.state_dict())
    with torch.no_grad():
        for name, tensor in model.tensors().items():
            assert tensor.shape == weights[name].shape, "A layout must not change what is stored."
            local(tensor).copy_(weights[name][local_region(tensor)])
    model.module.eval()
    loss = rt.sum(model.forward_backward(_batch(rt, settings, reference.rows))).item()
    wanted_loss, wanted = reference.result(settings.document_attention)
    gaps = [(abs(loss / wanted_loss - 1), "the loss")]
    for name, weight in model.tensors().items():
        if weight.grad is not None and local(weight.grad).numel():
            gaps.append((_gap(local(weight.grad) - wanted[name][local_region(weight)], name, wanted), name))
    found = rt.gather((max(gaps), list(model.tensors())))
    assert {name for _, names in found for name in names} >= set(wanted), "No rank holds some weight."
    result = Parity(*max(gap for gap, _ in found))
    return result if result.matches else replace(result, rounding=reference.rounding(settings.document_attention))


def check_plan(rt, config, fields):
    """All that a run does before it builds the model."""
    spec = ModelSpec(config, None, None, False, getattr(config.get_text_config(), "vocab_size", 0), None)
    lay_out = prepare._lay_out

    def only_the_copy(rt, small, settings, **options):
        return None if small is spec else lay_out(rt, small, settings, **options)

    with mock.patch.object(prepare, "_lay_out", only_the_copy):
        devkit.prepare_model(
            rt, spec, devkit.Settings(**{"seq_len": SEQ_LEN, "batch_size": 2, "micro_batch_size": 1} | fields)
        )


def _without_a_reference(rt, family, layout):
    """No small model of the family runs in transformers, so it must be refused at its full size."""
    try:
        check_plan(rt, default_config(family), layout)
    except devkit.Refusal as refusal:
        return Parity(refusal=str(refusal))
    return Parity(where="It is accepted, and nothing here checks it.")


def _batch(rt, settings, rows):
    layout = Layout.of(settings, rt.world_size)
    at = layout.coordinates(rt.rank)
    positions = torch.stack([torch.cat([torch.arange(b - a) for a, b in itertools.pairwise(d)]) for d in _DOCUMENTS])
    rows, positions = (
        part.chunk(layout.dp)[at.dp].unflatten(0, (-1, settings.micro_batch_size)) for part in (rows, positions)
    )
    inputs, targets = (part.chunk(layout.cp, 2)[at.cp].clone() for part in (rows[..., :-1], rows[..., 1:]))
    documents = positions if settings.document_attention else None
    return Batch(step=1, inputs=inputs, targets=targets, tokens=0, documents=documents)


def _steps(rt, cases):
    warnings.simplefilter("ignore")
    results = []
    for family, changes, layouts in cases:
        began = time.monotonic()
        try:
            reference = Reference(small_config(family, **changes))
            reference.result(False)
        except devkit.Refusal as refusal:
            results.append([Parity(refusal=str(refusal))] * len(layouts))
        except Exception:  # in transformers, before devkit has a part in it
            results.append([_without_a_reference(rt, family, layout) for layout in layouts])
        else:
            with contextlib.redirect_stdout(io.StringIO()):
                results.append([step(rt, reference, **layout) for layout in layouts])
        rt.print(f"{family} {time.monotonic() - began:.1f} s", *results[-1], sep="\n  ")
    return results


def sweep(cases, ranks=2, timeout=300, **options):
    """A case is a family, changes to its config, and some layouts. Returns each case's results."""
    return harness.run_ranks(_steps, ranks, cases, precision="fp32", threads=1, timeout=timeout, **options)[0]
