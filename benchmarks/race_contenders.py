"""The trainers of the race. Each builds its model on one device, and hands `measure` a function that takes a step.

All keep fp32 weights and AdamW state, multiply in bf16 or FP8, clip the gradients, and read the same tokens.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import devkit
from backends.base import Backend, Placement
from backends.registry import select_backend
from devkit.config.settings import Settings
from devkit.models.config.spec import resolve_config

BETAS, WEIGHT_DECAY, CLIP_NORM = (0.9, 0.95), 0.1, 1.0
Measure = Callable[..., None]  # takes the backend, a function that makes a step, and perhaps a remark for the report


@dataclass(frozen=True)
class Workload:
    preset: str
    rows: int  # of a step
    seq_len: int
    timed: int  # steps
    model_set: tuple[str, ...] = ()
    lr: float = 3e-4

    @property
    def config(self) -> Any:
        return resolve_config(Settings(model=self.preset, model_set=self.model_set))


@dataclass(frozen=True)
class Entry:
    """One contender on one workload, in one format."""

    contender: str
    workload: Workload
    fp8: bool
    backend: str = field(kw_only=True)
    micro_rows: int = field(kw_only=True)  # of the peers. devkit chooses its own.
    compile: bool = field(kw_only=True)

    def tokens(self) -> np.ndarray:
        """By Zipf's law, as in text, so that a contender that does not learn shows."""
        return np.random.default_rng(0).zipf(1.2, 2**21) % self.workload.config.vocab_size

    def micro_batches(self, device: torch.device | str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        length = self.workload.seq_len
        windows = torch.from_numpy(self.tokens()).to(device).unfold(0, length + 1, length)
        while True:
            for rows in windows.split(self.micro_rows)[:-1]:
                yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def run_devkit(entry: Entry, folder: Path, measure: Measure) -> None:
    """The loop of recipes/pretrain.py, with its defaults."""
    work = entry.workload
    entry.tokens().astype(np.uint32).tofile(folder / "tokens.bin")
    flags = f"--backend {entry.backend} --precision bf16 --model {work.preset} --seq-len {work.seq_len} "
    flags += f"--batch-size {work.rows} --token-dtype uint32 --val-fraction 0 --warmup-steps 0 --schedule constant "
    flags += f"--lr {work.lr} --fp8 {'tensorwise' if entry.fp8 else 'off'} "
    flags += "--compile" if entry.compile else "--no-compile"
    argv = [*flags.split(), "--data", str(folder / "tokens.bin"), "--out", str(folder / "run")]
    if work.model_set:
        argv += ["--model-set", *work.model_set]

    def train(rt: devkit.Runtime, settings: devkit.Settings) -> None:
        with devkit.Run(rt, settings, trains_all=True) as run:
            model = devkit.prepare_model(rt, run.spec, run.settings)
            optimizer = devkit.build_optimizer(model, run.settings)
            batches = run.batches(model, optimizer)

            def step() -> torch.Tensor:
                batch = next(batches)
                lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
                loss = model.forward_backward(batch)
                run.report(loss=loss, grad_norm=rt.step(optimizer, clip_norm=CLIP_NORM, check_finite=False), lr=lr)
                return loss

            declined = model.details["speed"]["declined"]
            measure(rt.backend, step, "; ".join(f"without {path}: {problem}" for path, problem in declined.items()))

    devkit.launch_recipe(train, argv)


def _take_device(entry: Entry) -> Backend:
    backend = select_backend(entry.backend)
    backend.activate(Placement())
    return backend


def _build(entry: Entry, backend: Backend) -> Any:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(backend.device):
        model = AutoModelForCausalLM.from_config(entry.workload.config, dtype=torch.float32).train()
    if entry.fp8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        _replace_conv1d(model)
        emulate = backend.fp8_support().level != "native"
        convert_to_float8_training(model.base_model, config=Float8LinearConfig(emulate=emulate))
    return model


def _replace_conv1d(model: nn.Module) -> None:
    """torchao converts only `nn.Linear`, and would leave all of GPT-2 in bf16."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer).__name__ == "Conv1D":
                linear = nn.Linear(*layer.weight.shape, device="meta")
                linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
                setattr(parent, name, linear)


def _compile_blocks(model: Any) -> None:
    """Block by block, as torch advises. Compiling a whole model would use up the race's minutes."""
    decoder = model.base_model
    for block in decoder.h if model.config.model_type == "gpt2" else decoder.layers:
        block.compile()


def _loop(entry: Entry, backend: Backend, model: Any, head_loss: Callable[..., torch.Tensor], measure: Measure) -> None:
    """`head_loss(weight, hidden, targets)` is the mean loss of some rows."""
    optimizer = torch.optim.AdamW(model.parameters(), entry.workload.lr, BETAS, weight_decay=WEIGHT_DECAY, fused=True)
    batches, passes = entry.micro_batches(backend.device), entry.workload.rows // entry.micro_rows

    def step() -> torch.Tensor:
        losses = []
        for _ in range(passes):
            inputs, targets = next(batches)
            with torch.autocast(backend.device_type, torch.bfloat16):
                hidden = model.base_model(input_ids=inputs, use_cache=False).last_hidden_state
                loss = head_loss(model.lm_head.weight, hidden.flatten(0, 1), targets.flatten()) / passes
            loss.backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum()

    measure(backend, step)


def _plain_head_loss(weight: torch.Tensor, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def run_compiled_loop(entry: Entry, folder: Path, measure: Measure) -> None:
    """transformers' model in a plain loop, with its blocks compiled, and its head and loss compiled together."""
    model = _build(entry, backend := _take_device(entry))
    if entry.compile:
        _compile_blocks(model)
    _loop(entry, backend, model, torch.compile(_plain_head_loss, disable=not entry.compile), measure)


def run_liger(entry: Entry, folder: Path, measure: Measure) -> None:
    """Liger's fused head and loss. Its other kernels know neither GPT-2 nor FP8, so those blocks are compiled."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, apply_liger_kernel_to_llama

    model = _build(entry, backend := _take_device(entry))
    if model.config.model_type == "llama" and not entry.fp8:
        apply_liger_kernel_to_llama(model=model)
    elif entry.compile:
        _compile_blocks(model)
    _loop(entry, backend, model, LigerFusedLinearCrossEntropyLoss(), measure)


def run_torchtitan(entry: Entry, folder: Path, measure: Measure) -> None:
    """torchtitan's own Trainer and Llama, by the interface of its release 0.2."""
    from torchtitan.config import ConfigManager
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer

    backend, work = _take_device(entry), entry.workload
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group(backend.choose_collective("auto"), store=dist.HashStore(), rank=0, world_size=1)
    register_train_spec("race", titan_spec(entry))
    options = {
        "model.name": "race",
        "model.flavor": "race",
        "job.dump-folder": folder,
        "training.seq-len": work.seq_len,
        "training.local-batch-size": entry.micro_rows,
        "training.global-batch-size": work.rows,
        "activation-checkpoint.mode": "none",
        "debug.seed": 0,
        "optimizer.lr": work.lr,
        "lr-scheduler.warmup-steps": 1,
    }
    if entry.fp8:
        options |= {"model.converters": "quantize.linear.float8", "quantize.linear.float8.filter-fqns": "output"}
    argv = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    trainer = Trainer(ConfigManager().parse_args([*argv, "--compile.enable"] if entry.compile else argv))
    batches, losses, one_pass = trainer.batch_generator(trainer.dataloader), [], trainer.forward_backward_step

    def pass_that_keeps_its_loss(**arguments: Any) -> torch.Tensor:
        losses.append((loss := one_pass(**arguments)).detach())
        return loss

    def step() -> torch.Tensor:
        losses.clear()
        trainer.step += 1
        trainer.train_step(batches)
        return torch.stack(losses).sum()

    trainer.forward_backward_step = pass_that_keeps_its_loss
    measure(backend, step)


def titan_spec(entry: Entry) -> Any:
    from torchtitan.models import llama3

    config = entry.workload.config

    class SameLlama(llama3.Transformer):
        def init_weights(self, *args: Any, **kwargs: Any) -> None:
            super().init_weights(*args, **kwargs)
            assert self.layers["0"].feed_forward.w1.out_features == config.intermediate_size
            if config.tie_word_embeddings:  # torchtitan's Llama has no such option, and would train more weights.
                self.tok_embeddings.weight = self.output.weight

    sizes = llama3.TransformerModelArgs(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        vocab_size=config.vocab_size,
        # It rounds 8/3 of the width up to a multiple of this, which gives any MLP that is at least so wide.
        multiple_of=config.intermediate_size,
    )
    return dataclasses.replace(
        llama3.get_train_spec(),
        model_cls=SameLlama,
        model_args={"race": sizes},
        state_dict_adapter=None,
        build_tokenizer_fn=None,
        build_dataloader_fn=lambda **_: (({"input": rows}, targets) for rows, targets in entry.micro_batches("cpu")),
    )


@dataclass(frozen=True)
class Contender:
    run: Callable[[Entry, Path, Measure], None]
    package: str | None = None  # that it is imported from
    needs_gpu: bool = False
    families: tuple[str, ...] = ("llama", "gpt2")


CONTENDERS = {
    "devkit": Contender(run_devkit),
    "torchtitan": Contender(run_torchtitan, "torchtitan", needs_gpu=True, families=("llama",)),
    "compiled loop": Contender(run_compiled_loop),
    "Liger": Contender(run_liger, "liger_kernel", needs_gpu=True),
}
