"""Starting ranks: alone, with spawn, and under torchrun."""

import ipaddress
import json
import os
import sys
import threading

import harness
import psutil
import pytest
import torch

import devkit


def describe(rt):
    place = rt.job.placement
    return place.launcher, rt.rank, rt.world_size, place.local_rank, place.local_size, rt.sum(rt.rank + 1).item()


@pytest.mark.parametrize(("ranks", "launcher"), [(1, "single"), (3, "spawn")])
def test_ranks_form_one_job(ranks, launcher):
    total = ranks * (ranks + 1) // 2
    assert harness.run_ranks(describe, ranks) == [(launcher, rank, ranks, rank, ranks, total) for rank in range(ranks)]
