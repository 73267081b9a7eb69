"""What a probe knows of the rank that it runs on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from preflight.checks.core.process_groups import end_default_group, start_default_group

if TYPE_CHECKING:
    import torch
    from torch._C._distributed_c10d import Store


@dataclass(slots=True)
class GroupRank:
    """A rank's place in a group that exists for one probe."""

    group: str
    index: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Here:
    """The first argument of every probe."""

    rank: int
    local_rank: int
    host: str
    # Whether this run measures GPUs.
    on_gpu: bool
    # Set when the probe was sent to a group.
    group_rank: GroupRank | None
    open_store: Callable[[str], "Store"]
    remove_at_exit: Callable[[Path], None]
    # Tells the supervisor that the group is set up, so that the probe's own timeout starts.
    on_connected: Callable[[], None] = lambda: None
    # Returns all that NCCL has logged on this rank during the run.
    nccl_log: Callable[[], str] = str

    @property
    def device(self) -> "torch.device":
        """The device that training would use on this rank, made current."""
        import torch

        if not self.on_gpu:
            return torch.device("cpu")
        device = torch.device("cuda", own_gpu(self.local_rank)[0])
        torch.cuda.set_device(device)
        return device

    def scratch(self, parent: str | Path) -> Path:
        """Makes a new folder under `parent`, which is removed when the gate ends, however it ends."""
        folder = Path(parent).absolute() / f".preflight-{uuid4().hex[:12]}"
        self.remove_at_exit(folder)
        folder.mkdir()
        return folder

    @contextmanager
    def process_group(self) -> Iterator[GroupRank]:
        """Makes the probe's group the default one of `torch.distributed`: NCCL on GPUs, else gloo."""
        place = self.group_rank
        assert place, "send this probe with Cluster.in_groups"
        keep = start_default_group(self.open_store(place.group), place.index, place.size, self.device)
        if self.on_gpu:
            self.on_connected()
        yield place
        # Not after an exception: tearing down a broken group can hang, and that worker is replaced anyway.
        end_default_group(keep)


def own_gpu(local_rank: int) -> tuple[int, int]:
    """Returns the index of a rank's GPU, and how many GPUs the rank sees."""
    import torch

    torch.cuda.init()
    # `device_count` may ask NVML or amdsmi, which count GPUs that MIG or ROCR_VISIBLE_DEVICES withholds.
    visible = torch._C._cuda_getDeviceCount()
    # Launchers that show each task one GPU leave it at index 0, whatever the local rank.
    return local_rank % max(1, visible), visible
