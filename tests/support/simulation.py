"""A made-up cluster of H100 hosts behind the real scheduling, judging and reporting code.

Only the ranks are made up. Timings come from a model with noise; every other probe runs once for real,
against the stand-in NVML and sysfs, and all hosts give that answer.
"""

import random
import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from ipaddress import ip_address

from preflight.checks.common.devices import Device, TorchGpu, find_device
from preflight.checks.compute.corruption import SeededResult, seeded_computation
from preflight.checks.compute.matmul import matmul_rate
from preflight.checks.core import Cluster, ProbeError
from preflight.checks.core.cluster import OutOfTime
from preflight.checks.core.evidence import Evidence
from preflight.checks.host.sockets import InterfaceChoice, Sockets
from preflight.checks.network.collectives import Timings, bus_bandwidth, sweep_collective
from preflight.checks.network.connections import connect, listen, stop_listening
from preflight.checks.registry import CHECKS
from preflight.config.loader import load_config
from preflight.model.job import Job, Parallelism, Stated
from preflight.model.request import Member, Request
from preflight.runner.control.messages import Reply, encode, read_reply
from preflight.runner.stages import run_stages
from preflight.system.interfaces import Interface
from preflight.verdict.assess import assess
from tests.support.in_process import InProcess

TIMED = ("compute", "network.pairs", "network.all_reduce")
RAIL, NVLINK, MATMUL = 48e9, 470e9, 700e12
# Nothing is sent to these.
_FIRST_ADDRESS, _FIRST_PORT = ip_address("10.0.0.1"), 10_000
_READ_SOCKETS = "preflight.checks.host.sockets.sockets"


