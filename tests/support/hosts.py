"""Real hosts on one machine: each has a network namespace, a hostname, cgroups and shaped links.

Needs root, iproute2 and nftables. Nothing in it has a route out of its own bridges.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.support.cgroups import Cgroup
from tests.support.gate import TORCHRUN, Result, kill_all, read_report

needs_hosts = pytest.mark.needs("root", "ip", "tc", "nft", "unshare", "nsenter")


# Once its input ends, it computes and sleeps in bursts until it is killed.
BURNER = """
import random, sys, time
sys.stdin.read()
for _ in range(400):
    until = time.monotonic() + random.uniform(0.1, 1.5)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0, 1.5))
"""


def _run(*words, script=None):
    subprocess.run(list(map(str, words)), input=script, text=True, check=True, capture_output=True)


class Hosts:
    """node0, node1 and so on. Each rail is a bridge of its own, reached through eth0, eth1 and so on."""

    def __init__(self, count, mbit=1000, rails=1):
        self.count, self.mbit, self.rails = count, mbit, rails
        self.names = [f"node{n}" for n in range(count)]
        self._tag = f"pf{uuid4().hex[:6]}"
        self._prefix = [[] for _ in range(count)]
        self._strikes = {}
        # What to do, each once its host has sent so many megabytes.
        self._triggers = []
        self._helpers = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        with self._cleanup as cleanup:
            self.scratch = Path(tempfile.mkdtemp(prefix="hosts-"))
            cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self._cgroups = [cleanup.enter_context(Cgroup(self.namespace(n))) for n in range(self.count)]
            for name in ("switch", *range(self.count)):
                _run("ip", "netns", "add", self.namespace(name))
                cleanup.callback(_run, "ip", "netns", "delete", self.namespace(name))
            cleanup.callback(self.kill_everything)
            cleanup.callback(self._stop_helpers)
            self._wire()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def namespace(self, host):
        return f"{self._tag}-{host}"

    def address(self, host, rail=0):
        return f"10.88.{rail}.{host + 1}"

    def _wire(self):
        # The store looks its clients up by their IPv6 form, and there is no DNS to wait for.
        known = [f"{form}{self.address(n)} node{n}" for n in range(self.count) for form in ("", "::ffff:")]
        (self.scratch / "hosts").write_text("\n".join(["127.0.0.1 localhost", *known, ""]))
        (self.scratch / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        switch = [f"link add rail{rail} up type bridge" for rail in range(self.rails)]
        for host in range(self.count):
            for rail in range(self.rails):
                port = f"port{host}r{rail}"
                switch.append(f"link add {port} type veth peer name eth{rail} netns {self.namespace(host)}")
                switch.append(f"link set {port} master rail{rail} up")
        _run("ip", "-n", self.namespace("switch"), "-batch", "-", script="\n".join(switch))
        for host in range(self.count):
            lines = ["link set lo up"]
            for rail in range(self.rails):
                lines += [
                    f"address add {self.address(host, rail)}/24 dev eth{rail}",
                    f"link set eth{rail} up",
                ]
                self._shape(host, rail, "add", self.mbit)
            _run("ip", "-n", self.namespace(host), "-batch", "-", script="\n".join(lines))

    def _shape(self, host, rail, verb, mbit):
        for namespace, device in ((host, f"eth{rail}"), ("switch", f"port{host}r{rail}")):
            root = [f"qdisc add dev {device} root handle 1: htb default 1"] if verb == "add" else []
            script = "\n".join([*root, _htb_class(verb, device, 1, mbit)])
            _run("tc", "-n", self.namespace(namespace), "-batch", "-", script=script)

    def slow_nic(self, host, mbit=100, rail=0):
        self._shape(host, rail, "change", mbit)

    def slow_link(self, one, other, mbit=100):
        for host, peer in ((one, other), (other, one)):
            _run(
                "tc",
                "-n",
                self.namespace(host),
                "-batch",
                "-",
                script=_htb_class("add", "eth0", peer + 2, mbit),
            )
            self._filter(host, "output", f'ip daddr {self.address(peer)} meta priority set "1:{peer + 2}"')

    def cut_link(self, one, other):
        for host, peer in ((one, other), (other, one)):
            self._filter(host, "input", f"ip saddr {self.address(peer)} drop")

    def one_way(self, host, mbit=100):
        """Slows what the host sends, and not what it receives."""
        _run("tc", "-n", self.namespace(host), "-batch", "-", script=_htb_class("change", "eth0", 1, mbit))

    def late_slow(self, host, megabytes=20):
        """Cuts the host's link to a tenth once it has sent this much."""
        self._triggers.append((host, megabytes, lambda: self.slow_nic(host, self.mbit // 10)))

    def loss(self, host, percent=5):
        """Drops this share of the packets that reach the host."""
        self._filter(host, "input", f"iifname eth0 numgen random mod 1000 < {round(10 * percent)} drop")

    def flap(self, host, down=0.1, up=0.9):
        """Once the host has started to send, takes its switch port down and up again and again."""
        port = f"ip -n {self.namespace('switch')} link set port{host}r0"
        script = f"read go; for _ in $(seq 300); do {port} down; sleep {down}; {port} up; sleep {up}; done"
        self._start_later(host, ["sh", "-c", script])

    def firewall(self, host, hook="input"):
        """Lets the host accept, or with `output` make, connections only on the stores' ports."""
        device = "iifname" if hook == "input" else "oifname"
        self._filter(host, hook, f"{device} eth0 tcp dport >= 32768 tcp flags & (syn|ack) == syn drop")

    def same_name(self, host, other):
        self._prefix[host] += ["sh", "-c", 'hostname "$0"; exec "$@"', f"node{other}"]
        for each in range(self.count):
            self.setenv(each, GLOO_SOCKET_IFNAME="eth0")

    def busy(self, host=1, processes=40, apart=False):
        """Once the host has started to send, burns all hosts' cores in bursts.

        Linux shares the cores among sessions and cgroups first. So the burners together get as much as one
        host does, unless they are `apart`, each in a session of its own.
        """
        for _ in range(processes):
            self._start_later(host, [sys.executable, "-S", "-c", BURNER], apart)

    def _start_later(self, host, command, own_session=True):
        """Starts a helper that waits for the end of its input, which comes with the first benchmark."""
        helper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=own_session)
        self._helpers.append(helper)
        self._triggers.append((host, 1, helper.stdin.close))

    def _stop_helpers(self):
        while self._helpers:
            helper = self._helpers.pop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(helper.pid, signal.SIGKILL)
            helper.kill()
            helper.stdin.close()
            helper.wait()

    @property
    def all_triggered(self):
        """Whether every fault that waits for traffic has begun."""
        return not self._triggers

    def _filter(self, host, hook, rule):
        table = f"table ip faults {{ chain {hook} {{ type filter hook {hook} priority 0; {rule}; }}; }}"
        _run("ip", "netns", "exec", self.namespace(host), "nft", "-f", "-", script=table)

    def slow_cpu(self, host, percent=15):
        self._cgroups[host].limit_cpu(percent)

    def slow_disk(self, host, megabytes=20):
        """For the disk that holds `scratch`."""
        self._cgroups[host].limit_disk(self.scratch.stat().st_dev, megabytes * 10**6)

    def one_core(self, host):
        self._prefix[host] += ["taskset", "-c", str(min(os.sched_getaffinity(0)))]

    def setenv(self, host, **variables):
        self._prefix[host] += ["env", *(f"{name}={value}" for name, value in variables.items())]

    def strike(self, host, how, megabytes=1):
        """Once the host has sent this much: freeze its ranks, kill it, or signal its torchrun.

        `how` is "freeze", "freeze_all", "kill", "kill_rank", "cut_off" or a signal for torchrun.
        """
        self._strikes[host] = how, megabytes

    def processes(self, host):
        inside = Path("/run/netns", self.namespace(host)).stat().st_ino
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").stat().st_ino == inside:
                    found.append(process)
        return found

    def kill_everything(self):
        for host in range(self.count):
            while kill_all(self.processes(host)):
                time.sleep(0.02)

    def start(self, host, command, log, env=None):
        """Starts a command on a host, with its output in the file `log`."""
        parked = self.scratch / "cgroup"
        parked.mkdir(exist_ok=True)
        setup = [
            *(f"echo $$ > {shlex.quote(str(procs))}" for procs in self._cgroups[host].procs_files),
            f"hostname node{host}",
            *(f"mount --bind {self.scratch}/{name} /etc/{name}" for name in ("hosts", "resolv.conf")),
            # A sysfs of its own shows this host's interfaces, but would hide the cgroups.
            f"mount --rbind /sys/fs/cgroup {parked}",
            "mount -t sysfs sysfs /sys",
            f"mount --rbind {parked} /sys/fs/cgroup",
            'exec "$@"',
        ]
        enter = ["nsenter", f"--net=/run/netns/{self.namespace(host)}", "unshare", "--uts", "--mount"]
        with Path(log).open("wb") as output:
            return subprocess.Popen(
                [*enter, "sh", "-c", " && ".join(setup), "sh", *self._prefix[host], *map(str, command)],
                env={**os.environ, **(env or {})},
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def gate(self, *args, **options):
        return self.torchrun("-m", "preflight", "--json", self.scratch / "report.json", *args, **options)

    def torchrun(self, *args, per_host=1, c10d_on=None, options=(), env=None, limit=200):
        """One torchrun on each host, with static rendezvous unless `c10d_on` names its endpoint's host."""

        def command(host):
            rendezvous = [f"--node-rank={host}", "--master-addr=node0"]
            if c10d_on is not None:
                rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=node{c10d_on}", "--rdzv-id=test"]
            return [
                *TORCHRUN,
                f"--nnodes={self.count}",
                f"--nproc-per-node={per_host}",
                *rendezvous,
                *options,
                *args,
            ]

        return self.run({host: command(host) for host in range(self.count)}, env=env, limit=limit)

    def tasks(self, *args, absent=(), env=None, limit=200):
        """The gate with one task a host and no torchrun, which halves the time that imports take."""
        report = self.scratch / "report.json"
        gate = [TORCHRUN[0], "-m", "preflight", "--json", report, *args]
        shared = [f"WORLD_SIZE={self.count}", "LOCAL_WORLD_SIZE=1", "MASTER_ADDR=node0"]
        commands = {n: ["env", f"RANK={n}", *shared, *gate] for n in range(self.count) if n not in absent}
        return self.run(commands, env=env, limit=limit)

    def run(self, commands, env=None, limit=200):
        """Runs a command on each of these hosts, and waits for those that no strike puts out of action."""
        report = self.scratch / "report.json"
        report.unlink(missing_ok=True)
        logs = {host: self.scratch / f"node{host}.log" for host in commands}
        began, sent_before = time.monotonic(), {}
        started = {host: self.start(host, command, logs[host], env) for host, command in commands.items()}
        stuck = {host for host, (how, _) in self._strikes.items() if str(how).startswith("freeze")}
        while time.monotonic() - began < limit:
            if all(process.poll() is not None for host, process in started.items() if host not in stuck):
                break
            for host in list(self._strikes):
                self._strike_if_due(host, started[host].pid, sent_before)
            sent = {host: _bytes_sent(started[host].pid) for host in {host for host, _, _ in self._triggers}}
            for trigger in [one for one in self._triggers if sent[one[0]] >= one[1] * 10**6]:
                self._triggers.remove(trigger)
                trigger[2]()
            time.sleep(0.02)
        self._stop_helpers()
        seconds, codes = time.monotonic() - began, [process.poll() for process in started.values()]
        ended = [host for host, process in started.items() if process.poll() is not None]
        leftovers = kill_all([process for host in ended for process in self.processes(host)])
        self.kill_everything()
        for process in started.values():
            process.wait()
        texts = [log.read_text(errors="replace") for log in logs.values()]
        return Result(codes, texts, read_report(report), seconds, leftovers)

    def _strike_if_due(self, host, pid, sent_before):
        how, megabytes = self._strikes[host]
        with contextlib.suppress(psutil.Error, OSError):
            launcher = psutil.Process(pid)
            if "python" not in launcher.name() and "pt_" not in launcher.name():
                return
            sent = _bytes_sent(pid)
            under_torchrun = TORCHRUN[-1] in launcher.cmdline()
            ranks = [c for c in launcher.children() if "-u" in c.cmdline()] if under_torchrun else [launcher]
            if ranks and sent - sent_before.setdefault(host, sent) >= megabytes * 10**6:
                del self._strikes[host]
                self._inject(host, how, launcher, ranks)

    def _inject(self, host, how, launcher, ranks):
        if how == "cut_off":
            self._filter(host, "input", "iifname eth0 drop")
            return
        everything = self.processes(host)
        victims, number = {
            "freeze": ([p for rank in ranks for p in (rank, *rank.children(recursive=True))], signal.SIGSTOP),
            "freeze_all": (everything, signal.SIGSTOP),
            "kill": (everything, signal.SIGKILL),
            "kill_rank": (ranks[-1:], signal.SIGKILL),
        }.get(how, ([launcher], how))
        for victim in victims:
            with contextlib.suppress(psutil.Error):
                victim.send_signal(number)


def _bytes_sent(pid):
    """Returns what the process's host has sent through eth0, or 0 before it has entered its namespace."""
    with contextlib.suppress(OSError, StopIteration):
        if Path(f"/proc/{pid}/ns/net").stat().st_ino != Path("/proc/self/ns/net").stat().st_ino:
            rows = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
            return int(next(row for row in rows if "eth0:" in row).split()[9])
    return 0


def _htb_class(verb, device, number, mbit):
    rate = f"rate {mbit}mbit burst 128k cburst 128k quantum 65536"
    return f"class {verb} dev {device} parent 1: classid 1:{number} htb {rate}"
