"""A model that cannot fit is refused before it is built, and one that can is not."""

from types import SimpleNamespace

import pytest
import torch

from backends.base import Placement
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import collected
from devkit.models.config.spec import resolve_model
from devkit.run.memory import preflight
from devkit.run.memory.state import measure_state

GIB = 2**30


@pytest.fixture
def check(monkeypatch):
    """Of llama3.2-1b, whose weights take 4.6 GiB, and its state 18.4 GiB. Returns what was said."""
    monkeypatch.setattr(preflight.psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    monkeypatch.setattr(preflight.psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=GIB, shared=GIB / 2))
    spec = resolve_model(Settings(model="llama3.2-1b"), raw_tokens=True)

    def check(ranks=1, gpus=None, gpu=None, host=1000, shares_device=False, integrated=False, trains_all=True, **flags):
        monkeypatch.setattr(preflight, "total_bytes", lambda: host * GIB)
        rt = SimpleNamespace(
            job=SimpleNamespace(placement=Placement(world_size=ranks, local_size=ranks, shares_device=shares_device)),
            backend=SimpleNamespace(
                device_count=lambda: gpus,
                total_memory=lambda: (gpu or host) * GIB,
                shares_host_memory=lambda: integrated,
            ),
            device=torch.device("meta" if gpus else "cpu"),
            world_size=ranks,
            dtype=torch.float32,
        )
        try:
            with collected() as said:
                preflight.require_room(rt, spec, Settings(**flags), trains_all=trains_all)
        except Refusal as refusal:
            return f"error: {refusal}"
        return "".join(said)

    return check


@pytest.mark.parametrize(
    ("machine", "advice", "flags"),
    [
        ({"ranks": 2, "host": 30}, "Use --dp-mode fsdp.", {"dp_mode": "fsdp"}),
        ({"ranks": 4, "gpus": 4, "gpu": 16}, "Use --dp-mode fsdp.", {"dp_mode": "fsdp"}),
        ({"ranks": 4, "gpus": 1, "gpu": 40, "shares_device": True}, "Use --dp-mode fsdp.", {"dp_mode": "fsdp"}),
        ({"ranks": 8, "gpus": 8, "gpu": 80, "host": 32}, "Use --deferred-init.", {"deferred_init": True}),
        ({"ranks": 8, "host": 30}, "Use --dp-mode fsdp --deferred-init.", {"dp_mode": "fsdp", "deferred_init": True}),
        ({"ranks": 2, "gpus": 2, "gpu": 16, "tp": 1}, "Use --dp-mode fsdp.", {"tp": 2}),
        ({"gpus": 1, "gpu": 8}, "on 4 such devices", {"ranks": 4, "gpus": 4, "dp_mode": "fsdp"}),
    ],
)
def test_the_refusal_gives_a_layout_that_fits(check, machine, advice, flags):
    said = check(**machine)
    assert said.startswith("error: This model has 1,235,814,400 parameters") and advice in said
    assert check(**machine | flags) == ""


def test_only_what_is_certain_counts(check):
    assert check(gpus=1, gpu=19) == "" and "18.4 GiB on the device" in check(gpus=1, gpu=18)
    assert check(gpus=1, gpu=15, optimizer="muon") == "" and "14.8 GiB" in check(gpus=1, gpu=13, optimizer="muon")
    assert check(gpus=1, gpu=5, trains_all=False).startswith("warning")
    assert check(gpus=1, gpu=4, trains_all=False).startswith("error")


def test_a_host_must_hold_the_checkpoints_page_locked_copy(check):
    """The weights and AdamW's moments take 13.8 GiB, of which each rank copies its share."""
    said = check(gpus=1, gpu=80, host=14)
    assert said.startswith("error") and "page-locked copy take 14.3 GiB on this host" in said and "2 such hosts" in said
    assert check(gpus=1, gpu=80, host=15) == ""
    assert check(ranks=2, gpus=2, gpu=80, host=15) == "" and "each of 2" in check(ranks=2, gpus=2, gpu=80, host=14)
    assert check(gpus=1, gpu=80, host=14, trains_all=False).startswith("warning")
    assert check(gpus=1, gpu=80, host=2, pretrained=True, lora_rank=16) == ""  # It saves only the adapters.


def test_an_integrated_gpu_has_one_pool_for_its_state_and_the_copy(check):
    assert check(gpus=1, gpu=32, host=32) == "" and check(gpus=1, gpu=33, host=33, integrated=True) == ""
    assert "take 32.7 GiB on this host" in check(gpus=1, gpu=32, host=32, integrated=True)


def test_on_a_cpu_the_copy_takes_the_gradients_place(check):
    assert check(host=28) == "" and "take 27.6 GiB on this host" in check(host=27)


def test_thousands_of_layers_are_counted_without_building_them():
    spec = resolve_model(Settings(model_set=("num_hidden_layers=10000",)))
    block = 128 * (128 + 64 + 64 + 128) + 3 * 128 * 384 + 2 * 128
    whole = measure_state(spec, Settings(), torch.float32).whole
    assert (round(whole.count), round(whole.trained)) == (10_000 * block + 257 * 128 + 128,) * 2
