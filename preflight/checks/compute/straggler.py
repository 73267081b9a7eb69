"""Checks for ranks that multiply matrices more slowly than the others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from pydantic import Field

from preflight.checks.common.device_context import CUDA_START_TIMEOUT
from preflight.checks.common.devices import devices, working_ranks
from preflight.checks.common.second_look import unresolved_finding
from preflight.checks.compute.matmul import matmul_rate
from preflight.checks.core import Check, Cluster, Run, Stage, survey
from preflight.checks.gpu.profile import profile_of
from preflight.diagnosis import expected
from preflight.diagnosis.stragglers import PairedTrial, may_hide_a_straggler, second_look, unresolved
from preflight.model.finding import Finding, Measurement, Status
from preflight.model.hostlist import name_hosts, name_ranks
from preflight.model.levels import Breach, LossLevels, below
from preflight.model.text import count
from preflight.model.topic import TopicSettings
from preflight.model.units import FLOPS, Flops, Seconds

_MAX_BATCHES = 16
_CAUSES = ("gpu.throttling", "gpu.power_limit", "gpu.memory_in_use", "gpu.shared", "cpu.pinning")


@dataclass(frozen=True)
class MatmulRates:
    # A rank that was measured again has the median of those tries.
    by_rank: dict[int, float]
    duels: list[PairedTrial[int]]
    # What the suspects in those trials gave before them.
    before_trials: dict[int, float] = field(default_factory=dict)


@survey("compute.straggler", Stage.BENCHMARK)
def matmul_rates(cluster: Cluster) -> MatmulRates:
    check = cluster.configured(Straggler)
    window = check.settings.window or (0.3 if cluster.on_gpu else 0.05)
    call = matmul_rate(window).within(CUDA_START_TIMEOUT + window) if cluster.on_gpu else matmul_rate(window)

    def measure(ranks: Sequence[int]) -> dict[int, float]:
        batches = _batches(cluster, ranks)
        return {rank: rate for batch in batches for rank, rate in cluster.on_ranks(call, batch).items()}

    rates = measure(working_ranks(cluster))
    for peers in _by_model(cluster, rates):
        if may_hide_a_straggler(peers, check.settings.tolerance):
            rates |= measure(list(peers))
    below_floor = list(check.breaches(cluster, rates))
    rates |= {rank: max(rate, rates[rank]) for rank, rate in measure(below_floor).items()}
    trials = [
        trial
        for peers in _by_model(cluster, rates)
        for trial in second_look(peers, check.settings.tolerance, measure)
    ]
    again = {trial.suspect: median(trial.suspect_rates) for trial in trials if trial.suspect_rates}
    return MatmulRates(rates | again, trials, {rank: rates[rank] for rank in again})


def _batches(run: Run, ranks: Sequence[int]) -> list[list[int]]:
    """Splits the ranks into batches, so that those which share too few CPU cores are not timed together."""
    if run.on_gpu:
        return [list(ranks)]
    batches: list[list[int]] = []
    sharing: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        sharing[run.members[rank].machine or run.members[rank].host].append(rank)
    for neighbours in sharing.values():
        # Count half of the CPUs, since each core may have two hardware threads.
        cores = len({core for rank in neighbours for core in run.members[rank].cores}) // 2
        needed = min(_MAX_BATCHES, -(-len(neighbours) // max(1, cores)))
        batches += [[] for _ in range(needed - len(batches))]
        for position, rank in enumerate(neighbours):
            batches[position % needed].append(rank)
    return batches


def _by_model(run: Run, rates: dict[int, float]) -> list[dict[int, float]]:
    alike: dict[object, dict[int, float]] = defaultdict(dict)
    found = run[devices]
    for rank, rate in rates.items():
        gpu = found[rank].gpu
        alike[found[rank].model, gpu and round(gpu.memory / 2**32)][rank] = rate
    return list(alike.values())


class Straggler(Check):
    """No rank multiplies matrices more slowly than other devices of its model.

    Every step waits for the slowest rank. Each rank is timed on its own device, in bf16 on a GPU and with
    one thread on a CPU, and compared only with devices of the same model. A slow rank is measured
    again, alternating with a healthy one, and is blamed only if it stays slower. A known GPU is also
    compared with its model's published rate, which catches a cluster that is slow everywhere.

    Fix: exclude the host, and look at its clocks, temperature, power limit, CPU quota and other processes.
    """

    id = "compute.straggler"
    needs = (matmul_rates,)

    class Settings(LossLevels, TopicSettings):
        warn_below: Flops | None = Field(
            default=None, description="warn below this rate, whatever the peers do"
        )
        fail_below: Flops | None = Field(
            default=None, description="fail below this rate, whatever the peers do"
        )
        window: Seconds | None = Field(
            default=None, gt=0, description="one timing: 0.3 s on GPUs, 50 ms on CPUs"
        )

    settings: Settings

    @property
    def _has_floor(self) -> bool:
        return self.settings.warn_below is not None or self.settings.fail_below is not None

    def breaches(self, run: Run, rates: dict[int, float]) -> dict[int, Breach]:
        """Returns the ranks below the config's floor, or without one, below their model's floor."""
        found: dict[int, Breach | None] = {}
        for peers in _by_model(run, rates):
            normal = self._expected(run, next(iter(peers)))
            floors = normal if normal and not self._has_floor else self.settings
            found |= {rank: below(rate, floors.warn_below, floors.fail_below) for rank, rate in peers.items()}
        return {rank: breach for rank, breach in found.items() if breach}

    def _expected(self, run: Run, rank: int) -> expected.Expected | None:
        return expected.matmul(profile_of(run, run[devices][rank].gpu))

    def judge(self, run: Run) -> Iterator[Finding | Measurement]:
        found = run[matmul_rates]
        for rank, rate in found.by_rank.items():
            host = run.members[rank].host
            yield Measurement(
                id=self.id, name="matmul_rate", value=rate, unit="FLOP/s", hosts=(host,), ranks=(rank,)
            )
        confirmed = [trial for trial in found.duels if trial.confirms(self.settings.tolerance)]
        for status in (Status.FAIL, Status.WARN):
            if alike := [trial for trial in confirmed if self.settings.status_of(trial.loss) is status]:
                yield self._behind_peers(status, alike, run)
        blamed = set() if self._has_floor else {trial.suspect for trial in confirmed}
        yield from self._below_floor({r: rate for r, rate in found.by_rank.items() if r not in blamed}, run)
        if not found.by_rank:
            return
        typical = FLOPS.show(median(found.by_rank.values()))
        groups = _by_model(run, found.by_rank | found.before_trials)
        if doubtful := [
            r for peers in groups for r in unresolved(peers, found.duels, self.settings.tolerance)
        ]:
            yield unresolved_finding(self, "The matmul rate", run.hosts_of(doubtful))
        elif any(len(peers) > 1 for peers in groups):
            yield self.passed(
                f"{count(len(found.by_rank), 'rank')} keep up with their peers, at about {typical}"
            )
        elif self._has_floor or self._expected(run, next(iter(found.by_rank))):
            yield self.passed(f"{typical} is above the floor; no other device is of the same model")
        else:
            yield self.skip(f"Measured {typical}, but there is no floor and no other device of this model")

    def _behind_peers(self, status: Status, trials: Sequence[PairedTrial[int]], run: Run) -> Finding:
        ranks, worst = [trial.suspect for trial in trials], max(trials, key=lambda trial: trial.loss)
        hosts = run.hosts_of(ranks)
        causes = (
            "GPU clocks, temperature and power limit" if run.on_gpu else "CPU quota, clocks and other load"
        )
        everywhere = len(hosts) == len(run.hosts)
        return self.finding(
            status,
            f"{name_hosts(hosts)} ({name_ranks(ranks)}) {'multiply' if hosts[1:] else 'multiplies'} at "
            f"{FLOPS.show(median(worst.suspect_rates))}, {worst.loss:.0%} below the "
            f"{FLOPS.show(median(worst.peer_rates))} of a healthy device of the same model",
            f"Look at the {causes}"
            if everywhere
            else f"Run without {name_hosts(hosts)}, and look at the {causes}",
            hosts=hosts,
            ranks=ranks,
            culprit=not everywhere or len(hosts) == 1,
            symptom_of=_CAUSES,
        )

    def _below_floor(self, rates: dict[int, float], run: Run) -> Iterator[Finding]:
        below_floor = defaultdict(list)
        for rank, breach in self.breaches(run, rates).items():
            below_floor[breach].append(rank)
        for breach, ranks in below_floor.items():
            hosts = run.hosts_of(ranks)
            normal = None if self._has_floor else self._expected(run, ranks[0])
            level = (
                f"{normal.hardware} should give about {FLOPS.show(normal.value)}"
                if normal
                else f"the config's floor is {FLOPS.show(breach.level)}"
            )
            yield self.finding(
                breach.status,
                f"{count(len(ranks), 'rank')} on {name_hosts(hosts)} reached as little as "
                f"{FLOPS.show(min(rates[rank] for rank in ranks))}; {level}",
                "Look at the clocks, temperature, power limit and other processes there",
                hosts=hosts,
                ranks=ranks,
                by_user_level=self._has_floor,
                symptom_of=_CAUSES if normal else (),
            )
