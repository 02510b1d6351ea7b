"""Each private name of torch that the launchers use."""

import torch
import torch.distributed as dist

from devkit.core.private import collectives_started
from tests.support import harness


def _count_one_sum(rt):
    before = collectives_started()
    dist.all_reduce(torch.ones(1))
    return [count - before[name] for name, count in collectives_started().items()]


def test_a_group_counts_its_collectives():
    """`_world.pg_names` and `ProcessGroup._get_sequence_number_for_group`"""
    assert harness.run_ranks(_count_one_sum, 2) == [[1], [1]]
