"""Derived and registered plans: what they get right, and that what they get wrong is refused."""

import contextlib
import io
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import devkit
from devkit.core.messages import collected
from devkit.lm.build.constraints import check_layout, documents_problem
from devkit.lm.plans import plan as plans
from devkit.lm.plans.derive import choose_plan
from devkit.lm.verify import plan_parity
from devkit.lm.verify.tiny_config import Target, tiny_configs
from devkit.models.config.spec import ModelSpec
from tests.support import families, harness, layouts
from tests.support.families import LAYOUTS, Reference, small_config, step

TP, CP, PP, DOCUMENTS = LAYOUTS.values()
SP = TP | {"sequence_parallel": True}
# One rank needs KV heads 0, 0 and 1, and the other 1, 2 and 2.
THREE_KV_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}

TRAITS = {
    "scaled embeddings, windows and rotary tables by layer": ("gemma3_text", {}, [TP, CP | DOCUMENTS, PP]),
    "norms across all heads, and KV heads that do not divide": ("olmo2", THREE_KV_HEADS, [TP]),
    "fused projections, and KV heads that do not divide": ("phi3", THREE_KV_HEADS, [SP]),
    "one KV head": ("llama", {"num_key_value_heads": 1}, [TP]),
    "parallel residuals": ("gpt_neox", {}, [TP]),
    "soft-capped attention": ("gemma2", {}, [CP]),
    "sinks": ("gpt_oss", {}, [TP, CP]),
    "latent attention, and blocks that differ": ("deepseek_v3", {}, [TP, CP]),
}


def assert_all_match(cases, ranks):
    for name, results in zip(cases, families.sweep(list(cases.values()), ranks, timeout=900), strict=True):
        assert all(result.matches for result in results), (name, results)


def test_each_trait_matches_plain_pytorch():
    assert_all_match(TRAITS, ranks=2)


@pytest.mark.slow
def test_the_traits_match_on_four_ranks_and_beside_other_axes():
    beside = [SP | {"dp_mode": "fsdp"}, TP | CP | DOCUMENTS, TP | PP]
    cases = {family: (family, {}, beside) for family in ("gemma3_text", "olmo2", "phi3", "deepseek_v3", "gpt_oss")}
    two_kv_heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 128}
    for family in ("llama", "olmo2", "phi3", "cohere"):
        cases[f"{family} with 2 KV heads"] = (family, two_kv_heads, [{"tp": 4}])
    assert_all_match(cases, ranks=4)


# Each has code of its own in transformers. The sweep has many more, but some of those are copies of one another.
DENSE = [
    *("llama", "mistral", "qwen2", "qwen3", "gpt2", "gemma", "gemma2", "gemma3_text", "olmo", "olmo2", "olmo3", "phi"),
    *("phi3", "smollm3", "granite", "cohere", "cohere2", "gpt_neox", "stablelm", "starcoder2", "glm", "glm4", "opt"),
    *("exaone4", "apertus", "arcee", "ernie4_5", "hunyuan_v1_dense", "nemotron", "seed_oss"),
]


@pytest.mark.slow
def test_every_causal_architecture_matches_or_is_refused():
    names, found = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    for some in (names[start : start + 20] for start in range(0, len(names), 20)):
        cases = [(family, {}, list(LAYOUTS.values())) for family in some]
        found |= zip(some, families.sweep(cases, timeout=1800), strict=True)
    for column, layout in enumerate(LAYOUTS):
        kinds = ("refused" if each[column].refusal else each[column].matches for each in found.values())
        print(layout, Counter(kinds))
    print("Under tp, cp and pp:", [name for name, each in found.items() if all(one.matches for one in each[:3])])
    beyond = {name: each for name, results in found.items() for each in results if not (each.matches or each.refusal)}
    print("Beyond the tolerance:", beyond)
    assert all(result.matches for name in DENSE for result in found[name])
    # Where plain fp32 is itself that far from float64, another computation as good may err as far the other way.
    for name, results in found.items():
        assert all(each.matches or each.refusal or each.gap <= 2 * each.rounding for each in results), name


LLAMA = devkit.Plan(decoder="model")
FUSED = ("self_attn.qkv_proj", "mlp.gate_up_proj")
#           family, plan, layout, what the refusal says
MISTAKES = [
    # The shapes fit, so without the parity check this would train, on gates that belong to other features.
    ("phi3", replace(LLAMA, columns=FUSED, fused=FUSED[:1]), TP, r"the gradient of model\.\S+weight is off"),
    ("granite", replace(LLAMA, columns=LLAMA.columns[:-1]), TP, r"model\.layers\.0\.mlp raises"),
    ("granite", replace(LLAMA, rows=("mlp.act_fn",)), TP, "names mlp.act_fn, which is a"),
    # Only the last stage fails, and the first must not wait for it.
    ("granite", replace(LLAMA, first_stage=("model.rotary_emb",)), PP, r"fails under --pp 2: .* raises"),
    ("lfm2", None, CP, "derived plan for lfm2 fails under --cp 2: .* the gradient of"),  # It has convolutions.
]


