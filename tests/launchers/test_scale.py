"""What a large job costs each rank, and the memory that a save locks."""

import random
import resource
import socket

import psutil
import pytest
import torch

import devkit
from backends.cpu import CpuBackend
from devkit.core.errors import Failure
from devkit.launchers.store import LOOPBACK, Address, Channel, serve
from devkit.launchers.watch.hang_diagnosis import find_stragglers
from devkit.launchers.watch.heartbeat import Heartbeat
from devkit.loop.checkpoint.staging import Staging, block_sizes
from devkit.loop.checkpoint.storage import Piece
from tests.support import checkpoint_kit as kit
from tests.support import harness

RANKS = 14  # the fewest with ranks whose parent and children are not in rank 0's family


def _use_each_collective(rt):
    collectives, other = rt.job.cpu_collectives, rt.job.cpu_collectives.another()
    maximum = collectives.start_maximum([rt.rank, -rt.rank, 7 * (rt.rank == 5)])
    assert collectives.broadcast(f"from {rt.rank}") == "from 0"
    assert maximum() == [RANKS - 1, 0, 7]
    assert rt.gather(rt.rank) == list(range(RANKS))
    assert other.scatter([rank**2 for rank in range(RANKS)] if rt.is_main else None) == rt.rank**2
    large = collectives.gather_to_main(bytes([rt.rank]) * (9 * 2**20 if rt.rank in (1, 2) else 1))
    assert large is None or [(part[-1], len(part)) for part in large[:4:2]] == [(0, 1), (2, 9 * 2**20)]
    assert (large is not None) == rt.is_main
    # Beside the CPU backend's own collective, which joins all pairs: two trees, the two stores, and listening.
    sockets = len(psutil.Process().net_connections("tcp")) - RANKS
    assert rt.is_main or sockets <= 2 * 8 + 5, sockets


def _launch_with_few_files(soft, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    devkit.launch(_use_each_collective, backend="cpu", spawn=RANKS)


def test_a_deep_tree_of_ranks_agrees_under_a_low_file_limit():
    result = harness.start_call(_launch_with_few_files, 64, None).wait()
    assert result.returncode == 0, result.output


def test_a_spawned_rank_0_that_never_starts_is_not_waited_for():
    listener = socket.create_server((LOOPBACK, 0))
    address = Address(*listener.getsockname())
    channel = Channel(address, "spawn", rank=1, world_size=2, timeout=60, server=serve(listener))
    channel.timeout = 0.1
    with pytest.raises(Failure, match="rank 0 of 2 did not join"):
        channel.to_main()
    channel.close()


def test_a_file_limit_that_cannot_be_raised_is_refused():
    result = harness.start_call(_launch_with_few_files, 64, 64).wait()
    assert result.returncode == 2 and "ulimit -Hn" in result.stderr, result.output


def test_stragglers_are_those_that_the_waiting_depend_on():
    def is_ahead(one, other):
        return any(count > other.collectives.get(group, count) for group, count in one.collectives.items())

    chance = random.Random(0)
    for _ in range(300):
        counts = [{group: chance.randrange(3) for group in chance.sample("abcde", 2)} for _ in range(6)]
        beats = {rank: Heartbeat(0, ("", 0, 0.0), "", own) for rank, own in enumerate(counts)}
        behind = {rank: {other for other in beats if is_ahead(beats[rank], beats[other])} for rank in beats}
        awaited = behind[0]
        for _ in beats:
            awaited = awaited.union(*(behind[rank] for rank in awaited))
        assert find_stragglers(beats, [0]) == sorted(rank for rank in awaited if not behind[rank])


def _count_pinned(sizes):
    """A `torch.empty` that notes what torch's allocator would lock: the next power of two."""
    empty = torch.empty

    def counting(*args, pin_memory=False, **options):
        tensor = empty(*args, **options)
        if pin_memory:
            sizes.append(2 ** (tensor.nbytes - 1).bit_length())
        return tensor

    return counting


@pytest.mark.parametrize("size", [1024, 2**20 + 1, 3 * 2**30 - 1, 14_829_772_800])
def test_blocks_are_powers_of_two_that_waste_little(size):
    blocks = block_sizes(size)
    assert size <= sum(blocks) <= size * 17 / 16 and len(blocks) <= 5
    assert all(block.bit_count() == 1 for block in blocks)


def test_packed_copies_equal_their_sources_and_reuse_their_memory(monkeypatch):
    tensors = [torch.randn(129, 65).T, torch.tensor(3.0), torch.empty(0, 4), torch.arange(7), torch.rand(33) > 0.5]
    tensors += [torch.randn(4097, 3).bfloat16(), torch.randn(8193)]
    monkeypatch.setattr(torch, "empty", _count_pinned(pinned := []))
    staging = Staging(pinned=True)
    for count in (3, 7, 7):
        copies = staging.copy({str(index): Piece.of(tensor) for index, tensor in enumerate(tensors[:count])})
        torch.testing.assert_close([piece.data for piece in copies.values()], tensors[:count], rtol=0, atol=0)
    assert sum(pinned) <= 1.1 * sum(tensor.nbytes for tensor in tensors)


def _pin_checkpoints(rank):
    from devkit.loop.checkpoint.writer import Writer

    made, save, sizes = Writer.__init__, Writer.save, []

    def make(*args, **options):
        CpuBackend.pin_memory = True
        made(*args, **options)
        CpuBackend.pin_memory = False

    def save_and_tell(*args):
        CpuBackend.pin_memory, empty, torch.empty = True, torch.empty, _count_pinned(sizes)
        save(*args)
        CpuBackend.pin_memory, torch.empty = False, empty
        print("pinned", sum(sizes))

    Writer.__init__, Writer.save = make, save_and_tell


def test_saves_lock_little_more_than_the_state_and_write_the_same_checkpoint(tmp_path):
    flags = ("--steps", 4, "--model-set", "intermediate_size=130")
    kit.train(tmp_path / "plain", *flags)
    lines = kit.train(tmp_path / "pinned", *flags, before=_pin_checkpoints).stdout.splitlines()
    kit.assert_identical(tmp_path / "pinned", tmp_path / "plain", step=4)
    state = sum(tensor.nbytes for tensor in kit.tensors(kit.checkpoint(tmp_path / "plain", 4), ("",)).values())
    assert state <= max(int(line.split()[1]) for line in lines if line.startswith("pinned")) <= 1.1 * state
