"""The simulated cluster with every check of the default run: the GPUs under load, RDMA and nccl-tests too."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from preflight.checks.core.probe import PROBES
from preflight.checks.gpu.load import LoadReading
from preflight.checks.nccl.paths import HostPaths
from preflight.runner.control.messages import Reply, encode
from preflight.system.nccl_log import parse_log
from preflight.system.nccl_tests import NcclTestResult, Row
from preflight.system.pci import Link
from preflight.system.perftest import TransferResult
from tests.support import nccl_logs
from tests.support.nvml import StandInNvml, gpu_address
from tests.support.simulation import NVLINK, RAIL, Simulation
from tests.support.sysfs import Sysfs

MEMORY, HOST_COPY = 2.9e12, 53e9
_CHANNELS = map(nccl_logs.channel, ("P2P/CUMEM", "NET/IB/0/GDRDMA"))
_PATHS = HostPaths(paths=parse_log(nccl_logs.log(*nccl_logs.IB, nccl_logs.DMABUF, *_CHANNELS)))


@contextmanager
def h100_host(folder):
    """Makes this process see eight H100s, each on a PCIe switch with an InfiniBand adapter."""
    sysfs, device_files = Sysfs(Path(folder, "sys")).infiniband_host(), Path(folder, "infiniband")
    device_files.mkdir()
    for slot in range(8):
        # The simulated ranks have twelve cores each.
        sysfs.pci(gpu_address(slot), switch=slot, local_cpulist="48-95" if slot >= 4 else "0-47")
        sysfs.write("class/infiniband_verbs", {f"uverbs{slot}/ibdev": f"mlx5_{slot}"})
        (device_files / f"uverbs{slot}").touch()
    sysfs.acs(0)
    with pytest.MonkeyPatch.context() as patch:
        StandInNvml(Path(folder, "nvml")).use(patch)
        for name, value in sysfs.env.items():
            patch.setenv(name, str(value))
        patch.setattr("preflight.system.rdma._DEVICE_FILES", device_files)
        patch.setattr("preflight.system.rdma.has_verbs_library", lambda preferred=None: True)
        yield


@dataclass(frozen=True)
class Step:
    """One exchange between rank 0 and the ranks."""

    probe: str
    arguments: dict
    ranks: list
    # The size of its largest group. Zero if it sets up no communicator.
    group_size: int
    uses_cuda: bool
    ends_worker: bool
    # Rank 0 sent it from a thread, beside other work.
    in_background: bool


@dataclass
class FullSimulation(Simulation):
    """Run it inside `h100_host`. `steps` records what the ranks were asked to do, in order."""

    steps: list = field(default_factory=list)

    def __post_init__(self):
        super().__post_init__()
        # The host that receives each ib_write_bw transfer.
        self._receivers = {}

    def run(self, *assignments, only=(), **options):
        self._main_thread = threading.current_thread()
        return super().run(*assignments, only=only, **options)

    def replies(self, requests):
        first = next(iter(requests.values()))
        sizes = [request.group_rank.size for request in requests.values() if request.group_rank]
        name, uses_cuda = first.probe.rpartition(".")[2], PROBES[first.probe].hardware
        beside = threading.current_thread() is not self._main_thread
        size = max(sizes, default=0)
        self.steps.append(
            Step(name, first.arguments, list(requests), size, uses_cuda, first.isolated, beside)
        )
        for rank, request in requests.items() if name == "run_endpoints" else ():
            self._receivers |= dict.fromkeys(request.arguments["receives"], rank // self.per_host)
        return super().replies(requests)

    def _reply(self, rank, request):
        if answer := getattr(self, f"_answer_{request.probe.rpartition('.')[2]}", None):
            return encode(Reply(answer=PROBES[request.probe].encode(answer(rank, **request.arguments))))
        return super()._reply(rank, request)

    def _answer_observe_under_load(self, rank, gpu, seconds):
        return LoadReading(link=Link(5, 16), celsius=round(self._noisy(65)), clock_mhz=1755)

    def _answer_copy_within(self, rank):
        return self._noisy(MEMORY * self.speed[rank])

    def _answer_copy_from_host(self, rank, pci_address):
        return self._noisy(HOST_COPY)

    def _answer_locate(self, rank, program):
        return f"/usr/bin/{program}"

    def _answer_run_endpoints(self, rank, sends, receives):
        return {name: self._transfer(rank // self.per_host, name, end) for name, end in sends.items()}

    def _transfer(self, sender, name, end):
        rail, hosts = int(end["device"].removeprefix("mlx5_")), (sender, self._receivers[name])
        share = min(min(self.slow_hosts.get(h, 1), self.slow_rails.get((h, rail), 1)) for h in hosts)
        return TransferResult(rate=self._noisy(RAIL * share))

    def _answer_read_paths(self, rank):
        return _PATHS

    _answer_log_paths = _answer_read_paths

    def _answer_locate_test(self, rank, test, folder):
        return f"/usr/bin/{test}_perf"

    def _answer_run_nccl_test(self, rank, program, gpus, message_bytes, timeout):
        rate = self._noisy(NVLINK * self.slow_nvlinks.get(rank // self.per_host, 1))
        return NcclTestResult(Row(message_bytes, message_bytes / rate, rate))


def communicator_setups(steps):
    """Returns the largest group of each set-up that the run waits for, that of nccl-tests included."""
    return [
        step.group_size or step.arguments["gpus"]
        for step in steps
        if step.group_size or step.probe == "run_nccl_test"
    ]


def cuda_starts(steps):
    """Returns the most times that any rank starts CUDA. nccl-tests starts it in a process of its own."""
    running, starts = set(), {}
    for step in steps:
        if step.ends_worker:
            running -= set(step.ranks)
        for rank in set(step.ranks) - running if step.uses_cuda else ():
            starts[rank] = starts.get(rank, 0) + 1
        if step.uses_cuda and not step.ends_worker:
            running |= set(step.ranks)
    return max(starts.values())
