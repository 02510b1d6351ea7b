"""The folder of a run that was given no --out."""

import hashlib
import json
import re
from pathlib import Path

from devkit.config.policy import as_stored, declared_fields, default_of, policies
from devkit.config.settings import Settings
from devkit.launchers.job import Job


def folder_of_job(settings: Settings, job: Job) -> Path:
    """The same folder when a restart or torchrun forms the job again with other ranks."""
    folder = run_folder(settings, job.size_asked_for)
    if settings.out or isinstance(job.size_asked_for, int):
        return folder
    # An elastic job goes on with a run that the same command began on this many ranks.
    begun = run_folder(settings, job.placement.world_size)
    if job.placement.rank == 0 and begun.exists() and not folder.exists():
        folder.symlink_to(begun.name)
    job.cpu_collectives.barrier()
    return folder


def run_folder(settings: Settings, world_size: int | str) -> Path:
    """--out, or else a name that is the same for the same command, so that it resumes, and different for another."""
    if settings.out:
        return Path(settings.out).expanduser()
    # Defaults are left out, so that a release that adds a setting keeps the names.
    settings_class: type = type(settings)
    stored, declared = as_stored(settings), declared_fields(settings_class)
    chosen = {
        name: stored[name]
        for name, policy in policies(settings_class).items()
        if policy.names_run and getattr(settings, name) not in (default_of(declared[name]), *policy.former_defaults)
    }
    digest = hashlib.sha256(json.dumps([world_size, chosen], sort_keys=True).encode()).hexdigest()
    name = re.sub(r"[^\w.-]+", "-", Path(settings.model).name).strip(".-") or "model"
    return Path("runs", f"{name}-{digest[:8]}")
