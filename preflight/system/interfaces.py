"""Lists the network interfaces, and finds those that NCCL and gloo would pick. Nothing is sent."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import psutil

from preflight.system.nccl_config import NameList

# By the names that Docker, libvirt, Podman, Kubernetes' network plugins and BMCs give them.
_HOST_ONLY = re.compile(r"docker|br-[0-9a-f]{12}|veth|virbr|podman|cni|cali|lxc|lxd|kube-|nodelocaldns|idrac")
# Where no variable says otherwise, NCCL takes the first of these lists that matches an interface.
_NCCL_PREFERENCE = ("ib", "^docker,lo", "docker", "lo")
_FAMILIES = {"AF_INET": (socket.AF_INET,), "AF_INET6": (socket.AF_INET6,)}


@dataclass(frozen=True)
class Interface:
    name: str
    address: str
    mtu: int = 1500
    up: bool = True

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.address)

    @property
    def looks_host_only(self) -> bool:
        bmc_link = self.address.startswith("169.254.")
        return self.is_loopback or bmc_link or _HOST_ONLY.match(self.name) is not None


def _parse(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed


@lru_cache(maxsize=2**15)
def is_loopback(address: str) -> bool:
    return _parse(address).is_loopback


def read_interfaces(family: str | None = None) -> list[Interface]:
    """Returns one entry per address, in the kernel's order: all IPv4, then all IPv6."""
    addresses, stats, found = psutil.net_if_addrs(), {}, []
    # Sandboxes refuse some of the requests behind this.
    with contextlib.suppress(OSError):
        stats = psutil.net_if_stats()
    for wanted in _FAMILIES.get(family or "", (socket.AF_INET, socket.AF_INET6)):
        for name, entries in addresses.items():
            # An alias, such as eth0:1, has the state of its interface.
            state = stats.get(name) or stats.get(name.partition(":")[0])
            mtu, up = (state.mtu, state.isup) if state else (0, True)
            found += [Interface(name, entry.address, mtu, up) for entry in entries if entry.family == wanted]
    return found


def nccl_choice(interfaces: Sequence[Interface], wanted: str | None) -> Interface | None:
    """Returns the interface on which NCCL would meet its peers, given the value of NCCL_SOCKET_IFNAME."""
    # Recent versions pass over an interface that is not running.
    running = [interface for interface in interfaces if interface.up and interface.address != "::1"]
    for names in map(NameList.parse, (wanted,) if wanted else _NCCL_PREFERENCE):
        if chosen := next((interface for interface in running if names.selects(interface.name)), None):
            return chosen
    return None


def own_address(hostname: str) -> str | None:
    """Returns the first address of `hostname` that this host can bind, which is how gloo picks its own."""
    try:
        candidates = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as trial:
                trial.bind(address)
        except OSError:
            continue
        return str(_parse(str(address[0])))
    return None


def holder_of(address: str, interfaces: Sequence[Interface]) -> Interface | None:
    return next((interface for interface in interfaces if _parse(interface.address) == _parse(address)), None)