def _random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def _mistakes(rt):
    for family, plan, layout, said in MISTAKES:
        with mock.patch.dict(plans._PLANS):
            if plan is not None:
                devkit.register_plan(family, plan)
            refusal = step(rt, Reference(small_config(family)), **layout).refusal
        with pytest.raises(devkit.Refusal, match=said):
            raise devkit.Refusal(str(refusal))

    reference = Reference(small_config("granite"))
    devkit.register_plan("granite", devkit.Plan())  # as release 0.1 showed it
    before, precision = _random_state(), "high"
    torch.set_float32_matmul_precision(precision)
    spec = ModelSpec(reference.config, None, None, False, reference.config.vocab_size, None)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        devkit.prepare_model(rt, spec, devkit.Settings(seq_len=16, batch_size=4, micro_batch_size=2, **PP))
    assert _random_state() == before and torch.get_float32_matmul_precision() == precision
    assert ("plan: the registered plan for granite" in output.getvalue()) == rt.is_main

    # A plan that cannot be checked is not trained with: the run does without it, or is refused.
    with mock.patch.object(plan_parity, "TinyModel", side_effect=plan_parity.NoTinyModel("it is odd")):
        assert "registered plan for granite cannot be checked" in step(rt, reference, **PP).refusal
        with collected() as lines:
            assert step(rt, reference).matches
        assert any("transformers' own attention" in line for line in lines)
        del plans._PLANS["granite"]
        assert "derived plan for granite cannot be checked" in step(rt, reference, **PP).refusal


def test_a_plan_with_a_mistake_is_refused_and_a_sound_one_leaves_no_trace():
    harness.run_ranks(_mistakes, 2, precision="fp32", threads=1, timeout=240)


def test_no_plan_is_derived_for_a_run_that_needs_none():
    config = small_config("olmo2")
    with mock.patch("devkit.lm.plans.derive.empty_model", side_effect=AssertionError("It built the model.")):
        settings = devkit.Settings(dp_mode="fsdp", seq_len=16, batch_size=4)
        check_layout(settings, config, 4)
        assert choose_plan(config, settings) is None
    assert choose_plan(config, devkit.Settings(tp=2)) == choose_plan(config, settings, for_speed=True) == LLAMA
    assert choose_plan(small_config("bloom"), settings, for_speed=True) is None


def test_the_tiny_model_keeps_the_traits_that_matter():
    config = AutoConfig.for_model("gemma2", num_attention_heads=32, num_key_value_heads=4, tie_word_embeddings=True)
    long, short = (next(tiny_configs(config, Target(seq_len=length, tp=8)))() for length in (8192, 1024))
    assert long.layer_types == config.layer_types and long.tie_word_embeddings
    assert long.sliding_window < Target.length <= short.sliding_window
    assert long.num_key_value_heads == 4 and long.num_attention_heads in (8, 16, 32)
    assert long.attn_logit_softcapping < 5 and long.hidden_size <= 256 and long.vocab_size < 1000


def test_whether_documents_can_be_kept_apart_is_found_in_one_process():
    assert documents_problem(small_config("gemma3_text")) is None
    assert documents_problem(small_config("lfm2"))
    assert "attention interface" in documents_problem(small_config("bloom"))


def test_a_model_with_a_real_tower_passes_the_start_up_checks():
    config = families.default_config("gemma3", text_config={"num_hidden_layers": 2})
    assert config.vision_config.num_hidden_layers > 1 and documents_problem(config) is None
    harness.run_ranks(families.check_plan, 1, config, DOCUMENTS, precision="fp32", threads=1)


_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
RUN_FAMILIES = {
    "phi3": ("phi3", {**_SMALL, "num_key_value_heads": 1}),
    "olmo2": ("olmo2", {**_SMALL, "num_key_value_heads": 2}),
    "gemma3": ("gemma3_text", {**_SMALL, **_WINDOWS, "num_key_value_heads": 1, "head_dim": 8}),
    "capped": (
        "gemma2",
        {**_SMALL, **_WINDOWS, "num_key_value_heads": 2, "head_dim": 8, "attn_logit_softcapping": 0.3},
    ),
    "latent": ("youtu", {**_SMALL, **_LATENT, "num_key_value_heads": 4}),
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Three steps through the real Run, with validation and the export."""
    for name, family in RUN_FAMILIES.items():
        monkeypatch.setitem(layouts.FAMILIES, name, family)
    return lambda cases, **options: layouts.train_cases(tmp_path, 2, cases, **options).values()


def test_a_run_with_fused_projections_trains_and_exports_as_plain_pytorch_does(train):
    for outcome in train(["phi3 --tp 2 --deferred-init --pretrained"]):
        layouts.assert_matches_plain(outcome)


@pytest.mark.slow
def test_derived_plans_take_the_fast_paths(train):
    cases = [f"{family} --tp 2 --compile --activation-checkpointing" for family in RUN_FAMILIES]
    for outcome in train([*cases, "gemma3 --pp 2 --deferred-init --compile"], before=layouts.trace_only):
        layouts.assert_matches_plain(outcome)


@pytest.mark.slow
def test_derived_plans_train_in_bf16(train):
    cases = [f"{family} --tp 2" for family in RUN_FAMILIES] + ["gemma3 --pp 2", "latent --pp 2", "capped --cp 2"]
    for outcome in train([f"{case} --precision bf16" for case in cases]):
        assert [line["loss"] for line in outcome.metrics] == pytest.approx(outcome.expected.losses, rel=5e-3)
        assert layouts.first_gradient_gap(outcome) < 0.15, outcome.family


def _check_at_full_size(rt, models):
    for family, fields in models:
        families.check_plan(rt, AutoConfig.for_model(family, **fields), {"tp": 2, "seq_len": 8192})


@pytest.mark.slow
def test_rounding_in_a_deep_model_is_not_taken_for_a_mistake():
    models = [("olmo2", {"num_hidden_layers": 126}), ("deepseek_v3", {}), ("gemma3_text", {"num_hidden_layers": 62})]
    harness.run_ranks(_check_at_full_size, 2, models, precision="fp32", threads=1, timeout=900)
