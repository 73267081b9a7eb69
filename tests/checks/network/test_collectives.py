import torch
import torch.distributed as dist

from preflight.checks.core import Here
from preflight.checks.core.here import GroupRank
from preflight.checks.network.collectives import Sweep, sweep_collective


def sweep_alone(**options):
    here = Here(
        rank=0,
        local_rank=0,
        host="node0",
        on_gpu=False,
        group_rank=GroupRank("group", 0, 1),
        open_store=lambda name: dist.HashStore(),
        remove_at_exit=None,
    )
    return sweep_collective.function(here, Sweep(window=1000, windows=2, interface="lo", **options))


def test_messages_grow_by_the_sweeps_step_up_to_the_largest():
    def sizes(**options):
        return [size // 1024 for size, _ in sweep_alone(smallest=1024, largest=32768, **options).sizes]

    assert (sizes(), sizes(growth=16)) == ([1, 4, 16, 32], [1, 16, 32])


def test_a_sweep_on_cpus_uses_one_thread(monkeypatch):
    seen, before, all_reduce = set(), torch.get_num_threads(), dist.all_reduce

    def counting(*args, **options):
        seen.add(torch.get_num_threads())
        return all_reduce(*args, **options)

    monkeypatch.setattr(dist, "all_reduce", counting)
    torch.set_num_threads(2)
    try:
        sweep_alone(largest=1024)
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)
