"""Measures how fast each GPU copies data: within its own memory, and from its host."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import ClassVar

from preflight.checks.common.batches import without_contention
from preflight.checks.common.device_context import CUDA_START_TIMEOUT, device_context
from preflight.checks.common.devices import rank_gpus, working_ranks
from preflight.checks.common.faults import Fault, merge
from preflight.checks.common.memoize import memoize_per_run
from preflight.checks.common.second_look import unresolved_finding
from preflight.checks.core import Call, Check, Cluster, Here, NotApplicable, Run, Stage, Survey, probe, survey
from preflight.checks.gpu import workloads
from preflight.checks.gpu.in_use import job_gpus_by_rank
from preflight.checks.gpu.inventory import inventory
from preflight.checks.gpu.profile import profile_of
from preflight.diagnosis import expected
from preflight.diagnosis.expected import Expected, GpuFigures
from preflight.diagnosis.stragglers import PairedTrial, may_hide_a_straggler, second_look, unresolved
from preflight.model.finding import Finding, Measurement, Status
from preflight.model.levels import BandwidthFloors, LossLevels, below
from preflight.model.text import count
from preflight.model.topic import TopicSettings
from preflight.model.units import BANDWIDTH
from preflight.system.pci import running_near

# Two PCIe links carry well under what the memory of one NUMA node delivers. Four would come close.
_COPIES_PER_NUMA_NODE = 2


@dataclass(frozen=True)
class CopyRates:
    # Each rank's highest reading.
    by_rank: dict[int, float]
    duels: list[PairedTrial[int]]
    # What the ranks in those trials gave before them.
    before_trials: dict[int, float] = field(default_factory=dict)


@probe(timeout=CUDA_START_TIMEOUT, hardware=True)
def copy_within(here: Here) -> float:
    with device_context(here.device):
        return workloads.memory_copy_rate(here.device)


@probe(timeout=CUDA_START_TIMEOUT, hardware=True)
def copy_from_host(here: Here, pci_address: str | None) -> float:
    with device_context(here.device), running_near(pci_address):
        return workloads.host_copy_rate(here.device)


def _measure(cluster: Cluster, check: "CopyCheck", call_at: Callable[[str | None], Call[float]]) -> CopyRates:
    """Measures every GPU, and the slow ones again. `call_at` gives the probe call for a PCI address."""
    if not cluster.on_gpu:
        raise NotApplicable("No rank has a GPU to measure")
    gpus, best = rank_gpus(cluster), dict[int, float]()
    calls = {address: call_at(address) for address in {gpu.pci_address for gpu in gpus.values()}}

    def in_batches(ranks: Sequence[int], resources: Iterable[tuple[int, list[Hashable]]]) -> dict[int, float]:
        rates: dict[int, float] = {}
        for batch in without_contention(resources) if check.crosses_pcie else [list(ranks)]:
            rates |= cluster.each({rank: calls[gpus[rank].pci_address] for rank in batch})
        best.update({rank: max(rate, best.get(rank, 0)) for rank, rate in rates.items()})
        return rates

    def measure(ranks: Sequence[int]) -> dict[int, float]:
        """Lets a host's GPUs take turns, so that no verdict rests on a guess about what they share."""
        return in_batches(ranks, ((rank, [cluster.members[rank].host]) for rank in ranks))

    working, tolerance = working_ranks(cluster), check.settings.tolerance
    in_batches(working, _links_of(cluster, working))
    for peers in check.peer_groups(cluster, best):
        if may_hide_a_straggler(peers, tolerance):
            measure(list(peers))
    measure(list(check.shortfalls(cluster, best)))
    screened = dict(best)
    trials = [
        trial
        for peers in check.peer_groups(cluster, screened)
        for trial in second_look(peers, tolerance, measure)
    ]
    return CopyRates(best, trials, {rank: rate for rank, rate in screened.items() if rate != best[rank]})


