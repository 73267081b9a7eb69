"""Times a collective as nccl-tests does, on any device and backend."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from preflight.checks.common.device_context import device_context
from preflight.checks.common.timing import timed
from preflight.checks.core import Here, probe
from preflight.checks.core.here import GroupRank
from preflight.model.units import KIB, MIB
from preflight.system.environment import variables
from preflight.system.net_counters import tcp_segments

if TYPE_CHECKING:
    import torch

Collective = Literal["all_reduce", "all_gather", "all_to_all", "send_recv"]

_FLOAT = 4
# Payloads repeat with these periods, which keeps every sum an exact float.
_PERIOD, _RANK_PERIOD = 16, 7
_LATENCY_CALLS = 5
_MAX_REPEATS = 100
# The input, the output and the comparison are in memory at once.
_SHARE_OF_FREE_MEMORY = 8


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """What to time. Messages grow until one takes about `window` seconds, so slow links cost no more."""

    collective: Collective = "all_reduce"
    # The first message. Unset, it is 1 MiB on GPUs and 64 KiB on CPUs.
    smallest: int | None = None
    largest: int
    # The most by which one message may be larger than the last. Small steps give a finer curve.
    growth: int = 4
    window: float
    windows: int
    with_latency: bool = False
    # For gloo, which takes its interface from the environment. It narrows a GLOO_SOCKET_IFNAME that is set.
    interface: str | None = None


@dataclass(frozen=True)
class Timings:
    # Message bytes and the seconds of the group's slowest rank, by rising size. The same on every rank.
    sizes: list[tuple[int, float]]
    latency: float | None
    # How many wrong values this rank received. `wrong` is from one call on known values, so it shows which
    # rank is at fault. The timed calls repeat in place, which spreads one rank's error to the others.
    wrong: int = 0
    wrong_when_timed: int = 0
    # How long the whole probe took, including the time to connect.
    seconds: float = 0.0
    setup_seconds: float = 0.0
    # The seconds per call in each timed window at the last size, the first window included.
    windows: list[float] = field(default_factory=list)
    # The TCP segments that this rank's network namespace sent meanwhile, and how many it sent again.
    segments: int = 0
    retransmitted: int = 0


def bus_bandwidth(collective: Collective, ranks: int, message_bytes: int, seconds: float) -> float:
    """Returns the rate that each link carries, which does not depend on the size of the group."""
    crossing = {"all_reduce": 2 * (ranks - 1) / ranks, "send_recv": 1}.get(collective, (ranks - 1) / ranks)
    return message_bytes / seconds * crossing


@probe(hardware=True)
def sweep_collective(here: Here, sweep: Sweep) -> Timings:
    began, before = time.monotonic(), tcp_segments()
    interface = {"GLOO_SOCKET_IFNAME": sweep.interface} if sweep.interface else {}
    # With one thread: OpenMP's would spin after filling the buffers, on cores that the timed calls need.
    with variables(interface), device_context(here.device), here.process_group() as group_rank:
        setup_seconds = time.monotonic() - began
        timings = _Bench(sweep, group_rank, here.device).run()
    sent, retransmitted = (now - then for now, then in zip(tcp_segments(), before, strict=True))
    return replace(
        timings,
        seconds=time.monotonic() - began,
        setup_seconds=setup_seconds,
        segments=sent,
        retransmitted=retransmitted,
    )


class _Bench:
    def __init__(self, sweep: Sweep, group_rank: GroupRank, device: "torch.device") -> None:
        self._sweep, self._group_rank, self._device = sweep, group_rank, device
        self._wrong = self._wrong_when_timed = 0
        self._windows: list[float] = []

    def run(self) -> Timings:
        sweep, on_gpu = self._sweep, self._device.type == "cuda"
        largest = self._largest_that_fits() if on_gpu else sweep.largest
        latency = self._time(self._prepared(0), _LATENCY_CALLS, 2) if sweep.with_latency else None
        size, sizes = min(sweep.smallest or (MIB if on_gpu else 64 * KIB), largest), []
        while True:
            message_bytes, seconds = self._at_size(size, last=size >= largest)
            sizes.append((message_bytes, seconds))
            if seconds >= sweep.window / 2 or size >= largest:
                return Timings(sizes, latency, self._wrong, self._wrong_when_timed, windows=self._windows)
            size = min(size * min(sweep.growth, 2 ** int(math.log2(sweep.window / seconds))), largest)

    def _largest_that_fits(self) -> int:
        import torch

        fits = torch.cuda.mem_get_info(self._device)[0] // _SHARE_OF_FREE_MEMORY
        return int(-self._slowest([-min(fits, self._sweep.largest)])[0])

    def _at_size(self, size: int, last: bool) -> tuple[int, float]:
        sweep, exchange = self._sweep, self._prepared(size)
        seconds = self._time(exchange)
        if last or seconds >= sweep.window / 2:
            repeats = max(1, min(_MAX_REPEATS, round(sweep.window / 2 / seconds)))
            seconds = self._time(exchange, repeats, sweep.windows)
        return exchange.bytes, seconds

    def _prepared(self, size: int) -> "_Exchange":
        """Returns an exchange that has been checked on known values, which also warms this size up."""
        exchange = _Exchange(self._sweep.collective, size, self._group_rank, self._device)
        self._wrong += exchange.wrong_on_known_values()
        return exchange

    def _time(self, exchange: "_Exchange", repeats: int = 1, windows: int = 1) -> float:
        """Returns the best window's time. The first is left out, since an idle link lets a burst through."""
        self._slowest([0])
        seconds = self._slowest([timed(self._device, exchange.run, repeats) for _ in range(windows)])
        self._wrong_when_timed += exchange.wrong_on_zeros()
        self._windows = seconds
        return min(seconds[1:] or seconds)

    def _slowest(self, values: list[float]) -> list[float]:
        """Returns the group's maximum of each value, so that all ranks decide alike. It is a barrier too."""
        import torch
        import torch.distributed as dist

        shared = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(shared, op=dist.ReduceOp.MAX)
        return shared.tolist()


