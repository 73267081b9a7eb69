"""Runs ib_write_bw on each port that the job would use, and traces a slow transfer to one of its ends."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from preflight.checks.common.batches import without_contention
from preflight.checks.core import Cluster
from preflight.checks.rdma.endpoints import STARTUP_MARGIN, locate, run_endpoints
from preflight.checks.rdma.fabric import reachable_rate
from preflight.checks.rdma.hosts import rdma_hosts
from preflight.checks.rdma.nearest import job_ports
from preflight.system.perftest import Endpoint, TransferResult
from preflight.system.rdma import Port

# One port of each host.
Rail = dict[str, Port]
# The hosts that send and receive.
Pair = tuple[str, str]

_UNKNOWN_RATE = 100e9 / 8
_MAX_HANGS = 2
_RETEST_ROUNDS = 3


@dataclass(kw_only=True)
class PortTest:
    host: str
    port: str
    # Bytes per second that the port, or the slower port of its pair, can carry.
    rated: float | None
    # A host and its port.
    partner: tuple[str, str] | None = None
    paired: TransferResult | None = None
    # A suspect's results with a host that tested well, and in loopback.
    with_good_partner: TransferResult | None = None
    alone: TransferResult | None = None
    # True if its rail was good in the first pass, so that nothing was looked into.
    screened_only: bool = False

    @property
    def final(self) -> TransferResult | None:
        return self.with_good_partner or self.paired or self.alone

    @property
    def had_second_look(self) -> bool:
        return not self.screened_only and bool(self.with_good_partner or self.alone)


@dataclass
class Transfers:
    tests: list[PortTest] = field(default_factory=list)
    hosts_without_tool: list[str] = field(default_factory=list)
    # The hosts on which it hung so often that their other ports were not tried.
    given_up: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TransferSettings:
    program: str
    seconds: float
    timeout: float
    is_good: Callable[[TransferResult | None, float | None], bool]


def run_transfers(cluster: Cluster, settings: TransferSettings) -> Transfers:
    """Tests all rails at once, and then looks into each rail that has a slow or failed transfer."""
    live = cluster.live_hosts
    ports = {host: found for host, found in job_ports(cluster).items() if host in live}
    programs = cluster.on_hosts(locate(settings.program), ports)
    transfers = Transfers(hosts_without_tool=[host for host, program in programs.items() if not program])
    runner = _Runner(cluster, settings)
    with_tool = {host: ports[host] for host, program in programs.items() if program}
    rails = [_RailTest(runner, rail) for rail in _rails(with_tool)]
    _screen(runner, rails)
    hangs: Counter[str] = Counter()
    for rail in rails:
        if not rail.is_all_good():
            # Each hang costs a whole timeout, and a host may have 8 ports or more.
            skipped = {host for host in rail.ports if hangs[host] >= _MAX_HANGS}
            transfers.given_up = sorted(skipped.union(transfers.given_up))
            rail.localise(without=skipped)
            hangs.update(host for host, test in rail.tests.items() if test.final and test.final.hung)
        transfers.tests += rail.tests.values()
    return transfers


def _rails(ports: dict[str, list[Port]]) -> list[Rail]:
    """Groups the ports that should reach each other: by name if hosts agree on names, else by position."""
    names = {port.name for found in ports.values() for port in found}
    by_name = len(names) == max(map(len, ports.values()), default=0)
    rails: dict[object, Rail] = {}
    for host, found in ports.items():
        for position, port in enumerate(found):
            rails.setdefault((port.layer, port.name if by_name else position), {})[host] = port
    return list(rails.values())


def _screen(runner: "_Runner", rails: list["_RailTest"]) -> None:
    """Tests each port once, together with all that do not share its PCIe link to the CPU."""
    hosts, slow = runner.cluster[rdma_hosts], []

    def links(rail: _RailTest) -> Iterator[tuple[str, str]]:
        return ((h, hosts[h].root_ports.get(port.device, port.device)) for h, port in rail.ports.items())

    for batch in without_contention((rail, links(rail)) for rail in rails):
        for pairs_of in (_RailTest.pairs, _RailTest.leftover_pair):
            results = runner.run([(rail, pair) for rail in batch for pair in pairs_of(rail)])
            for (rail, pair), result in results.items():
                rail.record(pair, result)
                if not result.hung and not rail.is_good(pair[1], result):
                    slow.append((rail, pair))
    # Ports may share more than sysfs shows, so a slow transfer is repeated while its hosts run no other.
    for transfers in without_contention((transfer, transfer[1]) for transfer in slow):
        for (rail, pair), result in runner.run(transfers).items():
            rail.record(pair, result)


class _Runner:
    """Sends transfers to the hosts."""

    def __init__(self, cluster: Cluster, settings: TransferSettings) -> None:
        self.cluster, self.settings = cluster, settings
        self._names = (f"rdma/{number}" for number in count())

    def run(
        self, transfers: Sequence[tuple["_RailTest", Pair]]
    ) -> dict[tuple["_RailTest", Pair], TransferResult]:
        """Runs the transfers at once, and leaves out those that gave no result."""
        named = {next(self._names): transfer for transfer in transfers}
        sends: dict[str, dict[str, Endpoint]] = defaultdict(dict)
        receives: dict[str, dict[str, Endpoint]] = defaultdict(dict)
        for name, (rail, (sender, receiver)) in named.items():
            rate = rail.rated[receiver]
            sends[sender][name] = self._endpoint(sender, rail.ports[sender], rate)
            receives[receiver][name] = self._endpoint(receiver, rail.ports[receiver], rate)
        timeout = 2 * (self.settings.timeout + STARTUP_MARGIN)
        calls = {
            host: run_endpoints(sends[host], receives[host]).within(timeout) for host in [*sends, *receives]
        }
        answers = self.cluster.each_host(calls).values()
        return {named[name]: result for answer in answers for name, result in answer.items()}

    def _endpoint(self, host: str, port: Port, rate: float | None) -> Endpoint:
        settings, gid_index = self.settings, self.cluster[rdma_hosts][host].number("IB_GID_INDEX")
        total = round((rate or _UNKNOWN_RATE) * settings.seconds)
        return Endpoint.on(port, settings.program, total, settings.timeout, gid_index)


class _RailTest:
    """The tests of one rail's ports."""

    def __init__(self, runner: _Runner, ports: Rail) -> None:
        self._runner, self.ports = runner, ports
        self.rated = {h: reachable_rate(runner.cluster[rdma_hosts][h], port) for h, port in ports.items()}
        self.tests = {
            h: PortTest(host=h, port=port.name, rated=self.rated[h], screened_only=True)
            for h, port in ports.items()
        }
        # Pair ports of equal rate, so that a slow one, which `rdma.ports` reports, holds back only one other.
        self._hosts = sorted(ports, key=lambda host: -(self.rated[host] or 0))

    def pairs(self) -> list[Pair]:
        return list(zip(self._hosts[::2], self._hosts[1::2], strict=False))

    def leftover_pair(self) -> list[Pair]:
        """Pairs the last of an odd number of hosts with the first, which for a single host is a loopback."""
        return [(self._hosts[0], self._hosts[-1])] * (len(self._hosts) % 2)

    def record(self, pair: Pair, result: TransferResult) -> None:
        sender, receiver = pair
        if sender == receiver:
            self.tests[sender].alone = result
            return
        for host, other in (pair, pair[::-1]):
            test, partner = self.tests[host], (other, self.ports[other].name)
            if test.partner in (None, partner):
                test.partner, test.paired, test.rated = partner, result, self.rated[receiver]

    def is_all_good(self) -> bool:
        return all(self.is_good(host, test.final) for host, test in self.tests.items())

    def localise(self, without: set[str]) -> None:
        """Tests each port of a slow pair with a good host, or else in loopback."""
        senders = {sender for sender, _ in self.pairs()}
        self._hosts = [host for host in self._hosts if host not in without]
        self.tests = {host: test for host, test in self.tests.items() if host not in without}
        for test in self.tests.values():
            test.screened_only = False
            if test.partner and test.partner[0] in without:
                test.partner = test.paired = None
        if len(self._hosts) > 2 and next(self._good(), None) is None:
            self._seek_good_pair()
        for _ in range(_RETEST_ROUNDS):
            self._against_good_partners(senders)
        self._loop_back(self._suspects())

    def is_good(self, host: str, result: TransferResult | None) -> bool:
        return self._runner.settings.is_good(result, self.tests[host].rated)

    def _good(self) -> Iterator[str]:
        return (host for host, test in self.tests.items() if self.is_good(host, test.final))

    def _suspects(self) -> list[str]:
        """Returns the hosts that were slow or had no partner, and are not yet tested with a good one."""
        return [h for h, t in self.tests.items() if not t.with_good_partner and not self.is_good(h, t.paired)]

    def _seek_good_pair(self) -> None:
        """Looks for two good hosts when every pair was slow, by trying the last host with the first two."""
        for pair in ((self._hosts[1], self._hosts[-1]), (self._hosts[0], self._hosts[-1])):
            result = self._between([pair]).get(pair)
            if all(self.is_good(host, result) for host in pair):
                for host in pair:
                    self.tests[host].with_good_partner = result
                return

    def _against_good_partners(self, senders: set[str]) -> None:
        """Tests each suspect with a good host, as the sender or receiver that it was when it was slow."""
        matched = zip(self._suspects(), self._good(), strict=False)
        pairs = {(host, peer) if host in senders else (peer, host): host for host, peer in matched}
        for pair, result in self._between(list(pairs)).items():
            self.tests[pairs[pair]].with_good_partner = result

    def _loop_back(self, hosts: list[str]) -> None:
        # A slow test is repeated once. A hung one is not, since it costs a whole timeout.
        for _ in range(2):
            for (host, _), result in self._between([(host, host) for host in hosts]).items():
                test = self.tests[host]
                test.alone = max(result, test.alone or result, key=lambda one: one.rate or 0)
            hosts = [h for h in hosts if (r := self.tests[h].alone) and not r.hung and not self.is_good(h, r)]

    def _between(self, pairs: Sequence[Pair]) -> dict[Pair, TransferResult]:
        return {
            pair: result for (_, pair), result in self._runner.run([(self, pair) for pair in pairs]).items()
        }
