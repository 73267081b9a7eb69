"""Works out what a collective across hosts should reach, on any hardware, from what its pairs move."""

from collections import Counter
from collections.abc import Container, Sequence
from statistics import median

from preflight.checks.core import Run
from preflight.checks.gpu.in_use import nvlink_domains
from preflight.checks.network.collectives import bus_bandwidth
from preflight.checks.network.group_readings import GroupReading
from preflight.checks.network.pair_survey import PAIRS, FabricReadings, PairSettings, PairSurvey
from preflight.diagnosis.blame import Suspect
from preflight.diagnosis.pair_readings import top_rate

# Under this share of its pairs' rate, a collective has the pairs measured again. That alone blames nobody.
_DOUBTFUL_SHARE = 0.5
# Under this share it is reported. Healthy collectives lose some of the rate to their algorithms.
_FLOOR_SHARE = 0.25
# A collective that loses less time than this may only be too small to fill the links.
_MIN_SECONDS_LOST = 0.002
# Transfers between single ranks are not pipelined as a ring is.
_POINT_TO_POINT_SHARE = 0.5


class PairFloor:
    def __init__(
        self, run: Run, pairs: PairSurvey, later: PairSurvey | None, readings: Sequence[GroupReading]
    ) -> None:
        """`later` holds pairs that were measured after the collectives, which then set the rate."""
        self._run, self._pairs = run, pairs
        self._racks = nvlink_domains(run) if run.on_gpu else {}
        tolerance = run.config.settings(PAIRS, PairSettings).tolerance
        fabrics = pairs.followed_by(later).fabrics
        self._faults = [one for fabric in fabrics for one in fabric.suspects(tolerance) if one.confirmed]
        latest = {
            fabric.over_nvlink: fabric for fabric in (*pairs.fabrics, *(later.fabrics if later else ()))
        }
        rates = {key: found for key, fabric in latest.items() if (found := self._healthy_rates(fabric))}
        self._pair_rates = {over_nvlink: median(found) for over_nvlink, found in rates.items()}
        # Whether the pairs that have no fault scatter too widely to hold a collective to.
        self.is_noisy = pairs.scattered or any(r[len(r) // 4] < top_rate(r) / 2 for r in rates.values())
        within_hosts = [reading.rate for reading in readings if reading.kind == "node" and reading.rate]
        self._within_host = median(within_hosts) if within_hosts else None

    def _healthy_rates(self, fabric: FabricReadings) -> list[float]:
        """Returns the rates of the first pass, in which all hosts are busy at once, as in a collective."""
        at_fault = {reading.pair for fault in self._faults for reading in fault.readings}
        return sorted(
            r.rate for r in fabric.readings if r.role == "first" and r.rate and r.pair not in at_fault
        )

    def expected(self, reading: GroupReading) -> float | None:
        """Returns the bus bandwidth that the group's pairs allow, or None for a group within one host."""
        run = self._run
        if len(run.hosts_of(reading.ranks)) < 2:
            return None
        per_host = Counter(run.members[rank].host for rank in reading.ranks)
        racks = {self._racks.get(rank) for rank in reading.ranks}
        over_nvlink = len(racks) == 1 and None not in racks
        if not reading.sizes or over_nvlink not in self._pair_rates:
            return None
        is_ring = reading.collective in ("all_reduce", "all_gather")
        # All groups of a kind run at once, so each rank has its share of its host's adapters.
        # A host with fewer ranks than the others uses fewer of them, and sets the pace.
        share = (min(per_host.values()) if is_ring else 1) / max(len(run.hosts[host]) for host in per_host)
        # A fault that the pairs have named sets the pace of the groups that it is in.
        rate = min(
            [self._pair_rates[over_nvlink], *(f.rate for f in self._faults if self._is_in(f, per_host))]
        )
        rate *= 1 if over_nvlink else share * self._pairs.adapters
        rate *= 1 if is_ring else _POINT_TO_POINT_SHARE
        return min(rate, self._within_host or rate) if max(per_host.values()) > 1 else rate

    def explains(self, reading: GroupReading) -> bool:
        """Says whether a host or link that the pairs have named accounts for the group's low rate."""
        hosts = set(self._run.hosts_of(reading.ranks))
        crosses_fault = len(hosts) > 1 and any(self._is_in(fault, hosts) for fault in self._faults)
        return crosses_fault and not self.is_doubtful(reading)

    def _is_in(self, fault: Suspect, group: Container[str]) -> bool:
        names = self._pairs.hosts
        if fault.links:
            return any(names[a] in group and names[b] in group for a, b in fault.links)
        return any(names[host] in group for host in fault.hosts)

    def is_doubtful(self, reading: GroupReading) -> bool:
        """Goes by the last timings, since a link may have fallen while the collective was being timed."""
        if not (seconds := self._expected_seconds(reading)):
            return False
        taken = reading.final_seconds or reading.sizes[-1][1]
        return taken > max(seconds / _DOUBTFUL_SHARE, seconds + _MIN_SECONDS_LOST)

    def falls_short(self, reading: GroupReading) -> bool:
        if not (seconds := self._expected_seconds(reading)):
            return False
        if not self._run.on_gpu:
            # gloo's ranks on one host relay each other's data, on cores that they may share.
            seconds *= len(reading.ranks) / len(self._run.hosts_of(reading.ranks))
        seconds += reading.latency or 0
        return reading.sizes[-1][1] > max(seconds / _FLOOR_SHARE, seconds + _MIN_SECONDS_LOST)

    def _expected_seconds(self, reading: GroupReading) -> float | None:
        rate = self.expected(reading)
        return rate and bus_bandwidth(reading.collective, len(reading.ranks), reading.sizes[-1][0], 1) / rate