class _Exchange:
    """One collective at one size. As in nccl-tests, the size is that of the whole buffer."""

    def __init__(
        self, collective: Collective, size: int, group_rank: GroupRank, device: "torch.device"
    ) -> None:
        import torch

        self._collective, self._group_rank = collective, group_rank
        parts = group_rank.size if collective in ("all_gather", "all_to_all") else 1
        self._shape = (parts, max(1, size // (_FLOAT * _PERIOD * parts)), _PERIOD)
        self._received = torch.zeros(self._shape, device=device)
        sent_shape = (1, *self._shape[1:]) if collective == "all_gather" else self._shape
        self._sent = self._received if collective == "all_reduce" else torch.zeros(sent_shape, device=device)
        self.bytes = self._received.numel() * _FLOAT

    def run(self) -> None:
        getattr(self, f"_{self._collective}")()

    def _all_reduce(self) -> None:
        import torch.distributed as dist

        dist.all_reduce(self._received)

    def _all_gather(self) -> None:
        import torch.distributed as dist

        # Renamed in torch 2.13.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(self._received, self._sent)

    def _all_to_all(self) -> None:
        import torch.distributed as dist

        dist.all_to_all_single(self._received, self._sent)

    def _send_recv(self) -> None:
        """Sends from each stage to the next, as activations go down a pipeline."""
        import torch.distributed as dist

        index, last = self._group_rank.index, self._group_rank.size - 1
        receives = [dist.P2POp(dist.irecv, self._received, index - 1)] if index else []
        sends = [dist.P2POp(dist.isend, self._sent, index + 1)] if index < last else []
        for request in dist.batch_isend_irecv(receives + sends):
            request.wait()

    def wrong_on_known_values(self) -> int:
        import torch

        index, ranks, device = self._group_rank.index, self._group_rank.size, self._sent.device
        pattern = torch.arange(_PERIOD, dtype=torch.float32, device=device)
        marks = (torch.arange(ranks, device=device) % _RANK_PERIOD + 1).float()
        self._sent.copy_(pattern + marks[index])
        self.run()
        if self._collective == "all_reduce":
            expected = pattern * ranks + marks.sum()
        elif self._collective == "send_recv":
            expected = pattern + marks[index - 1] if index else torch.zeros_like(pattern)
        else:
            expected = pattern + marks.view(-1, 1, 1)
        wrong = int(torch.count_nonzero(self._received != expected))
        # Repeated in place, any other sum would overflow.
        self._sent.zero_()
        return wrong

    def wrong_on_zeros(self) -> int:
        import torch

        return int(torch.count_nonzero(self._received))
