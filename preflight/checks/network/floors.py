"""Gives each group the floor that the config or its hardware sets."""

from collections import Counter
from dataclasses import dataclass

from preflight.checks.common.devices import TorchGpu, rank_gpus
from preflight.checks.core import Run
from preflight.checks.gpu.in_use import nvlink_domains
from preflight.checks.gpu.profile import profile_of
from preflight.checks.network.group_readings import GroupReading, GroupSettings
from preflight.checks.rdma.fabric import rdma_rates
from preflight.diagnosis import expected
from preflight.model.levels import Breach, below


@dataclass(frozen=True)
class Shortfall:
    reading: GroupReading
    breach: Breach
    # The hardware's figure, unless the level is the config's.
    normal: expected.Expected | None


def is_within_node(run: Run, reading: GroupReading) -> bool:
    return len(set(map(run.nccl_host, reading.ranks))) == 1


class Floors:
    """Gives the rate that a group must reach: the config's floor, or else what its hardware should give."""

    def __init__(self, run: Run, settings: GroupSettings) -> None:
        self._run, self._settings = run, settings
        self._is_configured = any(
            (levels.warn_below, levels.fail_below) != (None, None)
            for levels in (settings, settings.intra_node, settings.inter_node)
        )
        self._gpus = rank_gpus(run)
        self._within_nodes: dict[object, expected.Expected | None] = {}
        self._nic_rates, self._racks = (rdma_rates(run), nvlink_domains(run)) if run.on_gpu else ({}, {})

    def configured(self, reading: GroupReading) -> tuple[float | None, float | None]:
        if reading.collective != "all_reduce" or not self._is_configured:
            return None, None
        settings, hosts = self._settings, self._run.hosts_of(reading.ranks)
        near = settings.intra_node if is_within_node(self._run, reading) else settings.inter_node
        # Across hosts, a group has the share of their links that it has of their ranks.
        share = len(reading.ranks) / sum(len(self._run.hosts[host]) for host in hosts) if hosts[1:] else 1
        warn = settings.warn_below if near.warn_below is None else near.warn_below
        fail = settings.fail_below if near.fail_below is None else near.fail_below
        return warn and warn * share, fail and fail * share

    def normal(self, reading: GroupReading) -> expected.Expected | None:
        gpu = self._gpus.get(reading.ranks[0])
        if reading.collective != "all_reduce" or not reading.sizes or not gpu:
            return None
        if not is_within_node(self._run, reading):
            return self._of_hardware(reading, gpu)
        # A large job has thousands of groups within nodes, and they are alike.
        kind = gpu.name, gpu.memory, len(reading.ranks), reading.sizes[-1][0], reading.ranks[0] in self._racks
        if kind not in self._within_nodes:
            self._within_nodes[kind] = self._of_hardware(reading, gpu)
        return self._within_nodes[kind]

    def _of_hardware(self, reading: GroupReading, gpu: TorchGpu) -> expected.Expected | None:
        # NCCL does not use NVLink between two pods of one node, so they count as two nodes.
        per_node = Counter(map(self._run.nccl_host, reading.ranks))
        hosts = self._run.hosts_of(reading.ranks)
        racks = {self._racks.get(rank) for rank in reading.ranks}
        return expected.all_reduce(
            profile_of(self._run, gpu),
            gpus_per_node=min(per_node.values()),
            nodes=len(per_node),
            message_bytes=reading.sizes[-1][0],
            nic_rate=min(self._nic_rates.get(host, 0) for host in hosts) or None,
            one_nvlink_domain=len(racks) == 1 and None not in racks,
        )

    def shortfall(self, reading: GroupReading) -> Shortfall | None:
        levels = self.configured(reading)
        normal = self.normal(reading) if levels == (None, None) else None
        breach = normal.breach(reading.rate) if normal else below(reading.rate, *levels)
        return Shortfall(reading, breach, normal) if breach and reading.sizes else None
