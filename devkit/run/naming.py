"""The folder of a run that was given no --out."""

import hashlib
import json
import re
from pathlib import Path

from devkit.config.policy import as_stored, declared_fields, default_of, policies
from devkit.config.settings import Settings


def run_folder(settings: Settings, world_size: int) -> Path:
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
