"""Trains many small cases in one launch, through the real Run, and holds each to the plain loop."""

import contextlib
import functools
import io
import json
import math
import random
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch._dynamo.utils import counters
from transformers import AutoConfig

import devkit
from devkit.config.layout import Layout
from devkit.core.shards import local, local_region
from devkit.core.shards import plain as unwrapped
from devkit.data.batches import Batch
from devkit.data.sampling.sampler import step_indices
from devkit.lm.attention import sdpa
from devkit.lm.parallel import overlap
from devkit.lm.plans.plan import to_transformers
from devkit.loop.report.metrics import read_metrics
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import whole_model
from tests.support import harness, plain

STEPS, BATCH, SEQ_LEN, LR, CLIP_NORM, END = 3, 8, 16, 1e-4, 0.25, 256
TOLERANCE = 1e-5

# Three layers and 257 tokens divide by no axis. Weights this large make every path matter to the loss.
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_COMMON = {"vocab_size": 257, "initializer_range": 0.15, "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
# With the others' large weights, plain fp32 is itself 8e-6 away from float64 in Mamba's gradients.
_MAMBA = {"mamba_d_state": 4, "n_mamba_heads": 2, "chunk_size": 8, "initializer_range": 0.05}
_SPARSE = {**_GROUPED, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
_DEEPSEEK = {
    **_SHAPE,
    **_LATENT,
    **{"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 16, "n_routed_experts": 8},
    **{"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
}
# Their load is balanced: by a loss, by a bias, or by both.
MOE_FAMILIES = {
    "balanced-mixtral": ("mixtral", {**_SPARSE, "num_local_experts": 4}),
    "deep-mixtral": ("mixtral", {**_SPARSE, "num_local_experts": 4, "num_hidden_layers": 4}),
    "qwen3_moe": ("qwen3_moe", {**_SPARSE, "num_experts": 6, "moe_intermediate_size": 16, "tie_word_embeddings": True}),
    "olmoe": ("olmoe", {**_SPARSE, "num_experts": 8, "intermediate_size": 16, "num_experts_per_tok": 3}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "deepseek-with-loss": ("deepseek_v3", {**_DEEPSEEK, "aux_loss_alpha": 0.1}),
    "gpt_oss": ("gpt_oss", {**_SPARSE, "num_local_experts": 4, "intermediate_size": 16, "sliding_window": 5}),
}
FAMILIES = {
    **MOE_FAMILIES,
    "llama": ("llama", {**_GROUPED, "tie_word_embeddings": True}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 5}),
    "qwen2": ("qwen2", {**_GROUPED, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_GROUPED, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 32, **_NO_DROPOUT}),
    "one-kv-head": ("llama", {**_GROUPED, "num_key_value_heads": 1}),
    "three-heads": ("mistral", {**_GROUPED, "num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 11}),
    "wide": ("llama", {**_GROUPED, "hidden_size": 64, "head_dim": 16, "tie_word_embeddings": True}),  # for FP8
    # With layers for several pipeline stages on a rank.
    "deep": ("llama", {**_GROUPED, "num_hidden_layers": 7, "tie_word_embeddings": True, "initializer_range": 0.1}),
    "deep-gemma2": ("gemma2", {**_GROUPED, "num_hidden_layers": 4, "sliding_window": 5}),
    # Architectures without a plan, whose heads scale, cap or bias their logits.
    "granite": ("granite", {**_GROUPED, "logits_scaling": 4.0}),
    "cohere": ("cohere", {**_GROUPED, "logit_scale": 0.5}),
    "gemma2": ("gemma2", {**_GROUPED, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
    "capped": ("gemma2", {**_GROUPED, "attn_logit_softcapping": 0.3, "sliding_window": 5, "query_pre_attn_scalar": 8}),
    "phi": ("phi", _SHAPE),
    "bert": ("bert", {**_SHAPE, "is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 4, "router_aux_loss_coef": 0.0}),
    # Each token takes both experts, so that rounding changes no choice.
    "unrouted-mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 2, "router_aux_loss_coef": 0.0}),
    # Two of its blocks share weights.
    "zamba2": ("zamba2", {**_SHAPE, **_MAMBA, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}),
    # It adds fp32 positions to its embeddings, whatever the weights' format.
    "xglm": ("xglm", {**_SHAPE, "ffn_dim": 64, "init_std": 0.15, "dropout": 0.0, "attention_dropout": 0.0}),
}


def smoothed(logits, targets):
    return F.cross_entropy(logits, targets, label_smoothing=0.2, reduction="none")


def _counts(row, targets):
    """Only the batch's first rows lose targets, so that only some ranks mask any."""
    return (targets > ord("c")) | (row >= BATCH // 4)


class Adapted(torch.nn.Module):
    """A frozen linear layer beside a trained one of low rank. Its first values depend on no generator."""

    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = torch.nn.Linear(base.in_features, 2), torch.nn.Linear(2, base.out_features)
        for weight in (*self.down.parameters(), *self.up.parameters()):
            weight.data = torch.arange(1.0, weight.numel() + 1).sin().view_as(weight) / 4

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


def freeze(model):
    first = model.model.layers[0]
    for module in (model.model.embed_tokens, first.input_layernorm, first.mlp, model.model.layers[1].self_attn.k_proj):
        module.requires_grad_(False)


def adapt(model):
    model.model.embed_tokens.requires_grad_(False)
    for block in model.model.layers:
        block.self_attn.q_proj = Adapted(block.self_attn.q_proj)


def _bend(model):
    model.lm_head.register_forward_hook(lambda head, args, logits: logits + logits.sin())


def _favour_two_experts(model):
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias[:2] = 10


# What a recipe of one's own adds to a case, as in "llama+smoothed+masked". "masked" is the one other word.
LOSSES = {"smoothed": smoothed}
TRANSFORMS = {"frozen": freeze, "adapted": adapt, "bent": _bend, "lopsided": _favour_two_experts}


def _chosen(table, extras):
    return next((table[word] for word in extras if word in table), None)


def config_of(family):
    model_type, fields = FAMILIES[family]
    return AutoConfig.for_model(model_type, **_COMMON | fields)


def _documents(count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices("abcdefgh é~", k=draw.randint(1, 22))) + "." for _ in range(count)]


TRAINING, VALIDATION = _documents(40, 0), _documents(11, 1)


def _rows(documents, packing):
    ids = [[*document.encode(), END] for document in documents]
    if not packing:
        return [row[: SEQ_LEN + 1] for row in ids]
    stream = [token for row in ids for token in row][:-1]
    return [stream[start : start + SEQ_LEN + 1] for start in range(0, len(stream) - SEQ_LEN, SEQ_LEN)]


@functools.cache
def first_weights(family):
    spec = ModelSpec(config_of(family), None, None, False, 257, None)
    return {name: weight.detach() for name, weight in whole_model(spec, pretrained=False, seed=0).named_parameters()}


@functools.cache
def reference(family, packing=True, extras=(), z_loss=0.0):
    rows = _rows(TRAINING, packing)
    batches = [[rows[index] for index in step_indices(0, len(rows), BATCH, step)] for step in range(1, STEPS + 1)]
    model = plain.load(config_of(family), first_weights(family))
    if transform := _chosen(TRANSFORMS, extras):
        transform(model)
    base = _chosen(LOSSES, extras) or plain.cross_entropy
    objective = {
        "loss": lambda logits, targets: base(logits, targets) + z_loss * logits.logsumexp(1).square(),
        "counts": _counts if "masked" in extras else None,
        "balances": family in MOE_FAMILIES,
    }
    return plain.train(model, batches, _rows(VALIDATION, packing), lr=LR, clip_norm=CLIP_NORM, **objective)


TOKENS = torch.randint(257, (4, SEQ_LEN + 1), generator=torch.Generator().manual_seed(0))


def prepared(rt, family="llama", *, config=None, loss=None, transform=None, **fields):
    """A model for `small_batch`, without a Run."""
    spec = ModelSpec(config_of(family), None, None, False, 257, None)
    spec.config.update(config or {})
    settings = devkit.Settings(**{"seq_len": SEQ_LEN, "batch_size": len(TOKENS), "micro_batch_size": 1} | fields)
    return devkit.prepare_model(rt, spec, settings, loss=loss, transform=transform)


def small_batch(rt, micro_batch_size=1, step=1, dp=None):
    dp = dp or rt.world_size
    rows = TOKENS.chunk(dp)[rt.rank % dp].unflatten(0, (-1, micro_batch_size))
    return Batch(step=step, inputs=rows[..., :-1].clone(), targets=rows[..., 1:].clone(), tokens=TOKENS[:, 1:].numel())


@dataclass
class Outcome:
    """Of one case. Tensors are whole, and under transformers' own names."""

    family: str
    packing: bool
    out: Path
    first: dict
    gradients: list
    last: dict
    extras: tuple = ()

    @property
    def expected(self):
        z_loss = self.run_json["settings"]["z_loss"]
        return reference(self.family, self.packing, *((self.extras, z_loss) if self.extras or z_loss else ()))

    @property
    def metrics(self):
        return read_metrics(self.out)

    @property
    def run_json(self):
        return json.loads((self.out / "run.json").read_text())


def _part(tensor, scale=1):
    return tensor.shape, local_region(tensor), local(unwrapped(tensor).detach()).cpu() / scale


def _mask(rt, settings, batch):
    """Of the ranks that hold the same rows, only the first masks them: in place, or at even steps in a new batch."""
    layout = Layout.of(settings, rt.world_size)
    at, targets = layout.coordinates(rt.rank), batch.targets
    rows = torch.arange(BATCH).chunk(layout.dp)[at.dp].view(*targets.shape[:2], 1).to(rt.device)
    if at.dp or at.tp or at.pp:
        return batch
    if batch.step % 2:
        targets.masked_fill_(~_counts(rows, targets), -100)
        return batch
    return replace(batch, targets=targets.masked_fill(~_counts(rows, targets), -100))


def _train(rt, argv, extras):
    settings = devkit.parse_settings(argv)
    rt = devkit.Runtime(rt.job, precision=settings.precision)
    torch.compiler.reset()
    counters.clear()
    with devkit.Run(rt, settings, trains_all=True) as run:  # as in the recipes, whose defaults depend on it
        own = {"loss": _chosen(LOSSES, extras), "transform": _chosen(TRANSFORMS, extras)}
        model = devkit.prepare_model(rt, run.spec, run.settings, **own)
        optimizer = devkit.build_optimizer(model, run.settings)
        weights = {name: weight for name, weight in model.tensors().items() if isinstance(weight, torch.nn.Parameter)}
        snapshots = [{name: _part(weight) for name, weight in weights.items()}]
        for batch in run.batches(model, optimizer):
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            loss = model.forward_backward(_mask(rt, run.settings, batch) if "masked" in extras else batch)
            scale = rt.scaler.scale.item() if rt.scaler else 1
            snapshots.append({name: _part(w.grad, scale) for name, w in weights.items() if w.grad is not None})
            run.report(loss=loss, grad_norm=rt.step(optimizer, clip_norm=CLIP_NORM, check_finite=False), lr=lr)
        # Eager code would give the right numbers too.
        assert not model.details["speed"]["declined"], model.details["speed"]
        assert not model._runner.network.sequence._noted, "Sequence parallelism has been turned off."
        if model.details["speed"]["compile"]:
            # Under --ep the exchange and FSDP's gather of the experts are eager, which cuts each block's graph.
            intended = ("_route_over_ranks", "skipping FSDP hooks") if settings.ep > 1 else ()
            breaks = [cause for cause in counters["unimplemented"] if not any(each in cause for each in intended)]
            assert counters["stats"]["unique_graphs"] and not breaks, counters
            # All blocks share their graphs: 4 at most for each piece. Embeddings, the final norm and the loss have 6.
            pieces = 1 if settings.ep == 1 else 5  # The exchange's own functions count as two.
            casts = 4 * (settings.fp8 != "off")  # of weights: one for each of a block's projections
            assert settings.cp > 1 or counters["stats"]["unique_graphs"] <= 4 * pieces + 6 + casts, counters
        return [*snapshots, {name: _part(weight) for name, weight in weights.items()}]


def _train_all(rt, commands):
    from devkit.run import run

    run.print_sample = lambda *args: None
    sdpa._MASKED_QUERIES = 7  # so that a sliding window crosses several chunks of a short row
    overlap._LEAST_TOKENS = 4  # and so that its positions travel in chunks
    results = []
    for argv, extras in commands:
        with contextlib.redirect_stdout(io.StringIO()):
            try:
                results.append(_train(rt, argv, extras))
            except Exception as error:
                error.add_note(f"in: devkit pretrain {shlex.join(argv)}")
                raise
    return results


def _merge(config, by_rank):
    """Ranks that hold the same tensor must hold it bit for bit, or replicas would drift apart."""
    merged = {}
    parts = [(name, *part) for tensors in by_rank for name, part in tensors.items() if part[2].numel()]
    for name, shape, region, values in parts:
        merged.setdefault(name, torch.full(shape, torch.nan))[region] = values
    for name, _, region, values in parts:
        assert torch.equal(merged[name][region], values), name
    return to_transformers(config, merged)


def _micro_batch_size(flags, ranks):
    """A pass costs the same at any size. Two a step accumulate, and four fill a pipeline."""
    model_ranks = math.prod(int(flags[flags.index(axis) + 1]) for axis in ("--tp", "--cp", "--pp") if axis in flags)
    return (1 if "--pp" in flags else 2) * (2 if ranks == model_ranks else 1)


def command(folder, case, out, backend="cpu", ranks=None):
    """A case is a family's name, with any extras, and then flags."""
    name, *flags = shlex.split(case)
    family = name.split("+")[0]
    if not (folder / family).exists():
        plain.load(config_of(family), first_weights(family)).save_pretrained(folder / family)
    for name, documents in (("train", TRAINING), ("val", VALIDATION)):
        if not (folder / f"{name}.jsonl").exists():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    words = [
        *("--backend", backend, "--precision", "fp32", "--model", folder / family, "--tokenizer", "bytes"),
        *("--data", folder / "train.jsonl", "--val-data", folder / "val.jsonl", "--seq-len", SEQ_LEN),
        *("--batch-size", BATCH, "--micro-batch-size", _micro_batch_size(flags, ranks), "--steps", STEPS),
        *("--lr", LR),
        *("--warmup-steps", 0, "--log-every", 1, "--eval-every", 2, "--out", out, *flags),
    ]
    return [str(word) for word in words]


def train_cases(folder, ranks, cases, backend="cpu", **options):
    """The outcome of each case, by the case."""
    outs = [folder / f"run-{ranks}-{number}" for number in range(len(cases))]
    commands = [command(folder, case, out, backend, ranks) for case, out in zip(cases, outs, strict=True)]
    extras = [tuple(case.split()[0].split("+")[1:]) for case in cases]
    jobs = list(zip(commands, extras, strict=True))
    by_rank = harness.run_ranks(_train_all, ranks, jobs, backend=backend, threads=1, timeout=900, **options)
    outcomes = {}
    for case, out, snapshots in zip(cases, outs, zip(*by_rank, strict=True), strict=True):
        family, *words = case.split()[0].split("+")
        first, *gradients, last = (_merge(config_of(family), same) for same in zip(*snapshots, strict=True))
        outcomes[case] = Outcome(family, "--no-packing" not in case, out, first, gradients, last, tuple(words))
    return outcomes


def trace_only(rank):
    """All of the compiler but its slow generation of code."""
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def matrix(cases_by_ranks, slow=None, **options):
    """A fixture that gives each case's outcome in turn, from one launch for each number of ranks.

    `slow` is a second table, of cases that are left to `make test-slow`.
    """
    params, launches = [], {}
    for table, marks in ((cases_by_ranks, ()), (slow or {}, pytest.mark.slow)):
        for ranks, cases in table.items():
            params += [
                pytest.param((ranks, tuple(cases), case), id=f"{ranks} ranks: {case}", marks=marks) for case in cases
            ]

    @pytest.fixture(params=params)
    def outcome(request, tmp_path_factory):
        ranks, cases, case = request.param
        if (ranks, cases) not in launches:
            launches[ranks, cases] = None
            launches[ranks, cases] = train_cases(tmp_path_factory.mktemp("cases"), ranks, cases, **options)
        assert launches[ranks, cases], "This launch has failed already."
        return launches[ranks, cases][case]

    return outcome


def first_gradient_gap(outcome):
    """The largest error in any gradient, against that gradient's own largest value."""
    expected = outcome.expected.gradients[0]
    # Some gradients, such as a key's bias, are zero but for rounding.
    floor = max(gradient.abs().max() for gradient in expected.values()) / 20
    gaps = [
        (outcome.gradients[0][name] - g).abs().max() / g.abs().max().clamp(min=floor) for name, g in expected.items()
    ]
    return torch.stack(gaps).max().item()


def assert_matches_plain(outcome, tolerance=TOLERANCE):
    expected = outcome.expected
    if "adapted" not in outcome.extras:
        torch.testing.assert_close(outcome.first, first_weights(outcome.family), rtol=0, atol=0)
    assert [line["loss"] for line in outcome.metrics] == pytest.approx(expected.losses, abs=tolerance)
    assert [line["grad_norm"] for line in outcome.metrics] == pytest.approx(expected.norms, rel=tolerance)
    assert outcome.metrics[-1]["val_loss"] == pytest.approx(expected.val_loss, abs=tolerance)
    assert min(expected.norms) > CLIP_NORM, "Clipping must take part."
    for gradients, wanted in zip(outcome.gradients, expected.gradients, strict=True):
        torch.testing.assert_close({name: gradients[name] for name in wanted}, wanted, rtol=0, atol=tolerance)
    # Stricter for small gradients. Not after an update, where Adam has turned the rounding of a zero into a step.
    assert first_gradient_gap(outcome) <= tolerance
    if {"adapted", "bent"}.intersection(outcome.extras):
        exported = load_file(outcome.out / "model" / "transformed.safetensors")
        torch.testing.assert_close(exported, outcome.last, rtol=0, atol=0)
        assert not (outcome.out / "model" / "model.safetensors").exists(), "It would load as the untouched base."
        return
    exported = load_file(outcome.out / "model" / "model.safetensors")
    assert {tensor.dtype for tensor in exported.values()} == {torch.float32}
    loaded = type(plain.load(config_of(outcome.family), outcome.last)).from_pretrained(outcome.out / "model")
    torch.testing.assert_close({n: p.detach() for n, p in loaded.named_parameters()}, outcome.last, rtol=0, atol=0)
