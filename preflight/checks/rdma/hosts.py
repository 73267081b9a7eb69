"""Reads each host's RDMA ports, and what decides whether NCCL can use them."""

from dataclasses import dataclass, field
from functools import cached_property

from preflight.checks.core import Here, host_survey
from preflight.system import pci, rdma
from preflight.system.nccl_config import NameList, Setting, read_settings
from preflight.system.rdma import Port

_SETTINGS = ("IB_HCA", "IB_DISABLE", "IB_GID_INDEX", "NET", "NET_PLUGIN", "NET_GDR_LEVEL", "DMABUF_ENABLE")


@dataclass(frozen=True, kw_only=True)
class RdmaHost:
    ports: tuple[Port, ...] = ()
    # The NCCL settings that affect the ports, by name without "NCCL_".
    settings: dict[str, Setting] = field(default_factory=dict)
    # By device: its PCIe link, and the best that the slot allows.
    links: dict[str, tuple[pci.Link, pci.Link]] = field(default_factory=dict)
    counters: dict[str, dict[str, int]] = field(default_factory=dict)
    lockable_memory: int | None = None
    has_device_files: bool = False
    has_verbs_library: bool = False
    has_peer_memory: bool = False
    has_verbs_devices: bool = False
    # By device. Those that share one share its link to host memory.
    root_ports: dict[str, str] = field(default_factory=dict)

    @cached_property
    def wanted(self) -> NameList:
        return NameList.parse(self.settings["IB_HCA"].value if "IB_HCA" in self.settings else "")

    @cached_property
    def usable(self) -> list[Port]:
        """The ports that NCCL could use."""
        return [port for port in self.ports if port.layer != "Unknown" and not port.withheld]

    @property
    def active(self) -> list[Port]:
        return [port for port in self.usable if port.active]

    @cached_property
    def selected(self) -> list[Port]:
        """The ports that NCCL would try. EFA goes through a plugin, which ignores NCCL_IB_HCA."""
        return [p for p in self.usable if p.layer == "EFA" or self.wanted.selects(p.device, p.number)]

    def number(self, setting: str) -> int | None:
        return self.settings[setting].number if setting in self.settings else None

    @property
    def forced_sockets(self) -> Setting | None:
        """The setting that keeps NCCL off these ports, if one does."""
        if "NET" in self.settings and self.settings["NET"].value.lower() == "socket":
            return self.settings["NET"]
        through_plugin = any(port.layer == "EFA" for port in self.ports)
        return self.settings["IB_DISABLE"] if self.number("IB_DISABLE") and not through_plugin else None

    @property
    def why_unusable(self) -> str | None:
        """Why NCCL cannot use RDMA on this host, whatever the state of its ports."""
        if setting := self.forced_sockets:
            return f"{setting} puts NCCL on TCP sockets"
        if not self.has_device_files:
            return "there is no /dev/infiniband"
        # EFA's plugin may bring a libibverbs of its own.
        if not self.has_verbs_library and not any(port.layer == "EFA" for port in self.ports):
            return "libibverbs cannot be loaded"
        return None

    @property
    def is_closed_to_job(self) -> bool:
        """Whether it is the job's settings or container that keep it off RDMA, and not the host's driver."""
        return bool(self.forced_sockets or (self.has_verbs_devices and self.why_unusable))


@host_survey("rdma.hosts")
def rdma_hosts(here: Here) -> RdmaHost:
    return read_host()


def read_host() -> RdmaHost:
    if not (ports := rdma.read_ports()):
        return RdmaHost()
    settings = read_settings()
    library = settings.get("NCCL_IBVERBS_LIB")
    addresses = {port.device: port.pci_address for port in ports if port.pci_address}
    links = {device: (pci.current_link(at), pci.attainable_link(at)) for device, at in addresses.items()}
    return RdmaHost(
        ports=tuple(ports),
        settings={name: found.redacted() for name in _SETTINGS if (found := settings.get(f"NCCL_{name}"))},
        links={device: (now, best) for device, (now, best) in links.items() if now and best},
        counters=rdma.read_counters(),
        lockable_memory=rdma.lockable_memory(),
        has_device_files=rdma.has_device_files(),
        has_verbs_library=rdma.has_verbs_library(library.value if library else None),
        has_peer_memory=rdma.has_peer_memory(),
        has_verbs_devices=rdma.has_verbs_devices(),
        root_ports={device: place.root_port for device, at in addresses.items() if (place := pci.place(at))},
    )
