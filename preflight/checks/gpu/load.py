"""Checks what shows only while a GPU is busy: throttling, and the speed of its PCIe link."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import Field

from preflight.checks.common.device_context import CUDA_START_TIMEOUT, device_context
from preflight.checks.common.devices import TorchGpu, rank_gpus, working_ranks
from preflight.checks.common.faults import Fault
from preflight.checks.common.memoize import memoize_per_run
from preflight.checks.common.peer_stats import usual
from preflight.checks.core import Cluster, Here, NotApplicable, Run, Stage, probe, survey
from preflight.checks.gpu import workloads
from preflight.checks.gpu.health import HealthCheck
from preflight.checks.gpu.in_use import JobGpu, job_gpus
from preflight.checks.gpu.inventory import inventory, match
from preflight.model.finding import Finding, Status
from preflight.model.hostlist import name_hosts
from preflight.model.topic import TopicSettings
from preflight.model.units import Seconds
from preflight.system.gpu_state import DriverError, Telemetry, Throttle
from preflight.system.gpus import open_gpus
from preflight.system.pci import Link, running_near


@dataclass(frozen=True, kw_only=True)
class LoadReading:
    # The throttle reasons that were present in most samples.
    throttles: tuple[Throttle, ...] = ()
    # The fastest link seen in any sample.
    link: Link | None = None
    celsius: float | None = None
    clock_mhz: int | None = None


@probe(hardware=True)
def observe_under_load(here: Here, gpu: TorchGpu, seconds: float) -> LoadReading | None:
    try:
        with open_gpus() as gpus, device_context(here.device) as dtype, running_near(gpu.pci_address):
            if not (own := match(gpu, gpus)):
                return None
            return _summarise(workloads.sample_under_load(here.device, dtype, seconds, own.telemetry))
    except DriverError:
        return None


def _summarise(samples: Sequence[Telemetry]) -> LoadReading:
    seen = Counter(reason for sample in samples for reason in sample.throttles or ())
    last = samples[-1]
    return LoadReading(
        throttles=tuple(reason for reason, times in seen.items() if 2 * times > len(samples)),
        link=max(
            (sample.link for sample in samples if sample.link), key=lambda link: link.rate, default=None
        ),
        celsius=last.temperatures[0].celsius if last.temperatures else None,
        clock_mhz=last.clock_mhz,
    )


@survey("gpu.load", Stage.BENCHMARK)
def under_load(cluster: Cluster) -> dict[int, LoadReading]:
    if not cluster.on_gpu:
        return {}
    answering = cluster[inventory]
    seconds, gpus = cluster.configured(Throttling).settings.load_for, rank_gpus(cluster)
    calls = {
        rank: observe_under_load(gpus[rank], seconds).within(CUDA_START_TIMEOUT + seconds)
        for rank in working_ranks(cluster)
        if cluster.members[rank].host in answering
    }
    return {rank: loaded for rank, loaded in cluster.each(calls).items() if loaded}


@memoize_per_run
def _loaded(run: Run) -> dict[tuple[int, ...], LoadReading]:
    """Returns each GPU's reading under load, by the ranks that use it."""
    observed = run.get(under_load) or {}
    return {gpu.ranks: observed[r] for gpu in job_gpus(run) for r in reversed(gpu.ranks) if r in observed}


class LoadCheck(HealthCheck):
    needs = (inventory, under_load)

    def judge(self, run: Run) -> Iterator[Finding]:
        findings = list(super().judge(run))
        loaded = _loaded(run)
        idle = {gpu.host for gpu in self.readable(run) if gpu.ranks not in loaded}
        yield from (finding for finding in findings if not (idle and finding.status is Status.PASS))
        if idle:
            message = (
                f"No load could be put on the GPUs of {name_hosts(idle)}, and an idle GPU does not show this"
            )
            yield self.unverified(message, "nvidia-smi -q, while a job runs", hosts=idle)


class Throttling(LoadCheck):
    """No GPU is slowed by heat or by its power supply while it works.

    The hardware's own slowdown at least halves the clock. The driver's thermal slowdown is milder, and
    starts at a lower temperature. A healthy GPU runs at its power limit, so that is not reported. Poor
    cooling can take minutes to show, so a longer load finds more.

    Fix: run without the host, and have its cooling and power supplies looked at.
    """

    id = "gpu.throttling"
    health_field = "throttles"
    subject = "throttling"
    pass_message = "No throttling under load"

    class Settings(TopicSettings):
        load_for: Seconds = Field(default=2, description="how long the GPUs are kept busy")

    settings: Settings

    def faults(self, gpus: Sequence[JobGpu], run: Run) -> Iterator[Fault]:
        fix = "Run without this host, and have its cooling and power supplies looked at"
        for gpu in gpus:
            loaded = _loaded(run).get(gpu.ranks)
            reasons = [
                r for r in (loaded.throttles if loaded else gpu.health.throttles or ()) if r != "power cap"
            ]
            if not reasons:
                continue
            # One idle reading may have caught a change of clocks.
            fails = loaded is not None and reasons != ["software thermal"]
            text = f"is throttled {'under load' if loaded else 'while idle'}: {', '.join(reasons)}"
            if loaded and loaded.celsius and loaded.clock_mhz:
                text += f" ({loaded.clock_mhz} MHz at {loaded.celsius:.0f} C)"
            yield gpu.fault(Status.FAIL if fails else Status.WARN, text, fix)


class Pcie(LoadCheck):
    """Each GPU's PCIe link reaches its full generation and width under load.

    A link that trained at half its width halves what the GPU can send to the network and take from the
    host. An idle GPU narrows its link to save power, so only a busy one is judged.

    Fix: run without the host, and have the GPU or its riser reseated.
    """

    id = "gpu.pcie"
    health_field = "link"
    subject = "a PCIe link"
    pass_message = "Full PCIe links under load"

    def readable(self, run: Run) -> list[JobGpu]:
        gpus = super().readable(run)
        if gpus and all(gpu.health.has_grace_cpu for gpu in gpus):
            raise NotApplicable("These GPUs reach their CPU by NVLink-C2C")
        return gpus

    def faults(self, gpus: Sequence[JobGpu], run: Run) -> Iterator[Fault]:
        readings = _loaded(run)
        links = [(gpu, loaded.link) for gpu in gpus if (loaded := readings.get(gpu.ranks)) and loaded.link]
        # A host's slots may differ by design, so a GPU is compared with the same slot of other hosts.
        normal = usual(((gpu.health.name, gpu.health.index), link.rate) for gpu, link in links)
        reseat = "Run without this host, and have the GPU or its riser reseated"
        for gpu, link in links:
            best = gpu.health.attainable_link
            if not best or link.rate >= best.rate:
                continue
            text = f"runs its PCIe link at {link} under load, not {best}"
            if link.rate < normal[gpu.health.name, gpu.health.index]:
                yield gpu.fault(Status.FAIL, text, reseat, magnitude=-link.rate)
            else:
                fix = "Unless the slot is wired that way, have the GPU reseated and the BIOS checked"
                yield gpu.fault(Status.WARN, text, fix, magnitude=-link.rate)
