"""Fault drills on real hosts in namespaces, with faults and victims drawn from a seed. Needs root.

Each run is the whole default gate with a `--path`, with one rank on each of 3 to 8 hosts. The seed also
says whether torchrun starts the ranks. It always does in the drills that take the store away. In every
second fault drill, 40 other processes compete for the cores once the benchmarks have begun.
"""

import argparse
import random
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from tests.support.hosts import Hosts

KINDS = (
    *("slow_nic", "slow_link", "cut_link", "cpu_quota", "slow_disk", "freeze", "kill"),
    *("late_slow", "one_way", "loss", "flap", "firewall", "same_name"),
)
STORE_FAULTS = ("kill", "freeze_all", "cut_off")
TIMED = ("network.", "compute.", "storage.", "host.startup")
MBIT = 400
LIMIT = 330


@dataclass
class Drill:
    hosts: Hosts
    rng: random.Random
    faults: list = field(default_factory=list)
    bad_hosts: set = field(default_factory=set)
    bad_links: set = field(default_factory=set)
    taken: set = field(default_factory=set)

    def plant(self, kind):
        # Whatever takes node0 away takes the store with it, which is drilled apart.
        first = 1 if kind in ("cut_link", "freeze", "kill", "same_name") else 0
        free = [host for host in range(first, self.hosts.count) if host not in self.taken]
        victims = self.rng.sample(free, 2 if kind in ("slow_link", "cut_link", "same_name") else 1)
        self.taken.update(victims)
        rate = round(self.hosts.mbit * self.rng.uniform(0.08, 0.25))
        strength = {
            **dict.fromkeys(("slow_nic", "slow_link", "one_way"), rate),
            "cpu_quota": self.rng.randint(15, 25),
            "slow_disk": self.rng.randint(10, 30),
            "late_slow": self.rng.randint(3, 20),
            "loss": self.rng.randint(3, 8),
        }.get(kind)
        names = [f"node{host}" for host in victims]
        self.faults.append(":".join(map(str, filter(None, [kind, *names, strength]))))
        if kind in ("freeze", "kill"):
            self.hosts.strike(victims[0], kind, self.rng.uniform(0.5, 8))
        else:
            method = getattr(self.hosts, "slow_cpu" if kind == "cpu_quota" else kind)
            method(*victims, *([strength] if strength else []))
        if kind == "same_name":
            # The host that took the name is slow too, and must be told from the one that owns it.
            self.hosts.slow_nic(victims[0], rate)
            self.bad_hosts.add(f"{names[1]}@rank{victims[0]}")
        elif len(names) == 2:
            self.bad_links.add(frozenset(names))
        else:
            self.bad_hosts.update(names)

    def run(self, only):
        launch = self.rng.choice([self.hosts.gate, self.hosts.tasks])
        return launch("--path", self.hosts.scratch, *([f"--only={only}"] if only else []), limit=LIMIT)


def fault_drill(seed, options):
    rng = random.Random(seed)
    number = seed // 2 % (len(options.kinds) + 1)
    kinds = options.kinds[number : number + 1] or rng.choices(options.kinds, k=2)
    with Hosts(
        rng.randint(5 if kinds[1:] else 3, max(options.max_hosts, 5 * len(kinds[1:]))), options.mbit
    ) as hosts:
        drill = Drill(hosts, rng)
        for kind in kinds:
            drill.plant(kind)
        if seed % 2:
            hosts.busy(processes=options.burners, apart=options.apart)
            drill.faults.append("busy")
        result = drill.run(options.only)
    culprits = result.report["culprits"] if result.report else {"hosts": [], "links": []}
    named, links = set(culprits["hosts"]), set(map(frozenset, culprits["links"]))
    exact = (named, links) == (drill.bad_hosts, drill.bad_links)
    wrongly = bool(named - drill.bad_hosts or links - drill.bad_links)
    print(f"seed {seed}: {hosts.count} hosts, {' '.join(drill.faults)}: {culprits} in {result.seconds:.0f} s")
    if not exact:
        print(result.logs[0].partition("Measurements")[0])
    return Counter(
        drills=1, exact=exact, blamed_a_healthy_host=wrongly, left_processes=bool(result.leftovers)
    )


def store_drill(seed, options):
    rng = random.Random(seed)
    how = STORE_FAULTS[seed % len(STORE_FAULTS)]
    with Hosts(rng.randint(3, 5), options.mbit) as hosts:
        hosts.strike(0, how, rng.uniform(0.5, 8))
        result = hosts.gate(limit=LIMIT)
    ended = all(code not in (0, None) for code in result.codes[1:])
    print(f"seed {seed}: {hosts.count} hosts, {how} of node0: exits {result.codes} in {result.seconds:.0f} s")
    return Counter(store_drills=1, others_exited_non_zero=ended)


def healthy_run(seed, options, busy=False):
    with Hosts(3 + seed % (options.max_hosts - 2), options.mbit) as hosts:
        if busy:
            hosts.busy(processes=options.burners, apart=options.apart)
        result = Drill(hosts, random.Random(seed)).run(options.only)
    problems = result.problems()
    doubts = [finding for finding in result.findings(None, "unverified") if finding["id"].startswith(TIMED)]
    said = [f"{finding['status']}: {finding['message']}" for finding in (*problems, *doubts)]
    print(f"seed {seed}: {hosts.count} healthy hosts{', busy' * busy}: {said} in {result.seconds:.0f} s")
    return Counter(
        {"busy_healthy_runs" if busy else "healthy_runs": 1},
        with_a_fail=any(problem["status"] == "fail" for problem in problems),
        with_a_culprit=any(result.report["culprits"].values()),
        too_noisy_to_say=bool(doubts),
        timing_warnings=sum(p["status"] == "warn" and p["id"].startswith(TIMED) for p in problems),
        other_problems=sum(not problem["id"].startswith(TIMED) for problem in problems),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, runs in (("faults", 56), ("store", 6), ("healthy", 30), ("busy", 30)):
        parser.add_argument(f"--{name}", type=int, default=runs, help=f"how many runs (default: {runs})")
    parser.add_argument("--seed", type=int, default=0, help="the first run's seed")
    parser.add_argument("--mbit", type=int, default=MBIT, help=f"a healthy link's rate (default: {MBIT})")
    parser.add_argument("--max-hosts", type=int, default=8, help="the most hosts in a run (default: 8)")
    parser.add_argument("--burners", type=int, default=40, help="processes in a busy run (default: 40)")
    parser.add_argument("--apart", action="store_true", help="give each of them as much CPU as a whole host")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="the faults to draw")
    parser.add_argument("--only", help="the gate's --only, for shorter runs")
    options = parser.parse_args()
    for one_run, runs in (
        (fault_drill, options.faults),
        (store_drill, options.store),
        (healthy_run, options.healthy),
        (partial(healthy_run, busy=True), options.busy),
    ):
        totals = Counter()
        for seed in range(options.seed, options.seed + runs):
            totals.update(one_run(seed, options))
        if totals:
            print(", ".join(f"{name.replace('_', ' ')}: {int(n)}" for name, n in totals.items()), flush=True)


if __name__ == "__main__":
    main()