def _links_of(run: Run, ranks: Sequence[int]) -> Iterator[tuple[int, list[Hashable]]]:
    """Yields what each rank's copy occupies: a PCIe root port, and a share of a NUMA node's memory."""
    gpus = job_gpus_by_rank(run)
    # A virtual machine shows a made-up topology.
    virtual = {name for name, host in (run.get(inventory) or {}).items() if host.virtual}
    known = {rank for rank, gpu in gpus.items() if gpu.health.root_port and gpu.host not in virtual}
    unknown_hosts = set(run.hosts_of(set(ranks) - known))
    on_node: Counter[tuple[str, int | None]] = Counter()
    for rank in ranks:
        if (host := run.members[rank].host) in unknown_hosts:
            yield rank, [host]
        else:
            node = host, gpus[rank].health.numa_node
            on_node[node] += 1
            yield rank, [(host, gpus[rank].health.root_port), (node, on_node[node] % _COPIES_PER_NUMA_NODE)]


@memoize_per_run
def _models(run: Run) -> dict[int, Hashable]:
    return {rank: (gpu.name, gpu.memory) for rank, gpu in rank_gpus(run).items()}


@memoize_per_run
def _models_and_slots(run: Run) -> dict[int, Hashable]:
    slots = {rank: str(gpu.health.attainable_link) for rank, gpu in job_gpus_by_rank(run).items()}
    return {rank: (model, slots.get(rank, str(None))) for rank, model in _models(run).items()}


@survey("gpu.memory_copies", Stage.BENCHMARK)
def memory_copies(cluster: Cluster) -> CopyRates:
    return _measure(cluster, cluster.configured(MemoryBandwidth), lambda address: copy_within())


@survey("gpu.host_copies", Stage.BENCHMARK)
def host_copies(cluster: Cluster) -> CopyRates:
    return _measure(cluster, cluster.configured(HostCopy), copy_from_host)


