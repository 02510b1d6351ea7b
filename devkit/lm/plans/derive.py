"""A plan derived from a model's modules, and from the plans in its transformers config.

It goes by names and shapes, so it can be wrong. `check_plan_parity` finds that out before anything trains.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.seeds import host_generators_kept
from devkit.lm.attention.interface import calls_the_interface, can_share_attention
from devkit.lm.plans.plan import Plan, check_plan, find_plan, rebuild_layers
from devkit.models.config.facts import experts_per_layer
from devkit.models.config.moe import find_experts
from devkit.models.config.size import shallow_copy
from devkit.models.weights.build import empty_model

_ROWS = re.compile(r"(o|out|down|c)_proj|dense|dense_4h_to_h|fc2|fc_out|w2|Wo|output_linear|2")
_LATENT = re.compile(r"(q|kv)_a_proj.*")  # Every head reads all of their output.
_FUSED_QKV = re.compile(r"qkv_proj|c_attn|Wqkv")  # GPT-NeoX's query_key_value goes head by head, and is cut as it is.
_MLP = re.compile(r"mlp|feed_?forward|ffn", re.IGNORECASE)


@dataclass(frozen=True)
class Survey:
    model: PreTrainedModel  # on the meta device
    plan: Plan | None
    obstacle: str | None = None  # why there is no plan
    cutting_problems: dict[int, str | None] = field(default_factory=dict)  # by --tp, as far as they were asked for


_last_survey: dict[tuple[object, ...], Survey] = {}


def needs_plan(settings: Settings) -> bool:
    return settings.tp * settings.cp * settings.pp > 1 or settings.document_attention


def choose_plan(config: PretrainedConfig, settings: Settings, *, for_speed: bool = False) -> Plan | None:
    """The run's plan: written, registered, or derived if the run needs one.

    `for_speed` also derives one that only brings devkit's attention, for which the host never waits on a device.
    """
    if (plan := find_plan(config)) or not (needs_plan(settings) or for_speed):
        return plan
    found = survey(config, settings.trust_remote_code)
    # A model's own loop over its experts waits anyway, and DBRX's cannot take a plan's 16-bit hidden states.
    loops_over_experts = experts_per_layer(config) and not find_experts(found.model)
    gains_speed = can_share_attention(found.model) and not loops_over_experts
    return found.plan if needs_plan(settings) or gains_speed else None


def survey(config: PretrainedConfig, trust_remote_code: bool) -> Survey:
    """The model on the meta device, with its plan. It is cached, because choosing a layout asks many times."""
    plan = find_plan(config)
    key = (type(config), config.to_json_string(use_diff=False), repr(plan))
    if key not in _last_survey:
        with host_generators_kept():
            model = empty_model(shallow_copy(config)[0], trust_remote_code)
            rebuild_layers(model)
        if plan is not None:
            check_plan(model, plan)
        _last_survey.clear()
        try:
            _last_survey[key] = Survey(model, plan or derive_plan(model))
        except Refusal as obstacle:
            _last_survey[key] = Survey(model, None, str(obstacle))
    return _last_survey[key]


def derive_plan(model: PreTrainedModel) -> Plan:
    """The plan of a model that is a list of blocks, a norm and a head. Others get a `Refusal` with only the reason."""
    text = model.config.get_text_config(decoder=True)
    if model.get_output_embeddings() is None:
        raise Refusal("it names no output head")
    blocks = _find_blocks(model, text)
    parent = blocks.rpartition(".")[0]
    final_norm = _find_final_norm(model, parent, text)
    styles = {key.split(".", 2)[-1]: style for key, style in (text.base_model_tp_plan or {}).items()}
    roles = {name: role for block in model.get_submodule(blocks) for name, role in _roles(block, styles)}
    first_stage, last_stage = _place_the_rest(model, blocks, final_norm)
    is_decoder = parent and isinstance(model.get_submodule(parent), PreTrainedModel)
    return Plan(
        blocks=blocks,
        final_norm=final_norm,
        columns=tuple(name for name, role in roles.items() if role != "row"),
        rows=tuple(name for name, role in roles.items() if role == "row"),
        fused=tuple(name for name, role in roles.items() if role == "fused"),
        # A stage empties the final norm of a decoder that it runs to the end. One without weights may have other uses.
        decoder=parent if is_decoder and list(model.get_submodule(final_norm).parameters()) else None,
        first_stage=first_stage,
        last_stage=last_stage,
    )


def _find_blocks(model: PreTrainedModel, text: PretrainedConfig) -> str:
    """The list with a member for each layer that is nearest to the embedding, and so not a vision tower's."""
    embedding = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is embedding).split(".")
    count = getattr(text, "num_hidden_layers", None)
    for depth in reversed(range(len(path))):
        prefix = ".".join(path[:depth])
        for name, module in model.get_submodule(prefix).named_modules(prefix=prefix):
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return name
    raise Refusal("it has no list with a block for each layer")


