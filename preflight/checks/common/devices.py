"""Which device each rank would train on. Every other survey runs after this one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preflight.checks.common.memoize import memoize_per_run
from preflight.checks.core import Cluster, Here, Run, Stage, Unmeasured, probe, survey
from preflight.checks.core.here import own_gpu
from preflight.system.loaded import gpu_address

# Variables by which a scheduler or a container image says that GPUs were granted.
_GRANTS = (
    *("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("HIP_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
)
_GRANTED_COUNTS = ("SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")
_NO_GRANT = ("", "-1", "none", "void", "nodevfiles")


@dataclass(frozen=True, kw_only=True)
class TorchGpu:
    """A rank's GPU, as torch describes it."""

    # Its index among the GPUs that this rank sees, and how many those are.
    index: int
    visible: int
    name: str
    # As torch prints it, without NVML's "GPU-" or "MIG-". Old versions of torch give none.
    uuid: str | None
    pci_address: str | None
    memory: int
    capability: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Device:
    cpu: str
    gpu: TorchGpu | None = None
    # What torch was built for: "CUDA 12.8", "ROCm 6.4", or None.
    build: str | None = None
    # Why there is no GPU, and what suggests that there should be one.
    trouble: str | None = None
    expected_by: str | None = None

    @property
    def model(self) -> str:
        return self.gpu.name if self.gpu else self.cpu


@probe(timeout=90, hardware=True)
def find_device(here: Here, look_for_gpu: bool) -> Device:
    import torch

    hip, cuda = torch.version.hip, torch.version.cuda
    build = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else None
    if not look_for_gpu:
        return Device(cpu=cpu_model(), build=build)
    try:
        return Device(cpu=cpu_model(), build=build, gpu=_describe_gpu(here.local_rank))
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        trouble = str(error).strip().partition("\n")[0] if build else "this torch is a CPU-only build"
        return Device(cpu=cpu_model(), build=build, trouble=trouble, expected_by=_sign_of_gpus())


def _describe_gpu(local_rank: int) -> TorchGpu:
    import torch

    index, visible = own_gpu(local_rank)
    found = torch.cuda.get_device_properties(index)
    address: list[Any] = [getattr(found, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    return TorchGpu(
        index=index,
        visible=visible,
        name=found.name,
        uuid=str(found.uuid) if hasattr(found, "uuid") else None,
        pci_address=gpu_address(index) if None in address else "{:04x}:{:02x}:{:02x}.0".format(*address),
        memory=found.total_memory,
        capability=(found.major, found.minor),
    )


def cpu_model() -> str:
    found = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1].strip() if found else os.uname().machine


def _sign_of_gpus() -> str | None:
    for name in _GRANTED_COUNTS + _GRANTS:
        value = os.environ.get(name, "").strip()
        if value.lower() not in _NO_GRANT and not (name in _GRANTED_COUNTS and value == "0"):
            return f"{name}={value}"
    return next((f"{node} exists" for node in ("/dev/nvidia0", "/dev/kfd") if Path(node).exists()), None)


@survey("devices", Stage.INSPECT)
def devices(cluster: Cluster) -> dict[int, Device]:
    found = cluster.on_ranks(find_device(look_for_gpu=cluster.request.device != "cpu"))
    cluster.evidence.on_gpu = any(device.gpu for device in found.values())
    return found


@memoize_per_run
def rank_gpus(run: Run) -> dict[int, TorchGpu]:
    """Returns the GPU of each rank that has one, as torch sees it."""
    return {rank: device.gpu for rank, device in (run.get(devices) or {}).items() if device.gpu}


def why_gpus_are_expected(run: Run) -> str | None:
    if run.request.device != "auto":
        return "--device cuda was given" if run.request.device == "cuda" else None
    if run.on_gpu:
        return "other ranks have one"
    # With no job file and a CPU-only torch, a framework's arguments are probably a trial on CPUs.
    if run.job.wants_gpus and (run.job.file or any(device.build for device in run[devices].values())):
        return "the job asks for GPUs"
    return next(filter(None, (device.expected_by for device in run[devices].values())), None)


def working_ranks(cluster: Cluster) -> list[int]:
    """Returns the live ranks that can run benchmarks. In a run on GPUs, a rank needs a GPU for that."""
    found = cluster[devices]
    if not cluster.on_gpu and why_gpus_are_expected(cluster):
        raise Unmeasured("Not measured on the CPU, since the job expects GPUs")
    able = rank_gpus(cluster) if cluster.on_gpu else found
    return [rank for rank in cluster.live_ranks if rank in able]