class CopyCheck(Check):
    """Judges a copy rate against the other GPUs, the config's floor and the model's published figure."""

    uses = (inventory,)
    rates: ClassVar[Survey[CopyRates]]
    figure: ClassVar[Callable[[GpuFigures | None], Expected | None]]
    # The verb in "GPU 2 <action> at 24 GB/s".
    action: ClassVar[str]
    fix: ClassVar[str]
    causes: ClassVar[tuple[str, ...]]
    crosses_pcie: ClassVar[bool] = False

    class Settings(TopicSettings, LossLevels, BandwidthFloors):
        pass

    settings: Settings

    @property
    def _has_floor(self) -> bool:
        return self.settings.warn_below is not None or self.settings.fail_below is not None

    def peer_groups(self, run: Run, rates: Mapping[int, float]) -> list[dict[int, float]]:
        """Groups the rates of GPUs that should be equal. A host's PCIe slots may differ by design."""
        kinds = _models_and_slots(run) if self.crosses_pcie else _models(run)
        groups: dict[object, dict[int, float]] = defaultdict(dict)
        for rank, rate in rates.items():
            groups[kinds[rank]][rank] = rate
        return list(groups.values())

    def shortfalls(self, run: Run, rates: Mapping[int, float]) -> dict[int, tuple[Status, str]]:
        """Returns the ranks below the config's floor, or without one their model's, and the words for it."""
        found, settings = {}, self.settings
        for peers in self.peer_groups(run, rates):
            published = (
                None if self._has_floor else type(self).figure(profile_of(run, rank_gpus(run)[min(peers)]))
            )
            for rank, rate in peers.items():
                if breach := below(rate, settings.warn_below, settings.fail_below):
                    found[rank] = breach.status, f"under the configured {BANDWIDTH.show(breach.level)}"
                elif published and (breach := published.breach(rate)) and self._applies(published, run, rank):
                    healthy = f"a healthy {published.hardware} reaches {BANDWIDTH.show(published.value)}"
                    found[rank] = breach.status, f"where {healthy}"
        return found

    def _applies(self, figure: Expected, run: Run, rank: int) -> bool:
        gpu = job_gpus_by_rank(run).get(rank)
        if not self.crosses_pcie or gpu is None or figure.source == expected.CONFIGURED:
            return True
        # Clouds put these GPUs behind older and narrower links too, and a VM does not show them.
        slot = gpu.health.attainable_link
        return not run[inventory][gpu.host].virtual and (slot is None or slot.rate >= figure.value)

    def judge(self, run: Run) -> Iterator[Finding | Measurement]:
        rates = run[self.rates]
        for rank, rate in rates.by_rank.items():
            hosts = (run.members[rank].host,)
            yield Measurement(
                id=self.id, name="bandwidth", value=rate, unit="B/s", hosts=hosts, ranks=(rank,)
            )
        yield from merge(self, self._faults(rates, run), len(run.hosts))
        groups = self.peer_groups(run, rates.by_rank | rates.before_trials)
        if doubtful := [
            r for peers in groups for r in unresolved(peers, rates.duels, self.settings.tolerance)
        ]:
            yield unresolved_finding(self, "A GPU's copy rate", run.hosts_of(doubtful))
        elif rates.by_rank:
            typical = BANDWIDTH.show(median(rates.by_rank.values()))
            yield self.passed(f"{typical} on {count(len(rates.by_rank), 'GPU')}")

    def _faults(self, rates: CopyRates, run: Run) -> Iterator[Fault]:
        confirmed = {trial.suspect: trial for trial in rates.duels if trial.confirms(self.settings.tolerance)}
        shortfalls = self.shortfalls(run, rates.by_rank)
        for rank in sorted({*confirmed, *shortfalls}):
            reasons = [shortfalls[rank]] if rank in shortfalls else []
            if trial := confirmed.get(rank):
                peers = BANDWIDTH.show(median(trial.peer_rates))
                reasons.insert(0, (self.settings.status_of(trial.loss), f"where its peers reach {peers}"))
            status, reason = min(reasons, key=lambda reason: reason[0] is not Status.FAIL)
            rate, gpu = rates.by_rank[rank], job_gpus_by_rank(run).get(rank)
            yield Fault(
                run.members[rank].host,
                status,
                f"{self.action} at {BANDWIDTH.show(rate)}, {reason}",
                self.fix,
                magnitude=-rate,
                ranks=(rank,),
                culprit=trial is not None,
                by_user_level=self._has_floor and not trial,
                symptom_of=self.causes,
                part=gpu.health.label if gpu else f"cuda:{rank_gpus(run)[rank].index}",
            )


class MemoryBandwidth(CopyCheck):
    """Each GPU copies within its own memory as fast as other GPUs of its model.

    Attention, normalisation and the optimizer are limited by memory rather than by arithmetic, so a GPU with
    a slow memory clock can pass a matmul test and still hold up every step. The rate counts bytes both
    read and written. A GPU that seems slow is measured again, alternating with a healthy one.

    Fix: run without the host, and have the GPU's memory clock and temperature looked at.
    """

    id = "gpu.memory_bandwidth"
    needs = (memory_copies,)
    rates = memory_copies
    figure = expected.memory_copy
    action = "copies within its memory"
    fix = (
        "Check its memory clock and temperature in nvidia-smi -q. If no other GPU is slow, exclude this host"
    )
    causes = ("gpu.throttling", "gpu.memory_in_use")


class HostCopy(CopyCheck):
    """Each GPU takes data from pinned host memory as fast as other GPUs of its model.

    Batches, offloaded optimizer state and checkpoints all cross this path. Each GPU is measured from its
    nearest cores, and never together with another that shares its PCIe link to the CPU.

    Fix: look at the PCIe links between the GPU and its CPU, in lspci -vv.
    """

    id = "gpu.host_copy"
    needs = (host_copies,)
    rates = host_copies
    figure = expected.host_copy
    action = "copies from the host"
    fix = "Look for a downgraded link above the GPU in sudo lspci -vv, and for ranks pinned to the far CPU"
    causes = ("gpu.pcie", "cpu.pinning")
    crosses_pcie = True