@dataclass
class Simulation:
    hosts: int
    per_host: int = 8
    seed: int = 0
    # The standard deviation of each reading, and of what lasts: a GPU's own speed.
    noise: float = 0.04
    spread: float = 0.02
    # The chance that a reading is halved by something that passes.
    stalls: float = 0.002
    hosts_a_switch: int = 32
    # Shares of the healthy rate, by host, (host, rail), pair of hosts, switch and rank. 0 hangs.
    slow_hosts: dict = field(default_factory=dict)
    slow_rails: dict = field(default_factory=dict)
    slow_links: dict = field(default_factory=dict)
    slow_switches: dict = field(default_factory=dict)
    slow_ranks: dict = field(default_factory=dict)
    slow_nvlinks: dict = field(default_factory=dict)
    # The same for hosts that are slow only when several of their ranks communicate, and for any group that
    # has more than two hosts.
    slow_together: dict = field(default_factory=dict)
    large_groups: float = 1
    # The first collective, by its number in the run, in which the network's faults show.
    faulty_from: int = 0
    firewalled: tuple = ()
    # Of the 1,000 TCP segments that each rank sends in a collective.
    retransmitted: int = 0
    corrupt_ranks: tuple = ()
    # Exchanges, by their number among those that time a matmul, in which no rank reaches over a quarter.
    stalled_matmuls: tuple = ()
    # Collectives that give wrong values, hang or crawl, by their number in the run.
    wrong_sweeps: tuple = ()
    hung_sweeps: tuple = ()
    slow_sweeps: tuple = ()
    # Only hangs take time here.
    deadline: float = 300
    ranks: int | None = None
    # How many hosts the ranks of one node are to NCCL.
    pods: int = 1
    gpu_name: str = "NVIDIA H100 80GB HBM3"
    checks: tuple = CHECKS

    def __post_init__(self):
        self.ranks = self.ranks or self.hosts * self.per_host
        self.rng = random.Random(self.seed)
        self.speed = [self.rng.gauss(1, self.spread) for _ in range(self.ranks)]
        self.seconds_as_ranks = 0.0
        self.exchanges = self.sweeps = self.matmuls = self.seconds_hung = 0
        self._real_answers = {}
        # The groups of each exchange that set up communicators.
        self.set_ups = []

    def name(self, host):
        return f"node{host:04}"

    def run(self, *assignments, only=TIMED, skip=(), train_nodes=None, **degrees):
        cores = 12
        members = {
            rank: Member(
                rank=rank,
                local_rank=(local := rank % self.per_host),
                host=self.name(host := rank // self.per_host),
                machine=str(host),
                nccl_host=f"{host}.{local * self.pods // self.per_host}",
                switches=("spine", f"leaf{host // self.hosts_a_switch}"),
                cores_at_start=(own := tuple(range(cores * local, cores * (local + 1)))),
                cores=own,
            )
            for rank in range(self.ranks)
        }
        stated = {name: Stated(degree) for name, degree in degrees.items()}
        job = Job(parallelism=Parallelism(framework="megatron" if stated else None, **stated))
        request = Request(job=job, train_nodes=train_nodes)
        evidence = Evidence(request=request, world_size=self.ranks, members=members)
        config = load_config(assignments=assignments, options={"only": only, "skip": skip})
        cluster = Cluster(evidence, config, self)
        run_stages(cluster, self.checks, lambda _: None)
        return assess(evidence, config, self.checks, memo=cluster.memo)

    def is_alive(self, rank):
        return True

    def seconds_left(self):
        return 300

    def exchange(self, step, requests):
        self.exchanges += 1
        if self.seconds_hung > self.deadline:
            raise OutOfTime("Not measured: the deadline came first")
        began = time.thread_time()
        replies = {rank: reply.encode() for rank, reply in self.replies(requests).items()}
        self.seconds_as_ranks += time.thread_time() - began
        answers = {rank: read_reply(reply) for rank, reply in replies.items()}
        failed = (rank for rank, answer in answers.items() if isinstance(answer, ProbeError))
        self.seconds_hung += max((requests[rank].timeout for rank in failed), default=0)
        return answers

    def replies(self, requests):
        """What each rank would put in the store."""
        groups, replies = {}, {}
        self.matmuls += next(iter(requests.values())).probe == matmul_rate.name
        for rank, request in requests.items():
            if request.probe == sweep_collective.name:
                groups.setdefault(request.group_rank.group, []).append(rank)
            else:
                replies[rank] = self._reply(rank, request)
        self.set_ups += [list(groups.values())] if groups else []
        for ranks in groups.values():
            replies |= dict.fromkeys(ranks, self._sweep(ranks, requests[ranks[0]].arguments["sweep"]))
        return replies

    def _noisy(self, value):
        stalled = self.rng.random() < self.stalls
        return value * max(0.05, self.rng.gauss(1, self.noise)) * (0.5 if stalled else 1)

    def _reply(self, rank, request):
        local = rank % self.per_host
        if request.probe == matmul_rate.name:
            share = min(self.slow_ranks.get(rank, 1), 0.25 if self.matmuls in self.stalled_matmuls else 1)
            return encode(Reply(answer=self._noisy(MATMUL * self.speed[rank] * share)))
        if request.probe == seeded_computation.name:
            result = SeededResult(
                "h100", [str(rank if rank in self.corrupt_ranks else "right")] * 2, exact=True
            )
            return encode(Reply(answer=seeded_computation.encode(result)))
        if request.probe == listen.name:
            return encode(Reply(answer=_FIRST_PORT + rank // self.per_host))
        if request.probe == connect.name:
            hosts = [port - _FIRST_PORT for _, port in request.arguments["targets"]]
            return encode(Reply(answer=["No answer" if host in self.firewalled else None for host in hosts]))
        if request.probe == stop_listening.name:
            return encode(Reply(answer=True))
        if request.probe == _READ_SOCKETS:
            choice = InterfaceChoice(interface=Interface("eth0", str(_FIRST_ADDRESS + rank)))
            found = Sockets(
                hostname=self.name(rank // self.per_host),
                address=choice.interface.address,
                nccl=choice,
                gloo=choice,
            )
            return encode(Reply(answer=asdict(found)))
        key = request.probe, local if request.probe == find_device.name else None
        if key not in self._real_answers:
            self._real_answers[key] = encode(Reply(answer=self._real_answer(local, request)))
        return self._real_answers[key]

    def _real_answer(self, local, request):
        if request.probe == find_device.name:
            gpu = TorchGpu(
                index=local,
                visible=self.per_host,
                name=self.gpu_name,
                uuid=f"00000000-0000-4000-8000-{local:012x}",
                pci_address=f"0000:{0x18 + 0x10 * local:02x}:00.0",
                memory=80 * 2**30,
                capability=(9, 0),
            )
            return find_device.encode(Device(cpu="Xeon", gpu=gpu, build="CUDA 12.8"))
        this_machine = InProcess()
        try:
            return this_machine.answer(this_machine.ranks[0], replace(request, on_gpu=False))
        finally:
            for folder in this_machine.scratch:
                shutil.rmtree(folder, ignore_errors=True)

    def _sweep(self, ranks, sweep):
        self.sweeps += 1
        if self.sweeps in self.hung_sweeps or not (rate := self._rate(ranks)):
            return encode(Reply(error=ProbeError(rank=ranks[0], kind="hung", message="no result after 30 s")))
        size = sweep["largest"]
        rate /= 10 if self.sweeps in self.slow_sweeps else 1
        seconds = bus_bandwidth(sweep["collective"], len(ranks), size, self._noisy(rate))
        return encode(
            Reply(
                answer=sweep_collective.encode(
                    Timings(
                        [(size, seconds)],
                        2e-5,
                        self.sweeps in self.wrong_sweeps,
                        seconds=2,
                        segments=1000,
                        retransmitted=self.retransmitted,
                    )
                )
            )
        )

    def _rate(self, ranks):
        hosts = {rank // self.per_host for rank in ranks}
        if len(hosts) == 1 and len({rank * self.pods // self.per_host for rank in ranks}) > 1:
            return RAIL * len(ranks) / self.pods
        if len(hosts) == 1:
            return NVLINK * self.slow_nvlinks.get(min(hosts), 1)
        rate = RAIL * len(ranks) / len(hosts)
        if self.sweeps < self.faulty_from:
            return rate
        shares = [self.slow_hosts.get(host, 1) for host in hosts]
        shares += [self.slow_rails.get(divmod(rank, self.per_host), 1) for rank in ranks]
        shares += [share for link, share in self.slow_links.items() if hosts.issuperset(link)]
        if len(switches := {host // self.hosts_a_switch for host in hosts}) > 1:
            shares += [self.slow_switches.get(switch, 1) for switch in switches]
        shares += [self.slow_together.get(host, 1) for host in hosts if len(ranks) > len(hosts)]
        return rate * min(shares) * (self.large_groups if len(hosts) > 2 else 1)
