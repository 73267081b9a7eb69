"""Checks the direct links between GPUs, and the fabric manager that routes them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from preflight.checks.common.faults import Fault
from preflight.checks.common.peer_stats import usual
from preflight.checks.core import Run
from preflight.checks.gpu.health import RESET, HealthCheck
from preflight.checks.gpu.in_use import JobGpu
from preflight.checks.gpu.inventory import inventory
from preflight.checks.gpu.profile import profile_of
from preflight.model.finding import Status


class NvLink(HealthCheck):
    """Every GPU has as many NVLinks (or xGMI links) up as other GPUs of its model.

    A collective runs at the pace of its slowest GPU, and a link that is down often goes on to fail the
    job. Cards without a bridge have no link up, which is normal if the others have none either.

    Fix: run without the host until the GPU has been reset. nvidia-smi nvlink --status shows the links.
    """

    id = "gpu.nvlink"
    health_field = "links_up"
    subject = "NVLinks"
    pass_message = "No link is down"

    def faults(self, gpus: Sequence[JobGpu], run: Run) -> Iterator[Fault]:
        on_host = Counter(gpu.host for gpu in gpus)
        # MIG turns NVLink off, and so does a VM that has a single GPU.
        linked = [gpu for gpu in gpus if gpu.health.partitions is None and on_host[gpu.host] > 1]
        kinds = [_kind(gpu, run) for gpu in linked]
        normal = usual(zip(kinds, (gpu.health.links_up for gpu in linked), strict=True))
        for gpu, kind in zip(linked, kinds, strict=True):
            up, peers = gpu.health.links_up or 0, normal[kind]
            profile = profile_of(run, gpu.health)
            has = f"has {up} {'xGMI links' if gpu.health.vendor == 'amd' else 'NVLinks'} up"
            if up < peers and (up or profile):
                text = f"{has} where its peers have {peers}"
                yield gpu.fault(Status.FAIL, text, RESET, magnitude=-up)
            elif up < peers:
                fix = "If this card should have an NVLink bridge, have it reseated"
                yield gpu.fault(Status.WARN, f"{has} where its peers have {peers}", fix)
            elif profile and profile.nvlinks and up < profile.nvlinks:
                text = f"{has}, of the {profile.nvlinks} of the {profile.name}"
                fix = "See nvidia-smi nvlink --status. In a VM, the NVSwitches must be passed through too"
                yield gpu.fault(Status.WARN, text, fix, symptom_of=("gpu.fabric",))


def _kind(gpu: JobGpu, run: Run) -> tuple[str, int]:
    # An AMD GPU has a link to each other GPU that the job can see.
    return gpu.health.name, len(run[inventory][gpu.host].gpus) if gpu.health.vendor == "amd" else 0


class FabricManager(HealthCheck):
    """On hosts with NVSwitches, the fabric manager has registered every GPU.

    Until it has, CUDA refuses to start, with error 802, "system not yet initialized". The usual cause is a
    service that did not start, or whose version differs from the driver's.

    Fix: have root run systemctl restart nvidia-fabricmanager, and read its log.
    """

    id = "gpu.fabric"
    health_field = "fabric"
    subject = "a fabric manager"
    pass_message = "The fabric manager is ready"

    def faults(self, gpus: Sequence[JobGpu], run: Run) -> Iterator[Fault]:
        restart = "Have root restart nvidia-fabricmanager there. Its version must equal the driver's"
        for gpu in gpus:
            fabric = gpu.health.fabric
            assert fabric
            if fabric.error or fabric.state != "completed":
                text = f"is not registered with the fabric manager: {fabric.error or fabric.state}"
                # CUDA has started on a GPU that has ranks, so the job would at least run.
                status = Status.WARN if gpu.ranks and not fabric.error else Status.FAIL
                yield gpu.fault(status, text, restart)
            elif fabric.degraded:
                text = "has degraded NVLink bandwidth, says the fabric manager"
                fix = "Have the NVSwitches and their cables looked at"
                yield gpu.fault(Status.WARN, text, fix)
