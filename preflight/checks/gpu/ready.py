"""Works out on which ranks a collective can be tried."""

from preflight.checks.common.devices import working_ranks
from preflight.checks.common.memoize import memoize_per_run
from preflight.checks.core import Cluster, Run, Unmeasured
from preflight.checks.gpu.in_use import job_gpus_if_any
from preflight.checks.gpu.inventory import inventory
from preflight.checks.gpu.shared import shared_gpus


def ready_ranks(cluster: Cluster) -> dict[str, list[int]]:
    """Returns the working ranks by host. It leaves out hosts on which NCCL could not start."""
    working, blocked = set(working_ranks(cluster)), blocked_hosts(cluster)
    if blocked and blocked.keys() >= cluster.hosts.keys():
        raise Unmeasured(next(iter(blocked.values())))
    ready = ((host, ranks) for host, ranks in cluster.hosts.items() if host not in blocked)
    return {host: own for host, ranks in ready if (own := list(filter(working.__contains__, ranks)))}


@memoize_per_run
def blocked_hosts(run: Run) -> dict[str, str]:
    """Returns why NCCL could not start on each such host. `gpu.lost` and `gpu.shared` give the fix."""
    if not run.on_gpu:
        return {}
    hosts, blocked = run.get(inventory) or {}, {}
    for host, _, _ in shared_gpus(run):
        if host not in hosts or not hosts[host].nccl_shares_gpus:
            blocked[host] = "Several ranks share a GPU, which NCCL refuses"
    for gpu in job_gpus_if_any(run):
        if gpu.health.compute_mode == "prohibited":
            blocked[gpu.host] = "A GPU's compute mode forbids its use"
    hung = (m.rank for m in run.evidence.mishaps.get(inventory.name, ()) if m.kind in ("hung", "crashed"))
    not_answering = (
        name for name, host in hosts.items() if host.trouble or any(gpu.trouble for gpu in host.gpus)
    )
    return blocked | dict.fromkeys(
        (*run.hosts_of(hung), *not_answering), "A GPU or its driver does not answer"
    )
