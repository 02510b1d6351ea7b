"""Stand-ins for torch.cuda and torch.xpu, built from their real signatures, over descriptions of real devices."""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.cuda.nccl
import torch.distributed as dist


def _nvidia(name, major, minor):
    return "cuda", {"name": name, "major": major, "minor": minor, "gcnArchName": name, "is_integrated": 0}


def _intel(name, units, fp64=True):
    features = {"has_fp16": True, "has_fp64": fp64, "has_bfloat16_conversions": True, "driver_version": "1.6"}
    return "xpu", {"name": name, "max_compute_units": units, **features}


DEVICES = {
    "A100 slice": _nvidia("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 8, 0),
    "H100": _nvidia("NVIDIA H100 80GB HBM3", 9, 0),
    "unknown": _nvidia("NVIDIA RTX A1000", 8, 6),
    "MI300X": (
        "cuda",
        {"name": "AMD Instinct MI300X", "major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+:xnack-"},
    ),
    "Max 1550 tile": _intel("Intel(R) Data Center GPU Max 1550", 448),
    "Max 1550 card": _intel("Intel(R) Data Center GPU Max 1550", 896),
    "A770": _intel("Intel(R) Arc(TM) A770 Graphics", 512, fp64=False),
    "B580": _intel("Intel(R) Arc(TM) B580 Graphics", 160),
}


def _real_properties(kind):
    """The fields that torch's own type stubs give a device."""
    stubs = ast.parse((Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text())
    (described,) = (node for node in stubs.body if getattr(node, "name", "") == f"_{kind.title()}DeviceProperties")
    return {node.target.id for node in described.body if isinstance(node, ast.AnnAssign)}


def install(monkeypatch, device, count=2, xccl=True):
    """Returns the backend's name, and a mock that records every call in order. A wrong call raises."""
    kind, described = DEVICES[device]
    module, calls, real = getattr(torch, kind), mock.Mock(), _real_properties(kind)
    assert described.keys() <= real
    uuids = [{"uuid": f"GPU-{index}"} if "uuid" in real else {} for index in range(count)]
    gpus = [SimpleNamespace(**described, **uuid, total_memory=2**34) for uuid in uuids]
    answers = {
        "is_available": lambda: count > 0,
        "device_count": lambda: count,
        "get_device_properties": lambda device: gpus[getattr(device, "index", device)],
        "get_device_name": lambda device: described["name"],
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
        "get_rng_state": lambda device: torch.zeros(16, dtype=torch.uint8),
        "max_memory_allocated": lambda device: 2**30,
        "mem_get_info": lambda device: (2**33, 2**34),
        "memory_reserved": lambda device: 2**31,
        "memory_allocated": lambda device: 2**29,
    }
    functions = {
        name: f for name, f in vars(module).items() if inspect.isfunction(inspect.unwrap(f)) and name[0] != "_"
    }
    for name, function in functions.items():
        _replace(monkeypatch, calls, module, name, function, answers.get(name))
    _replace(monkeypatch, calls, dist, "init_process_group", dist.init_process_group, None)
    is_amd = "AMD" in described["name"]
    versions = {
        "cuda": kind == "cuda" and not is_amd and "13.0",
        "hip": is_amd and "7.0.1",
        "xpu": kind == "xpu" and "2025",
    }
    for name, version in versions.items():
        monkeypatch.setattr(torch.version, name, version or None)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: kind == "cuda")
    monkeypatch.setattr(dist, "is_xccl_available", lambda: kind == "xpu" and xccl)
    _replace(monkeypatch, calls, torch.cuda.nccl, "version", torch.cuda.nccl.version, lambda: (2, 28, 9))
    return kind, calls


def _replace(monkeypatch, calls, owner, name, function, answer):
    signature = inspect.signature(function)

    def double(*args, **kwargs):
        signature.bind(*args, **kwargs)
        getattr(calls, name)(*args, **kwargs)
        return answer(*args, **kwargs) if answer else None

    monkeypatch.setattr(owner, name, double)
