"""Works out which cores a host's ranks share."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from preflight.checks.core import Run
from preflight.checks.cpu.allotment import Allotment, allotments
from preflight.model.hostlist import expand_numbers
from preflight.model.request import Member


@dataclass(frozen=True)
class Pool:
    """Holds a set of cores and the ranks that can run only on them."""

    ranks: tuple[int, ...]
    cores: frozenset[int]
    # Set when a quota, and not their affinity, is what they share.
    quota: float | None = None

    @property
    def size(self) -> float:
        return self.quota or len(self.cores)

    @property
    def share(self) -> float:
        return self.size / len(self.ranks)


@dataclass(frozen=True)
class HostCores:
    name: str
    members: dict[int, Member]
    allotted: dict[int, Allotment]

    @cached_property
    def pools(self) -> list[Pool]:
        """Returns one pool for all ranks, then one per distinct affinity, then one per limiting quota."""
        affinities = {rank: _as_set(member.cores) for rank, member in self.members.items()}
        pools = [
            Pool(tuple(rank for rank, own in affinities.items() if own <= cores), cores)
            for cores in dict.fromkeys([frozenset().union(*affinities.values()), *affinities.values()])
        ]
        under = defaultdict(list)
        for rank in affinities:
            if quota := self.allotted[rank].quota:
                under[quota].append(rank)
        for quota, ranks in under.items():
            visible = frozenset().union(*(affinities[rank] for rank in ranks))
            if quota.cores < len(visible):
                pools.append(Pool(tuple(ranks), visible, quota.cores))
        return pools

    @property
    def cores_in_use(self) -> int:
        return len(self.pools[0].cores)

    def allotment_of(self, pool: Pool) -> Allotment:
        return self.allotted[pool.ranks[0]]

    def cores_near_gpu(self, rank: int) -> frozenset[int]:
        return _cores_in(self.allotted[rank].gpu_cores)

    def is_confined(self, pool: Pool) -> bool:
        return pool.size < self.allotment_of(pool).host_cores

    def narrowed_by_import(self, pool: Pool) -> bool:
        member = self.members[pool.ranks[0]]
        return len(member.cores) < len(member.cores_at_start)


# Hosts are pinned alike, and a set is slow to build and to hash.
@cache
def _as_set(cores: tuple[int, ...]) -> frozenset[int]:
    return frozenset(cores)


@cache
def _cores_in(ranges: str) -> frozenset[int]:
    return frozenset(expand_numbers(ranges))


def hosts_of(run: Run) -> Iterator[HostCores]:
    """Yields each host, with those of its ranks that could be read."""
    allotted = run[allotments]
    for name, ranks in run.hosts.items():
        if members := {r: run.members[r] for r in ranks if r in allotted and run.members[r].cores}:
            yield HostCores(name, members, allotted)
