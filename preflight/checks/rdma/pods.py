"""Finds pods whose RDMA devices were not read, since each node is read and loaded from its first pod."""

from collections import defaultdict
from collections.abc import Iterator

from preflight.checks.core import Check, Cluster, Here, Run, Stage, probe, survey
from preflight.checks.rdma.hosts import RdmaHost, rdma_hosts, read_host
from preflight.model.finding import Finding
from preflight.model.hostlist import name_hosts, name_ranks


@probe()
def read_pod(here: Here) -> RdmaHost:
    return read_host()


@survey("rdma.later_pods", Stage.INSPECT)
def later_pods(cluster: Cluster) -> dict[int, RdmaHost]:
    """Returns what each pod but the first of its node sees, by the pod's first rank."""
    firsts = {ranks[0] for ranks in cluster.nccl_hosts.values()}
    return cluster.on_ranks(read_pod(), sorted(firsts - {ranks[0] for ranks in cluster.hosts.values()}))


def unread_ports(check: Check, run: Run) -> Iterator[Finding]:
    hosts = run.get(rdma_hosts) or {}
    ranks_with: dict[str, list[int]] = defaultdict(list)
    for rank, pod in (run.get(later_pods) or {}).items():
        first = hosts.get(run.members[rank].host)
        if unread := sorted(_open_ports(pod) - (_open_ports(first) if first else set())):
            ranks_with[", ".join(unread)] += run.nccl_hosts[run.nccl_host(rank)]
    for ports, ranks in ranks_with.items():
        yield check.unverified(
            f"On {name_hosts(run.hosts_of(ranks))}, the pod of {name_ranks(ranks)} has {ports}, which the "
            "node's first pod lacks. The rdma checks read only that pod's ports",
            "Run preflight --only rdma in that pod alone",
            hosts=run.hosts_of(ranks),
        )


def _open_ports(pod: RdmaHost) -> set[str]:
    return set() if pod.is_closed_to_job else {port.name for port in pod.selected}
