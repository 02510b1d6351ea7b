"""`devkit checkpoint list|verify|export`, each in one process."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from devkit.config.flags import Parser
from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.urls import require_path, shown
from devkit.loop.bucket.fetch import Wanted, fetched
from devkit.loop.checkpoint.folder import CHECKPOINTS, RUN_FILE, list_checkpoints, list_set_aside, read_run
from devkit.loop.checkpoint.manifest import Damaged, checkpoints_at, is_shared, read_checkpoint, verify

_WANTED: dict[str, Wanted] = {"list": "records", "verify": "all", "export": "newest"}  # of a run in a bucket


def _build_parser() -> Parser:
    parser = Parser("devkit checkpoint", description="List, verify or export checkpoints.")
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", help="show a run's checkpoints")
    listing.add_argument("--json", action="store_true", help="print one JSON object")
    checking = actions.add_parser("verify", help="check every byte; the exit status is 1 if any is damaged")
    exporting = actions.add_parser("export", help="write the weights as a folder, or as one .pt file")
    for action in (listing, checking, exporting):
        action.add_argument("path", type=Path, metavar="RUN|CHECKPOINT")
    exporting.add_argument("target", type=Path, nargs="?", metavar="FOLDER|FILE.pt", help="must not exist yet")
    exporting.add_argument("--out", type=Path, metavar="FOLDER|FILE.pt", help="another way to name the target")
    exporting.add_argument("--name", help="which entry of the loop's state to write (default: the model)")
    exporting.add_argument("--adapter", action="store_true", help="of a LoRA run: peft's folder, not the merged model")
    exporting.add_argument("--base", metavar="HUB_ID|FOLDER", help="the run's pretrained model, if that has moved")
    exporting.add_argument("--trust-remote-code", action="store_true", help="let the model run the code that it ships")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    flags = _build_parser().parse_args(argv)
    if flags.action == "export":
        require_path(flags.target or flags.out)
    flags.path = fetched(flags.path, _WANTED[flags.action])
    return {"list": _list, "verify": _verify, "export": _export}[flags.action](flags)


def _list(flags: argparse.Namespace) -> int:
    run = read_run(flags.path) if (flags.path / RUN_FILE).exists() else None
    rows = [_summarise(path) for path in (list_checkpoints(flags.path) if run else checkpoints_at(flags.path))]
    aside = [shown(path) for path in list_set_aside(flags.path)]
    best = run.get("best") if run else None
    if flags.json:
        status = run["status"] if run else None
        say(json.dumps({"status": status, "checkpoints": rows, "set_aside": aside, "best": best}, indent=2))
        return 0
    if run:
        say(f"{shown(flags.path)}: {run['status']}, {len(rows) or 'none'} in {CHECKPOINTS}/")
    for row in rows:
        facts = f"damaged: {row['fault']}" if "fault" in row else _describe(row)
        mark = f"  lowest {best['metric']}" if best and best["step"] == row.get("step") else ""
        say(f"{Path(row['path']).name}  {facts}{mark}")
    for path in aside:
        say(f"{Path(path).name}  set aside")
    return 0


def _summarise(path: Path) -> dict[str, Any]:
    try:
        checkpoint = read_checkpoint(path)
    except Damaged as damage:
        return {"path": shown(path), "fault": damage.fault}
    facts: dict[str, Any] = {
        key: checkpoint.manifest[key]
        for key in ("step", "tokens", "samples", "saved_at", "world_size")
        if key in checkpoint.manifest
    }
    for key, shared in (("bytes", False), ("frozen_bytes", True)):
        facts[key] = sum(file["bytes"] for name, file in checkpoint.files.items() if is_shared(name) == shared)
    return {"path": shown(path), **facts, "backend": checkpoint.manifest["backend"]["name"]}


def _describe(row: dict[str, Any]) -> str:
    unit = next((unit for unit in ("tokens", "samples") if row.get(unit)), None)
    trained = f"{row[unit]:>15,} {unit}  " if unit else ""
    frozen = f" + {row['frozen_bytes'] / 1e6:,.1f} MB frozen" if row["frozen_bytes"] else ""
    return (
        f"{trained}{row['bytes'] / 1e6:>10,.1f} MB{frozen}  {row['saved_at']}  {row['world_size']} x {row['backend']}"
    )


def _verify(flags: argparse.Namespace) -> int:
    from devkit.loop.checkpoint.metadata import read_metadata  # It imports torch, which `list` can do without.

    status = 0
    for path in checkpoints_at(flags.path):
        try:
            read_metadata(verify(path))
            say(f"{shown(path)}: ok")
        except Damaged as damage:
            say(f"{shown(path)}: damaged: {damage.fault}")
            status = 1
    return status


def _export(flags: argparse.Namespace) -> int:
    if (flags.target is None) == (flags.out is None):
        raise Refusal("Name one place for the weights: `devkit checkpoint export CHECKPOINT FOLDER`, or FILE.pt.")
    out: Path = flags.target or flags.out
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} already exists, and would be overwritten. Remove it, or give another name.")
    checkpoint = verify(checkpoints_at(flags.path)[-1])
    if flags.adapter and not checkpoint.manifest.get("model", {}).get("lora"):
        raise Refusal(f"{checkpoint.path} was not trained with --lora-rank. Drop --adapter.")
    if flags.adapter and out.suffix.lower() in (".pt", ".pth", ".safetensors"):
        raise Refusal(f"peft loads an adapter from a folder. Name one, and not {out}.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"{out.parent} cannot be made: {durable.explain(error)}. Give another place.") from None
    # These import torch, so a refusal comes first. A loop of your own needs no transformers.
    if "transformers" in checkpoint.manifest["versions"] and flags.name in (None, "model"):
        from devkit.run.export.hf import export, export_adapter

        if flags.adapter:
            export_adapter(checkpoint, out.absolute(), flags.base)
        else:
            export(checkpoint, out.absolute(), flags.trust_remote_code, flags.base)
    else:
        from devkit.loop.checkpoint.weights import export_state

        export_state(checkpoint, flags.name, out.absolute())
    say(f"Wrote the weights of step {checkpoint.step} to {out}.")
    return 0
