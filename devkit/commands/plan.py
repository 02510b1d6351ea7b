"""`devkit plan`: which layouts of a model fit in memory, and the flags of the best."""

import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from devkit.config.flags import Parser, add_flags, as_flags, given_settings
from devkit.config.options import MOST_RANKS
from devkit.config.settings import ModelOptions, Settings
from devkit.config.values import checked
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries

_GIB = 2**30
_UNITS = {"": _GIB, "g": _GIB, "gib": _GIB, "gb": 10**9, "mib": 2**20, "mb": 10**6, "tib": 2**40, "tb": 10**12}
_ROWS_PER_RANK, _SHOWN = 4, 12
_MODEL_SETTINGS = ("model_set", "trust_remote_code", "lora_rank", "lora_targets", "quantize")
_AS_FOR_TRAINING = (*_MODEL_SETTINGS, "optimizer", "fp8", "compile", "seq_len")


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser("devkit plan", description="List a model's layouts by memory and traffic. It needs no accelerator.")
    parser.add_argument("--model", required=True, metavar="PRESET|HUB_ID|FOLDER")
    parser.add_argument("--teacher", metavar="PRESET|HUB_ID|FOLDER", help="count its memory too, as for devkit distill")
    parser.add_argument("--ranks", type=int, required=True, metavar="N", help="devices in the whole job")
    parser.add_argument("--memory", required=True, metavar="SIZE", help="of one device, such as 80GiB")
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help=f"over all ranks (default: {_ROWS_PER_RANK} a rank)"
    )
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp16", "fp32"], help="default: bf16")
    parser.add_argument("--ranks-per-node", type=int, default=8, metavar="N", help="with fast links (default: 8)")
    parser.add_argument("--backend", default="cuda", metavar="NAME", help="need not be usable here (default: cuda)")
    parser.add_argument("--all", action="store_true", help=f"list every layout, not the first {_SHOWN}")
    add_flags(parser, _AS_FOR_TRAINING)
    flags = parser.parse_args(argv)
    if min(flags.ranks, flags.ranks_per_node) < 1:
        raise Refusal("--ranks and --ranks-per-node each take a number that is at least 1.")
    if flags.ranks > MOST_RANKS:
        raise Refusal(f"--ranks is {flags.ranks}, beyond its limit. Give at most {MOST_RANKS:,}.")
    return flags


def parse_size(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise Refusal(f"--memory is {text!r}. Give one device's memory, such as 80GiB or 48GB.")
    return float(match[1]) * _UNITS[match[2]]


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parse(argv)
    memory = parse_size(flags.memory)
    given = given_settings(flags, ["model", *_AS_FOR_TRAINING, "batch_size"])
    settings = checked(Settings, **{"batch_size": _ROWS_PER_RANK * flags.ranks} | given)
    silence_libraries()
    from backends.registry import load_backend
    from devkit.models.config.presets import PRESETS
    from devkit.models.config.spec import ModelSpec, max_positions, resolve_config
    from devkit.models.weights.saved_adapter import follow_adapter, load_adapter
    from devkit.run.batch_shape import MEMORY_SHARE, choose_seq_len
    from devkit.run.memory.model_profile import ModelProfile
    from devkit.run.memory.state import frozen_variants
    from devkit.runtime.precision import DTYPES
    from devkit.tools.plan.search import Cluster, search

    settings = follow_adapter(settings)
    if settings.quantize and not settings.lora_rank:
        raise Refusal("--quantize is for the weights that LoRA freezes. Add --lora-rank 16.")
    backend, config = load_backend(flags.backend), resolve_config(settings)
    spec = ModelSpec(config, None, None, settings.trust_remote_code, 0, max_positions(config))
    spec, settings = load_adapter(spec, settings, None)
    if flags.teacher:
        taught_by = resolve_config(ModelOptions(model=flags.teacher, trust_remote_code=settings.trust_remote_code))
        spec = replace(spec, teacher=replace(spec, config=taught_by, source=flags.teacher))
    seq_len = choose_seq_len(settings, spec.max_positions, {})
    settings = replace(settings, seq_len=seq_len, pretrained=bool(settings.lora_rank))
    if flags.model in PRESETS:
        config.dtype = DTYPES["bf16"]  # as nearly all pretrained weights are stored
    model = ModelProfile(spec, settings, backend, DTYPES[flags.precision], seq_len)
    options = search(model, settings, cluster := Cluster(flags.ranks, flags.ranks_per_node, memory))
    if not options:
        raise Refusal(f"No layout cuts --batch-size {settings.batch_size} among {flags.ranks} ranks. Use a multiple.")

    fitting = sum(option.fits for option in options)
    say(f"{flags.model}: {model.state.parameters:,} parameters, {settings.batch_size} x {seq_len} tokens a step")
    say(f"{fitting} of {len(options)} layouts fit in {MEMORY_SHARE:.0%} of {memory / _GIB:.4g} GiB. GiB a rank:\n")
    say(f"{'state':>7}{'peak':>8}{'sent':>8}{'time':>7}  fits  flags")
    for option in options if flags.all else options[:_SHOWN]:
        sizes = f"{option.memory.state / _GIB:7.2f}{option.memory.peak / _GIB:8.2f}{option.sent / _GIB:8.2f}"
        say(f"{sizes}{option.seconds / options[0].seconds:6.2f}x  {'yes' if option.fits else 'no':<6}{option.flags}")
    if not flags.all and len(options) > _SHOWN:
        say(f"... and {len(options) - _SHOWN} more, which --all lists.")
    say("\nstate: weights, gradients and moments. sent: in a step. time: a rough guide, against the first row.")
    if cause := model.unfused_attention(options[0].settings):
        say(f"The peaks count unfused attention, whose memory grows as the square of --seq-len: {cause.rstrip('.')}.")
    say("Not modelled: --graphs, uneven routing to experts, fragmentation, and the driver's and collectives' memory.\n")
    if not fitting:
        say(f"Nothing fits: the smallest needs {options[0].memory.peak / _GIB:.1f} GiB a rank. Use more ranks.")
        for added, changed in frozen_variants(replace(settings, pretrained=True)):
            with suppress(Refusal):  # Not every model can take them.
                best = search(ModelProfile(spec, changed, backend, model.dtype, seq_len), changed, cluster)[0]
                if best.fits:
                    say(f"Or, to tune it, add {added}, which fits in {best.memory.peak / _GIB:.1f} GiB a rank.")
        return 1
    shape = {"seq_len": seq_len, "batch_size": settings.batch_size, "precision": flags.precision}
    model_flags = as_flags(given | {"pretrained": settings.pretrained or None, "teacher": flags.teacher} | shape)
    say(f"Best: {model_flags} {options[0].flags} --deferred-init")
    return 0
