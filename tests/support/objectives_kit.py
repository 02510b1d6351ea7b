"""Runs the dpo and distill recipes on small models, and works out their losses in plain PyTorch."""

import contextlib
import io
import random
import shlex
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import devkit
from devkit.loop.report.metrics import read_metrics
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import whole_model
from tests.support import chat_kit, harness, layouts

BETA, TEMPERATURE, BATCH = 0.3, 2.0, 8
TOKENIZER = chat_kit.tokenizer()
_DROPOUT = {"attn_pdrop": 0.3, "embd_pdrop": 0.3, "resid_pdrop": 0.3, "n_positions": 128}
# A family of `layouts`, and what differs from it.
MODELS = {
    "dropout-gpt2": ("gpt2", _DROPOUT),
    "gpt2": ("gpt2", {"n_positions": 128}),
    "larger-gemma2": ("gemma2", {"hidden_size": 48, "num_hidden_layers": 4, "vocab_size": chat_kit.VOCABULARY + 9}),
    "narrower-phi": ("phi", {"vocab_size": len(TOKENIZER)}),
}


def pairs(count, seed):
    """Each is the two whole conversations, of which some have a history."""
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices("bcdefgh", k=draw.randint(1, 4)))

    prompts = [[text() for _ in range(draw.choice([1, 1, 3]))] for _ in range(count)]
    return [[chat_kit.turns(*prompt, text() + end, system="B") for end in ".?"] for prompt in prompts]


def pair_rows(made):
    return [{"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]} for chosen, rejected in made]


def save_model(folder, name, seed=0):
    if not (path := folder / f"{name}-{seed}").exists():
        family, fields = MODELS.get(name, (name, {}))
        config = layouts.config_of(family)
        config.update({"vocab_size": chat_kit.VOCABULARY} | fields)
        if "num_hidden_layers" in fields:
            config.layer_types = config.layer_types[:2] * (fields["num_hidden_layers"] // 2)
        whole_model(ModelSpec(config, None, None, False, 0, None), pretrained=False, seed=seed).save_pretrained(path)
        TOKENIZER.save_pretrained(path)
    return path


def load(path):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float64, **eager).eval()


def logits_of(model, ids, trained=None):
    """With these trained weights in place of its own. They may be LoRA's, at alpha = 2 x rank."""
    weights = {name: weight for name, weight in (trained or {}).items() if ".lora_" not in name}
    for layer in (name.removesuffix(".lora_A.weight") for name in trained or () if ".lora_A." in name):
        change = 2 * trained[f"{layer}.lora_B.weight"] @ trained[f"{layer}.lora_A.weight"]
        weights[f"{layer}.weight"] = model.get_submodule(layer).weight.detach() + change
    return torch.func.functional_call(model, weights, (torch.tensor([ids[:-1]]),), {"use_cache": False}).logits[0]


def answer_log_prob(model, messages, trained=None):
    ids, mask = chat_kit.by_hand(TOKENIZER, messages)
    prompt = len(TOKENIZER.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False))
    losses = F.cross_entropy(logits_of(model, ids, trained), torch.tensor(ids[1:]), reduction="none")
    return -losses[prompt - 1 :][torch.tensor(mask[prompt:])].sum()


def margins(model, made, trained):
    with torch.no_grad():
        reference = torch.tensor([[answer_log_prob(model, side) for side in pair] for pair in made])
    scores = torch.stack([torch.stack([answer_log_prob(model, side, trained) for side in pair]) for pair in made])
    return BETA * ((scores - reference)[:, 0] - (scores - reference)[:, 1])


def divergence(model, teacher, rows, trained):
    """`rows` are ids with their masks. A token that only one model has room for has no probability in the teacher."""
    terms = []
    for ids, mask in rows:
        student = (logits_of(model, ids, trained) / TEMPERATURE).log_softmax(1)
        wanted = (logits_of(teacher, ids).detach()[:, : student.size(1)] / TEMPERATURE).softmax(1)
        terms.append(F.kl_div(student[:, : wanted.size(1)], wanted, reduction="none").sum(1)[torch.tensor(mask[1:])])
    return torch.cat(terms).mean()


@dataclass
class Outcome:
    out: Path
    weights: list  # those that are trained, before each step and after the last
    gradients: list

    @property
    def metrics(self):
        return read_metrics(self.out)


def _run_recipe(rt, name, argv):
    """The recipe's own `main`, on ranks that run already."""
    recipe, weights, gradients, models = import_module(f"devkit.recipes.{name}"), [], [], []
    build_optimizer = devkit.build_optimizer

    def launch_recipe(train, argv, **options):
        settings = devkit.parse_settings(argv, **options)
        own = devkit.Runtime(rt.job, precision=settings.precision)
        step = own.step

        def noting_step(*args, **options):
            scale = own.scaler.scale.item() if own.scaler else 1
            weights.append({name: layouts._part(weight) for name, weight in trained().items()})
            gradients.append({name: layouts._part(weight.grad, scale) for name, weight in trained().items()})
            return step(*args, **options)

        own.step = noting_step
        train(own, settings)

    def trained():
        return {name: weight for name, weight in models[0].tensors().items() if weight.requires_grad}

    def noting_optimizer(model, settings):
        models.append(model)
        return build_optimizer(model, settings)

    torch.compiler.reset()
    with mock.patch.multiple(devkit, launch_recipe=launch_recipe, build_optimizer=noting_optimizer):
        recipe.main(argv)
    assert not models[0].details["speed"]["declined"], models[0].details["speed"]
    return models[0].module.config, [*weights, {n: layouts._part(w) for n, w in trained().items()}], gradients


def _run_all(rt, commands):
    results = []
    for name, *argv in commands:
        with mock.patch("devkit.run.run.print_sample"), contextlib.redirect_stdout(io.StringIO()):
            try:
                results.append(_run_recipe(rt, name, argv))
            except Exception as error:
                error.add_note(f"in: devkit {name} {shlex.join(argv)}")
                raise
    return results


def run_all(ranks, commands, **options):
    """The outcome of each `devkit` command, all from one launch."""
    commands = [[str(word) for word in command] for command in commands]
    outcomes = []
    by_rank = harness.run_ranks(_run_all, ranks, commands, timeout=900, **options)
    for command, results in zip(commands, zip(*by_rank, strict=True), strict=True):
        configs, *kinds = zip(*results, strict=True)
        merged = ([layouts._merge(configs[0], parts) for parts in zip(*kind, strict=True)] for kind in kinds)
        outcomes.append(Outcome(Path(command[command.index("--out") + 1]), *merged))
    return outcomes
