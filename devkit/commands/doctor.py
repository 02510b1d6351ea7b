"""`devkit doctor`: lists what this machine can train on, and checks that it computes rightly."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from devkit.config.flags import Parser, add_flags, given_settings
from devkit.config.options import LaunchOptions
from devkit.config.policy import policies
from devkit.config.values import checked
from devkit.core.errors import Failure
from devkit.core.messages import say
from devkit.tools.doctor.first_import import make_torch_importable
from devkit.tools.doctor.report import check_text, summary_text, survey_text, without_secrets

FORMAT_VERSION = 1
_LONGEST_IMPORT_SECONDS = 3600.0
_RANKS_FOR_EVERY_LAYOUT = 4
_LET_RANK_0_REPORT_SECONDS = 3.0  # A launcher ends every rank once one has failed.


def _parser() -> Parser:
    parser = Parser(
        "devkit doctor",
        description="List the backends, devices and versions. With --spawn or under a launcher, also test the ranks.",
    )
    add_flags(parser, ["backend", "collective", "threads"])
    parser.add_argument("--spawn", type=int, metavar="N", help="start N ranks on this machine and test them")
    parser.add_argument(
        "--share-device",
        action="store_true",
        help=f"let the ranks share a GPU, to test every layout on one (default --spawn: {_RANKS_FOR_EVERY_LAYOUT})",
    )
    parser.add_argument(
        "--timeout", type=float, default=60.0, metavar="SECONDS", help="when a check counts as hung (default: 60)"
    )
    parser.add_argument(
        "--checks", nargs="+", metavar="GROUP", help="only these: device, collectives, speed, training, resume, tuned"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, without secrets, for a bug report")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "ok": False, "errors": [], "job": None, "checks": []}
    try:
        report["errors"] = without_secrets(make_torch_importable(min(flags.timeout, _LONGEST_IMPORT_SECONDS)))
    except Failure as failure:
        report["errors"] = [without_secrets(str(failure))]
        say(json.dumps(report, indent=2) if flags.json else f"FAILED: {report['errors'][0]}")
        return 1
    # Only now is it safe to import torch.
    from backends.registry import backend_names, load_backend
    from devkit.launchers.placement import find_placement
    from devkit.runtime.launch import reported_errors
    from devkit.tools.doctor.conformance import GROUPS, check_groups
    from devkit.tools.doctor.examination import examine

    with reported_errors():
        check_groups(groups := tuple(flags.checks or GROUPS))
        options = checked(LaunchOptions, **given_settings(flags, list(policies(LaunchOptions))))
        if options.backend not in ("auto", *backend_names()):
            load_backend(options.backend)  # refuses, with the nearest name
        placement = find_placement()
        if options.spawn is None and placement.launcher == "single" and (flags.share_device or flags.checks):
            options = replace(options, spawn=_RANKS_FOR_EVERY_LAYOUT if flags.share_device else 1)

    is_main = placement.rank == 0
    for kind, raw in examine(options, placement, groups):
        content = without_secrets(raw)
        if kind == "stderr":
            say(content, stderr=True)
            continue
        if kind == "survey":
            report |= content | {"errors": report["errors"] + content["errors"]}
            text = survey_text(report) + "\n"
        elif kind == "job":
            report["job"] = text = content
        else:
            report["checks"].append(content)
            text = check_text(content)
        if is_main and not flags.json:
            say(text)

    report["ok"] = not report["errors"] and all(check["status"] != "failed" for check in report["checks"])
    if is_main:
        say(json.dumps(report, indent=2) if flags.json else summary_text(report))
    elif not report["ok"]:
        for error in report["errors"] if placement.local_rank == 0 else ():  # Each host has its own installation.
            say(f"error: on the host of rank {placement.rank}, {error}", stderr=True)
        time.sleep(_LET_RANK_0_REPORT_SECONDS)
    return 0 if report["ok"] else 1
