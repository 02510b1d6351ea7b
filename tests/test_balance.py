"""A mixture's load balancing gives plain PyTorch's gradients, whatever the layout and the micro-batch."""

import json

import layouts
import model_kit
import plain
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, MixtralConfig, MixtralForCausalLM, PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import devkit
from devkit.config.settings import Settings
from devkit.data.rows import IGNORE
from devkit.data.sampler import step_indices
from devkit.lm.balance import find_load_balancing
from devkit.models import experts
from devkit.models.build import whole_model
from devkit.models.spec import resolve_model

WEIGHT = 0.5


def plain_gradients(weight):
    """Each sequence goes through the model alone, and transformers' own function takes each layer's term."""
    model = plain.load(layouts.config_of("balanced"), layouts.first_weights("balanced"))
    rows = layouts._rows(layouts.TRAINING, packing=False)
    rows = [torch.tensor(rows[index]) for index in step_indices(0, len(rows), layouts.BATCH, 1)]
    tokens, language = sum(len(row) - 1 for row in rows), 0
    for row in rows:
        output = model(input_ids=row[None, :-1], output_router_logits=True, use_cache=False)
        term = torch.stack([load_balancing_loss_func((logits,), 4, 2) for logits in output.router_logits]).mean()
        summed = F.cross_entropy(output.logits[0], row[1:], reduction="sum")
        ((summed + weight * term * (len(row) - 1)) / tokens).backward()
        language += summed.item() / tokens
    return language, {name: each.grad for name, each in model.named_parameters()}


def _register_a_plan(rank):
    attention = devkit.Plan().columns[:3]
    devkit.register_plan("mixtral", devkit.Plan(columns=attention, rows=("self_attn.o_proj",)))


@pytest.mark.parametrize(
    ("before", "layouts_tried"),
    [
        (None, ["--micro-batch-size 4", "--micro-batch-size 1 --dp-mode fsdp --activation-checkpointing"]),
        (_register_a_plan, ["--pp 2", "--cp 2", "--tp 2"]),
        pytest.param(None, ["--compile --dp-mode fsdp --activation-checkpointing"], marks=pytest.mark.slow),
    ],
)
def test_every_layout_balances_alike(tmp_path, monkeypatch, before, layouts_tried):
    model_type, fields = layouts.FAMILIES["mixtral"]
    monkeypatch.setitem(layouts.FAMILIES, "balanced", (model_type, fields | {"router_aux_loss_coef": WEIGHT}))
    (loss, expected), (_, unbalanced) = plain_gradients(WEIGHT), plain_gradients(0)
    router = "model.layers.0.mlp.gate.weight"
    assert (expected[router] - unbalanced[router]).abs().max() > 1000 * layouts.TOLERANCE
    cases = [f"balanced --no-packing --steps 1 {flags}" for flags in layouts_tried]
    for outcome in layouts.train_cases(tmp_path, 2, cases, before=before).values():
        torch.testing.assert_close(outcome.gradients[0], expected, rtol=0, atol=layouts.TOLERANCE)
        assert outcome.metrics[0]["loss"] == pytest.approx(loss, abs=layouts.TOLERANCE)
        assert outcome.run_json["model"]["loss"] == "chunked"
        assert not json.loads((outcome.out / "model" / "config.json").read_text())["output_router_logits"]


@pytest.mark.parametrize("family", ["qwen3_moe", "olmoe", "gpt_oss", "granitemoe", "llama4_text"])
def test_each_familys_routers_are_found(tmp_path, family):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 257}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    AutoConfig.for_model(family, **sizes, router_aux_loss_coef=WEIGHT, pad_token_id=None).save_pretrained(tmp_path)
    spec = resolve_model(Settings(model=str(tmp_path), tokenizer="bytes"))
    model, tokens = whole_model(spec, pretrained=False, seed=0), torch.arange(12).view(2, 6)
    balance = find_load_balancing(model, spec)
    model(input_ids=tokens, use_cache=False)
    balance.add_to(torch.zeros(()), tokens.where(tokens < 10, IGNORE)).backward()
    routers = [each for name, each in model.named_parameters() if name.endswith(("gate.weight", "router.weight"))]
    assert len(routers) == 2 and all(each.grad.abs().max() > 0 for each in routers)


def test_the_run_says_whether_it_balances_and_a_stored_one_keeps_its_way(tmp_path):
    model_kit.save("mixtral", tmp_path)
    model_kit.edit_config(tmp_path, router_aux_loss_coef=WEIGHT, output_router_logits=True)

    def resolved(*changes, **options):
        spec = resolve_model(Settings(model=str(tmp_path), model_set=changes), **options)
        return spec.balance_weight, spec.config.output_router_logits, [note.split(":")[0] for note in spec.notes]

    assert resolved() == (WEIGHT, False, ["note"])
    assert resolved("router_aux_loss_coef=0") == (0, False, ["warning"])
    assert resolved("output_router_logits=false") == (0, False, ["warning"])
    assert resolved(earlier={}) == (0, True, [])


@pytest.mark.parametrize(("base", "weight"), [(PreTrainedModel, 0), (MixtralForCausalLM, WEIGHT)])
def test_a_users_class_keeps_its_own_loss_unless_it_inherits_known_routers(monkeypatch, base, weight):
    monkeypatch.setattr(experts, "model_class", lambda config: type("Mine", (base,), {}))
    config = MixtralConfig(router_aux_loss_coef=WEIGHT, output_router_logits=True)
    chosen, (note,) = experts.choose_balance_weight(config, set())
    assert chosen == weight and config.output_router_logits == ("own code" in note) == (not weight)
