"""Checks each port's bandwidth with ib_write_bw."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import median

from pydantic import Field

from preflight.checks.common.faults import Fault, merge, user_set
from preflight.checks.common.second_look import unresolved_finding
from preflight.checks.core import Check, Cluster, NotApplicable, Run, Stage, Unmeasured, survey
from preflight.checks.rdma.fabric import fabric_ports, gigabits
from preflight.checks.rdma.hosts import rdma_hosts
from preflight.checks.rdma.nearest import NEAREST_SURVEYS
from preflight.checks.rdma.transfers import PortTest, Transfers, TransferSettings, run_transfers
from preflight.model.finding import Finding, Measurement, Status
from preflight.model.hostlist import name_hosts
from preflight.model.levels import BandwidthFloors, Breach, below
from preflight.model.text import count
from preflight.model.topic import TopicSettings
from preflight.model.units import Seconds, Share
from preflight.system.perftest import TransferResult

_INSTALL = "install the perftest package, or set checks.rdma.bandwidth.program"
_PORT = "Have the adapter's PCIe link, its cable and its switch port looked at (lspci -vv, mlxlink)"
_PATH = "Have both cables and the switches between them looked at. A third host would tell which end it is"
# If the same test works on other ports, these messages mean that the port is broken and not the tool.
_VERBS_FAILED = re.compile(r"Completion with error|Failed to modify QP|Couldn't get context|state is Down")
_NO_DEVICE = re.compile(r"Did not detect devices|No IB devices|Unable to find the Inf|Couldn't get context")
_CAUSES = ("rdma.ports", "rdma.pcie", "rdma.gid", "rdma.memlock", "rdma.flaps")


@survey("rdma.transfers", Stage.BENCHMARK)
def transfers(cluster: Cluster) -> Transfers:
    if all(port.layer == "EFA" for ports in fabric_ports(cluster).values() for port in ports):
        raise NotApplicable("EFA has no reliable connections for ib_write_bw; network.pairs measures it")
    check = cluster.configured(Bandwidth)
    settings = check.settings
    plan = TransferSettings(
        program=settings.program, seconds=settings.send_for, timeout=settings.timeout, is_good=check.is_good
    )
    return run_transfers(cluster, plan)


class Bandwidth(Check):
    """Each port carries close to its own rate, as ib_write_bw measures it.

    This tests the fabric without NCCL or a GPU, so it tells a bad adapter or cable from a bad setting. Hosts
    are paired, and the rails are tested at once. A slow pair is tested again by itself, and then each of its
    hosts with a host known to be good, or else in loopback. A single host is tested in loopback. A job with
    only some of a host's GPUs tests only the ports nearest to them. A healthy port reaches 90 to 97%.

    Fix: run without the host, and have that adapter, its cable and its switch port looked at.
    """

    id = "rdma.bandwidth"
    needs = (transfers,)
    uses = NEAREST_SURVEYS

    class Settings(TopicSettings, BandwidthFloors):
        warn_share: Share = Field(default=0.75, description="warn below this share of the port's rate")
        fail_share: Share = Field(default=0.5, description="fail below this share, where other ports do well")
        program: str = Field(default="ib_write_bw", description="its name on PATH, or its path")
        send_for: Seconds = Field(default=0.25, gt=0, description="how long a healthy port sends")
        timeout: Seconds = Field(default=15, gt=0, description="how long one run of the tool may take")

    settings: Settings

    @cached_property
    def _has_floor(self) -> bool:
        return self.settings.warn_below is not None or self.settings.fail_below is not None

    def _breach(self, rate: float, rated: float | None) -> Breach | None:
        settings = self.settings
        if self._has_floor:
            return below(rate, settings.warn_below, settings.fail_below)
        return below(rate, settings.warn_share * rated, settings.fail_share * rated) if rated else None

    def is_good(self, result: TransferResult | None, rated: float | None) -> bool:
        return result is not None and result.rate is not None and not self._breach(result.rate, rated)

    def judge(self, run: Run) -> Iterator[Finding | Measurement]:
        found = run[transfers]
        yield from self._untested(found)
        finals = [(test, result) for test in found.tests if (result := test.final)]
        rates = [(test, result.rate) for test, result in finals if result.rate is not None]
        for test, rate in rates:
            yield Measurement(
                id=self.id, name="bandwidth", value=rate, unit="B/s", hosts=(test.host,), subject=test.port
            )
        doubtful, tests = list[PortTest](), list[PortTest]()
        for test in found.tests:
            (doubtful if self._needs_second_look(test) else tests).append(test)
        yield from merge(self, self._faults(tests, run), len(run.hosts))
        if doubtful:
            yield unresolved_finding(self, "A port's bandwidth", (test.host for test in doubtful))
        elif rates:
            how = "" if len(run.hosts) > 1 else " in loopback"
            yield self.passed(f"{gigabits(median(r for _, r in rates))}{how} on {count(len(rates), 'port')}")

    def _needs_second_look(self, test: PortTest) -> bool:
        """Tells whether a port is slow on one reading alone, as when a report is judged by a higher share."""
        if self._has_floor or test.had_second_look or not test.final or test.final.rate is None:
            return False
        return not self.is_good(test.final, test.rated)

    def _untested(self, found: Transfers) -> Iterator[Finding]:
        program, hosts = self.settings.program, found.hosts_without_tool
        if hosts and program != self.Settings.model_fields["program"].default:
            message = f"{program} cannot be run on {name_hosts(hosts)}: no such program"
            yield self.error(message, "Correct checks.rdma.bandwidth.program", hosts=hosts)
        elif hosts and not found.tests:
            raise NotApplicable(f"{program} is not on PATH: {_INSTALL}")
        elif hosts:
            yield self.unverified(f"{program} is not on PATH on {name_hosts(hosts)}", _INSTALL, hosts=hosts)
        elif not any(test.final for test in found.tests):
            raise Unmeasured("No host gave a result")
        if found.given_up:
            message = f"Since {program} hung on {name_hosts(found.given_up)}, its other ports were not tried"
            yield self.unverified(message, hosts=found.given_up)

    def _faults(self, tests: list[PortTest], run: Run) -> Iterator[Fault]:
        # If every port is slow, the tool may be the cause. A job on one host does not use the fabric.
        may_fail = len(run.hosts) > 1 and any(
            self.is_good(o, t.rated) for t in tests for o in (t.final, t.alone)
        )
        singly = ((test, test.with_good_partner or test.alone) for test in tests)
        shown_bad = {(t.host, t.port): own for t, own in singly if own and not self.is_good(own, t.rated)}
        for test in tests:
            if test.final is None or self.is_good(test.final, test.rated):
                continue
            if own := shown_bad.get((test.host, test.port)):
                how = "to a healthy host" if test.with_good_partner else "in loopback"
                yield replace(self._fault(run, test, own, how, may_fail), part=test.port)
            elif test.partner not in shown_bad:
                yield replace(self._fault(run, test, test.final, None, may_fail=False), part=test.port)

    def _fault(
        self, run: Run, test: PortTest, result: TransferResult, own: str | None, may_fail: bool
    ) -> Fault:
        """Describes a slow or failed test. `own` says how the fault was traced to this port, if it was."""
        how = own or "between the paired hosts"
        if result.rate is None:
            text = f"could not be tested {how}: {self.settings.program} {result.trouble}"
            lacks_files = not run[rdma_hosts][test.host].has_device_files
            if lacks_files and _NO_DEVICE.search(result.quote or "") and not may_fail:
                fix = "Give the container /dev/infiniband, and run this again"
                return Fault(test.host, Status.UNVERIFIED, text, fix, detail=result.quote)
            may_fail &= result.hung or _VERBS_FAILED.search(result.quote or "") is not None
            status, fix = (
                (Status.FAIL, _PORT) if may_fail else (Status.ERROR, "Run the quoted command by hand")
            )
            return Fault(
                test.host, status, text, fix, detail=result.quote, culprit=may_fail, symptom_of=_CAUSES
            )
        breach = self._breach(result.rate, test.rated)
        assert breach
        status = breach.status if may_fail or self._has_floor else Status.WARN
        target = (
            f"the configured {gigabits(breach.level)}"
            if self._has_floor
            else f"its {gigabits(test.rated or 0)}"
        )
        return Fault(
            test.host,
            status,
            f"carries {gigabits(result.rate)} {how}, short of {target}",
            _PORT if own else _PATH,
            magnitude=-result.rate,
            culprit=may_fail,
            by_user_level=user_set(self.settings, "warn_below"),
            symptom_of=_CAUSES,
        )
