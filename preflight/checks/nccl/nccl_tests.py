"""Runs nccl-tests on each host, and again on those whose figures are too low."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from preflight.checks.common.devices import rank_gpus
from preflight.checks.core import Cluster, Here, NotApplicable, ProbeError, Unmeasured, probe
from preflight.checks.core.cluster import OutOfTime
from preflight.checks.gpu.in_use import job_gpus_if_any
from preflight.checks.gpu.ready import ready_ranks
from preflight.checks.nccl.comparisons import READINGS, Comparison, Comparisons, too_low
from preflight.checks.network.collectives import Collective, Sweep, bus_bandwidth, sweep_collective
from preflight.checks.network.group_survey import ALL_REDUCE, group_survey
from preflight.checks.rdma.bandwidth import Bandwidth, transfers
from preflight.model.topic import TopicSettings
from preflight.model.units import MIB, Bytes, Seconds, Share
from preflight.system.nccl_tests import NcclTestResult, run_test
from preflight.system.timeouts import in_background

Test = Literal["all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "sendrecv"]

# The tests that we also time through torch, and our names for them.
OUR_NAMES: dict[str, Collective] = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "alltoall": "all_to_all",
}
HOW_TO_INSTALL = (
    "build github.com/NVIDIA/nccl-tests, and put it on PATH or set checks.network.nccl_tests.folder"
)
_DEFAULT_MESSAGE = 256 * MIB
# It starts CUDA on each GPU in turn, and then NCCL. With less time it would only run into the deadline.
_MIN_SECONDS_LEFT = 20


class ToolSettings(TopicSettings):
    folder: str | None = Field(default=None, description="where all_reduce_perf is; PATH when unset")
    tests: tuple[Test, ...] = Field(
        default=("all_reduce",), min_length=1, description="which to run, without _perf"
    )
    message_size: Bytes | None = Field(
        default=None,
        ge=MIB,
        description="what it and torch both time; unset is network.all_reduce's, or 256 MiB",
    )
    timeout: Seconds = Field(default=90, gt=0, description="how long one of its programs may take")
    tolerance: Share = Field(default=0.25, description="warn when one is this much below the other")


@probe()
def locate_test(here: Here, test: str, folder: str | None) -> str | None:
    if folder is None:
        return shutil.which(f"{test}_perf")
    given = Path(folder).expanduser()
    places = (given, given / "build") if given.is_dir() else (given.parent,)
    return next(filter(None, (shutil.which(str(place / f"{test}_perf")) for place in places)), None)


@probe(isolated=True)
def release_gpu(here: Here) -> None:
    """Frees all that the rank holds on its GPU, because an isolated probe ends the worker."""


@probe()
def run_nccl_test(here: Here, program: str, gpus: int, message_bytes: int, timeout: float) -> NcclTestResult:
    return run_test(program, gpus, message_bytes, timeout)


def compare_with_nccl_tests(cluster: Cluster, settings: ToolSettings) -> Comparisons:
    found, gpus = Comparisons(), _gpus_to_test(cluster)
    for test in dict.fromkeys(settings.tests):
        located = cluster.on_hosts(locate_test(test, settings.folder), gpus)
        programs = {host: program for host, program in located.items() if program}
        found.missing[test] = [host for host in located if host not in programs]
        if programs and cluster.seconds_left < _MIN_SECONDS_LEFT:
            raise Unmeasured("Not run, since the deadline was too near")
        found.opinions += _TestRunner(cluster, settings, test, programs, gpus).run() if programs else ()
    return found


def _gpus_to_test(cluster: Cluster) -> dict[str, int]:
    """Returns how many GPUs one process can test on each host."""
    if cluster.on_gpu:
        gpus = rank_gpus(cluster)
        counts = {
            host: min(len(ranks), gpus[ranks[0]].visible) for host, ranks in _local_groups(cluster).items()
        }
    else:
        counts = Counter(gpu.host for gpu in job_gpus_if_any(cluster))
    if not counts:
        raise NotApplicable(f"This run has no GPUs. To use nccl-tests on GPUs, {HOW_TO_INSTALL}")
    if max(counts.values()) < 2:
        raise NotApplicable("It needs one process to see two or more of a host's GPUs")
    return {host: count for host, count in counts.items() if count > 1}


def _local_groups(cluster: Cluster) -> dict[str, list[int]]:
    """Returns the ranks whose GPUs nccl-tests sees on each host. Of several pods, it runs in the first."""
    return {
        host: [rank for rank in ranks if cluster.nccl_host(rank) == cluster.nccl_host(ranks[0])]
        for host, ranks in ready_ranks(cluster).items()
    }


@contextmanager
def _transfers_meanwhile(cluster: Cluster) -> Iterator[None]:
    """Tests the RDMA ports while nccl-tests starts. One uses only the network, and the other only NVLink."""
    wanted = cluster.config.enables(Bandwidth.id)
    thread = in_background(lambda: cluster.take(transfers) if wanted else None)
    try:
        yield
    finally:
        thread.join()


class _TestRunner:
    def __init__(
        self,
        cluster: Cluster,
        settings: ToolSettings,
        test: str,
        programs: dict[str, str],
        gpus: dict[str, int],
    ) -> None:
        self._cluster, self._settings, self._test = cluster, settings, test
        self._programs, self._gpus = programs, gpus
        self._groups = _local_groups(cluster) if cluster.on_gpu and test in OUR_NAMES else {}
        # torch may stop at a smaller message than it was asked for, and nccl-tests must time the same one.
        self._sizes = dict.fromkeys(programs, settings.message_size or _DEFAULT_MESSAGE)

    def run(self) -> list[Comparison]:
        timed = self._timed_earlier()
        timed |= self._time_torch([host for host in self._programs if host not in timed])
        self._sizes |= {host: size for host, (size, _) in timed.items()}
        ours = {host: rate for host, (_, rate) in timed.items()}
        best = {
            host: Comparison(
                host=host, test=self._test, gpus=self._gpus[host], theirs=one, ours=ours.get(host)
            )
            for host, one in self._run_tool(list(self._programs)).items()
        }
        # What is left unconfirmed is reported as unverified.
        with suppress(OutOfTime):
            for _ in range(READINGS - 1):
                self._repeat_low_figures(best)
        return list(best.values())

    def _repeat_low_figures(self, best: dict[str, Comparison]) -> None:
        low = [one for one, _ in too_low(list(best.values()), self._cluster, self._settings.tolerance)]
        for host, result in self._run_tool([one.host for one in low if not one.ours_is_lower]).items():
            if result.row or result.wrong:
                one = best[host]
                keep = result.row and result.row.bus_bandwidth < one.their_rate
                best[host] = replace(
                    one, theirs=one.theirs if keep else result, their_readings=one.their_readings + 1
                )
        for host, (size, rate) in self._time_torch([one.host for one in low if one.ours_is_lower]).items():
            one = best[host]
            if size == self._sizes[host]:
                best[host] = replace(one, ours=max(one.ours or 0, rate), our_readings=one.our_readings + 1)

    def _run_tool(self, hosts: Sequence[str]) -> dict[str, NcclTestResult]:
        cluster, timeout, live = self._cluster, self._settings.timeout, self._cluster.live_hosts
        cluster.on_ranks(release_gpu(), [rank for host in hosts for rank in live.get(host, ())])
        calls = {h: run_nccl_test(self._programs[h], self._gpus[h], self._sizes[h], timeout) for h in hosts}
        calls = {host: call.within(timeout + 10) for host, call in calls.items()}
        if not (calls and cluster.on_gpu):
            return cluster.each_host(calls)
        # On each host's last rank, since the first runs ib_write_bw.
        last = {ranks[-1]: host for host, ranks in _local_groups(cluster).items() if host in calls}
        with _transfers_meanwhile(cluster):
            results = cluster.each({rank: calls[host] for rank, host in last.items()})
        return {last[rank]: result for rank, result in results.items()}

    def _timed_earlier(self) -> dict[str, tuple[int, float]]:
        """Returns what `network.all_reduce` timed among the same ranks, which saves a communicator."""
        cluster = self._cluster
        if not self._groups or self._settings.message_size or not cluster.config.enables(ALL_REDUCE):
            return {}
        hosts = {tuple(ranks): host for host, ranks in self._groups.items() if host in self._programs}
        earlier = cluster.get(group_survey)
        return {
            host: (reading.sizes[-1][0], reading.rate)
            for reading in (earlier.readings if earlier else ())
            if reading.collective == OUR_NAMES[self._test] and reading.sizes
            if (host := hosts.get(tuple(reading.ranks)))
        }

    def _time_torch(self, hosts: Sequence[str]) -> dict[str, tuple[int, float]]:
        """Returns the largest message that torch timed on each host, and its bus bandwidth."""
        if not (groups := {host: self._groups[host] for host in hosts if host in self._groups}):
            return {}
        collective, figures = OUR_NAMES[self._test], {}
        for size in {self._sizes[host] for host in groups}:
            alike = {host: ranks for host, ranks in groups.items() if self._sizes[host] == size}
            sweep = Sweep(collective=collective, smallest=size, largest=size, window=0.1, windows=3)
            outcomes = self._cluster.in_groups(sweep_collective(sweep).within(90), list(alike.values()))
            # A group that fails here fails in `network.all_reduce` too, which reports it.
            for (host, ranks), outcome in zip(alike.items(), outcomes, strict=True):
                if not isinstance(outcome, ProbeError):
                    reached, seconds = outcome[0].sizes[-1]
                    figures[host] = reached, bus_bandwidth(collective, len(ranks), reached, seconds)
        return figures
