"""Estimates the job's step time from what the gate measured, and prices the findings of slow hardware."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from preflight.checks.common.devices import TorchGpu, rank_gpus
from preflight.checks.core import Run
from preflight.checks.gpu.inventory import HostGpus, inventory, match
from preflight.diagnosis.pair_readings import top_rate
from preflight.model.estimate import Estimate
from preflight.model.finding import Finding, Measurement, Status
from preflight.model.job import Job, Live, Stated
from preflight.model.request import Member
from preflight.reports.estimates import rounded
from preflight.rules.layout.estimates import estimator_if_any
from preflight.sizing.hardware import Hardware
from preflight.sizing.price import lost_share
from preflight.sizing.timing import no_basis
from preflight.system.gpu_state import GpuProcess

# The rate of `Hardware` that each check's slow finding is about.
_RATES = {
    "compute.straggler": "matmul_flops",
    "gpu.memory_bandwidth": "memory_bandwidth",
    "network.pairs": "network_bandwidth",
    "rdma.bandwidth": "network_bandwidth",
    "network.all_reduce": "network_bandwidth",
}
_RATE_NAMES = ("matmul_rate", "bus_bandwidth", "bandwidth")
# A report shows only the first few findings of a kind, and each price reads all the measurements.
_MAX_PRICED = 20
_Pick = Callable[[list[float]], float]


def with_free_memory(job: Job, run: Run) -> Job:
    """Returns the job with the least memory that any of its GPUs has free, where the gate saw any."""
    hosts, gpus, free = run.get(inventory) or {}, rank_gpus(run), []
    for rank in gpus.keys() & set(run.training_ranks):
        host = hosts.get(run.members[rank].host)
        others = _other_processes(gpus[rank], host) if host else []
        free.append(gpus[rank].memory - sum(process.memory or 0 for process in others))
    if not free:
        return job
    return replace(job, allocation=replace(job.allocation, gpu_memory_bytes=Stated(max(1, min(free)))))


def _other_processes(gpu: TorchGpu, host: HostGpus) -> list[GpuProcess]:
    health = match(gpu, host.gpus) if any(one.processes for one in host.gpus) else None
    # Under the hook, and beside MIG devices, what is in use may not be in the job's way.
    if not health or host.hooked or health.partitions is not None:
        return []
    return [process for process in health.processes if process.pid not in host.own_pids]


def _core_share(run: Run) -> float:
    """Returns how much of a core the most crowded rank has. Ranks are timed in turn, but train at once."""
    on_machine: dict[str, list[Member]] = defaultdict(list)
    for member in map(run.members.__getitem__, run.training_ranks):
        on_machine[member.machine or member.host].append(member)
    shares = (len({c for one in alike for c in one.cores}) / len(alike) for alike in on_machine.values())
    return min([1.0, *filter(None, shares)])


class MeasuredJob:
    """A job on the hosts that the gate measured."""

    def __init__(self, job: Job, run: Run, measurements: Sequence[Measurement]) -> None:
        live = job.live or Live()
        self._estimator = estimator_if_any(job) if live.hosts else None
        self._hosts, self._ranks, self._on_gpu = set(live.hosts), len(live.hosts), run.on_gpu
        self._core_share = 1.0 if run.on_gpu else _core_share(run)
        self._domain = live.domains.count(live.domains[0]) if live.domains else 1
        self._data_sheet = self._estimator.data_sheet if self._estimator and run.on_gpu else None
        self._rates = [
            one
            for one in (measurements if self._estimator else ())
            if one.name in _RATE_NAMES and 0 < one.value < math.inf and self._hosts.issuperset(one.hosts)
        ]
        # The slowest parts set the step time, and the typical ones show what it could be.
        self._as_found, self._healthy = self._hardware(min, min), self._hardware(median, top_rate)

    def estimates(self) -> tuple[Estimate, ...]:
        if not (estimator := self._estimator):
            return ()
        estimator.hardware = self._as_found
        estimate = estimator.estimate()
        if not self._as_found:
            return (replace(estimate, not_estimated=("No step time: the hosts' rates were not measured",)),)
        return (estimate if self._data_sheet else replace(estimate, mfu=None),)

    def priced(self, findings: Sequence[Finding]) -> list[Finding]:
        """Adds its cost to each finding of slow hardware, and to the findings that name its cause."""
        slow = [f for f in findings if f.id in _RATES and f.status in (Status.WARN, Status.FAIL)]
        prices = {finding: price for finding in slow[:_MAX_PRICED] if (price := self._price(finding))}

        def price_of(finding: Finding) -> str | None:
            symptoms = (
                price
                for symptom, price in prices.items()
                if finding.id in symptom.symptom_of and set(finding.hosts) >= set(symptom.hosts)
            )
            return prices.get(finding) or next(symptoms, None) if finding.status.is_problem else None

        return [replace(f, message=f"{f.message}. {text}") if (text := price_of(f)) else f for f in findings]

    def _values(self, id: str, group: str | None = None) -> list[float]:
        return [one.value for one in self._rates if (one.id, one.group) == (id, group)]

    def _network(self, pick: _Pick) -> list[float]:
        """Returns each GPU's share of the network, or nothing if that was not measured."""
        world, pairs = self._values("network.all_reduce", "world"), self._values("network.pairs")
        per_host = self._ranks / len(self._hosts)
        if world and pairs:
            # A pair uses one NIC of each host, and the world's rings use them all.
            nics = min(per_host, max(1, world[0] / min(pairs)))
            world = [pick([world[0], *(rate * nics for rate in pairs)])]
        return [pick(rates) / per_host] if (rates := world or pairs) else []

    def _hardware(self, pick: _Pick, pick_pair: _Pick) -> Hardware | None:
        if not self._rates:
            return None
        is_one_domain = self._ranks <= self._domain
        measured = {
            "matmul_flops": [rate * self._core_share for rate in self._values("compute.straggler")],
            "memory_bandwidth": self._values("gpu.memory_bandwidth"),
            "link_bandwidth": self._values("network.all_reduce", "world" if is_one_domain else "node"),
            "network_bandwidth": [] if is_one_domain else self._network(pick_pair),
        }
        rates: dict[str, Any] = {name: pick(values) for name, values in measured.items() if values}
        if self._data_sheet:
            return replace(self._data_sheet, domain=self._domain, **rates)
        needed = [
            "matmul_flops",
            *["link_bandwidth" if is_one_domain else "network_bandwidth"] * (self._ranks > 1),
        ]
        if not rates.keys() >= set(needed):
            return None
        # Without a data sheet, whatever else was not measured is taken to cost nothing.
        rates = dict.fromkeys(measured, math.inf) | rates
        return Hardware(peak_flops=rates["matmul_flops"], domain=self._domain, is_gpu=self._on_gpu, **rates)

    def _without_and_with(self, finding: Finding) -> tuple[Hardware, Hardware] | None:
        """Returns the hardware without the finding's fault, and with it."""
        healthy, found, rate = self._healthy, self._as_found, _RATES[finding.id]
        if not healthy or not found:
            return None
        blamed, links = set(finding.hosts), set(map(frozenset, finding.links))
        own: list[float] = []
        others: list[float] = []
        for one in self._rates:
            if one.id == finding.id and one.group in (None, "node"):
                is_blamed = frozenset(one.hosts) in links if links else not blamed.isdisjoint(one.hosts)
                (own if is_blamed else others).append(one.value)
        names = (rate, "link_bandwidth") if finding.id == "network.all_reduce" else (rate,)
        if own and others:
            slowed = getattr(healthy, names[-1]) * min(1, min(own) / median(others))
            return healthy, replace(healthy, **{names[-1]: slowed})
        # Where every host is slow, only the data sheet says what healthy would be.
        if not self._data_sheet:
            return None
        repaired = {name: max(getattr(found, name), getattr(self._data_sheet, name)) for name in names}
        return replace(found, **repaired), found

    def _price(self, finding: Finding) -> str | None:
        both = self._without_and_with(finding) if self._hosts.issuperset(finding.hosts) else None
        if not both or not self._estimator:
            return None
        setup = self._estimator.setup
        if not setup.sequence or no_basis(setup, both[0]) or both[0] == both[1]:
            return None
        low, high = lost_share(setup, *both)
        if high < 0.01:
            return "It costs under 1% of the job's time"
        hours = [rounded(share * setup.gpus * 24) for share in (low, high)]
        unit = "GPU-hours" if self._on_gpu else "rank-hours"
        share = f"{low * 100:.0f} to {high:.0%} of the job's time"
        return f"It costs about {share}, or {hours[0]} to {hours[1]} {unit} a day"