def _find_final_norm(model: PreTrainedModel, parent: str, text: PretrainedConfig) -> str:
    children = dict(model.get_submodule(parent).named_children())
    # transformers' pipeline plan has the decoder's modules in the order in which they run.
    names = [name for name in text.base_model_pp_plan or () if name in children]
    for candidates in (names, ("norm", "final_norm", "final_layer_norm", "ln_f"), children):
        if norms := [name for name in candidates if "Norm" in type(children.get(name)).__name__]:
            return f"{parent}.{norms[-1]}".lstrip(".")
    raise Refusal("it has no norm after its blocks")


def _roles(block: nn.Module, styles: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The layers that --tp cuts. An MoE layer, and a mixer that is not attention, stay whole."""
    sparse = tuple(f"{name}." for name, module in block.named_modules() if hasattr(module, "experts") and name)
    for parent, module in block.named_modules():
        prefix = f"{parent}." if parent else ""
        is_attention = calls_the_interface(module)
        if prefix.startswith(sparse) or not (is_attention or not parent or _MLP.search(parent.split(".")[0])):
            continue
        layers = {name: layer for name, layer in module.named_children() if isinstance(layer, nn.Linear)}
        rows = [name for name in layers if styles.get(prefix + name, "").startswith("rowwise") or _ROWS.fullmatch(name)]
        if len(rows) != 1:
            continue
        row = layers.pop(rows[0])
        if is_attention:
            columns = {name: bool(_FUSED_QKV.fullmatch(name)) for name in layers if not _LATENT.fullmatch(name)}
        elif all(layer.out_features in (row.in_features, 2 * row.in_features) for layer in layers.values()):
            columns = {name: layer.out_features > row.in_features for name, layer in layers.items()}
        else:
            continue
        if columns:
            yield from ((prefix + name, "fused" if is_fused else "column") for name, is_fused in columns.items())
            yield prefix + rows[0], "row"


def _place_the_rest(model: PreTrainedModel, blocks: str, final_norm: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The other layers outside the blocks, by whether the model defines them before its blocks or after."""
    head, stages, is_past = model.get_output_embeddings(), (list[str](), list[str]()), False
    for name, module in model.named_modules():
        is_past = is_past or name == blocks
        is_placed = f"{name}.".startswith((f"{blocks}.", f"{final_norm}.")) or isinstance(module, nn.Embedding)
        encloses_others = not name or blocks.startswith(f"{name}.") or model.get_input_embeddings() in module.modules()
        # A vision or audio tower goes as a whole, whatever its depth: the tiny model's has fewer layers.
        is_tower = any(isinstance(each, PreTrainedModel | nn.ModuleList) for each in (module, *module.children()))
        if not (is_placed or encloses_others or module is head) and list(module.parameters(recurse=is_tower)):
            stages[is_past].append(name)
    # A layer goes with the one around it.
    first, last = (tuple(n for n in names if not any(n.startswith(f"{m}.") for m in names)) for names in stages)
    return first, last
