"""Counts what the default run does in sequence on hosts of 8 GPUs, and models how long that takes.

The counts are real: the gate's own scheduling runs against simulated ranks. The seconds are a model, made
of published costs for CUDA and NCCL and of guesses for the rest.
"""

import argparse
import gc
import tempfile
from dataclasses import dataclass

from tabulate import tabulate

from tests.support.full_simulation import FullSimulation, communicator_setups, cuda_starts, h100_host

GPUS = 8
# A communicator of many thousands of ranks, from NVIDIA/nccl#1156 and arXiv 2510.20171.
LARGE_SETUPS = ((4096, 150), (96_000, 265))

# Guesses, in seconds: importing torch and joining; any exchange with the ranks; and each probe's own work.
START_UP, EXCHANGE = 5, 0.05
WORK = {
    "find_device": 1,
    "seeded_computation": 1,
    "copy_within": 0.15,
    "copy_from_host": 0.15,
    "run_endpoints": 1,
    "release_gpu": 0.5,
    "run_nccl_test": 0.5,
}


@dataclass(frozen=True)
class Costs:
    """Seconds, from NCCL's logging guide, "Init timings" lines in public logs and rapidsai/dask-cuda#198."""

    # For each GPU of a host, since they start one after another. Published only as "over 1".
    context: float
    two_ranks: float
    sixteen_ranks: float
    # Nothing is published between 16 and 4,096 ranks. Either the cost jumps there, or it grows evenly.
    grows_evenly: bool = False

    def setup(self, ranks):
        (large, large_cost), (huge, huge_cost) = LARGE_SETUPS
        if ranks >= large:
            return large_cost + (huge_cost - large_cost) * (ranks - large) / (huge - large)
        if ranks > 16 and self.grows_evenly:
            return self.sixteen_ranks + (large_cost - self.sixteen_ranks) * (ranks - 16) / (large - 16)
        return self.two_ranks if ranks == 2 else self.sixteen_ranks


COSTS = {
    "lowest": Costs(1, 0.4, 1.5),
    "middle": Costs(1.25, 1.7, 2.65),
    "highest": Costs(1.5, 3, 3.8),
    "middle, even growth": Costs(1.25, 1.7, 2.65, grows_evenly=True),
}


def work_of(step):
    if sweep := step.arguments.get("sweep"):
        # Each window is timed for half its length, and the smaller sizes take about one more.
        return sweep["window"] * (sweep["windows"] / 2 + 1)
    stated = {"matmul_rate": "window", "observe_under_load": "seconds"}.get(step.probe)
    return step.arguments[stated] if stated else WORK.get(step.probe, 0)


def modelled_seconds(steps, costs):
    starts = cuda_starts(steps) + sum(step.probe == "run_nccl_test" for step in steps)
    setups = sum(map(costs.setup, communicator_setups(steps)))
    waited_for, beside = (
        sum(EXCHANGE + work_of(step) for step in steps if step.in_background == background)
        for background in (False, True)
    )
    # What is sent in the background runs on a host's first rank, while the other GPUs make their contexts.
    hidden = min(beside, (GPUS - 1) * costs.context)
    return START_UP + starts * GPUS * costs.context + setups + waited_for + beside - hidden


def quiet_run(hosts, **options):
    # Without noise, which would add second looks.
    simulation = FullSimulation(hosts, noise=0, spread=0, stalls=0)
    return simulation, simulation.run(**options)


def row(hosts, **degrees):
    simulation, report = quiet_run(hosts, **degrees)
    without_nccl_tests, _ = quiet_run(hosts, skip=("network.nccl_tests",), **degrees)
    steps = simulation.steps
    pairs = sum(len(step.ranks) // 2 for step in steps if step.group_size == 2 and "sweep" in step.arguments)
    covered = [f"{one.value:.1%}" for one in report.measurements if one.name == "pairs_covered"]
    return [
        f"{hosts:,}",
        " ".join(f"{name}={degree}" for name, degree in degrees.items()),
        cuda_starts(steps),
        len(communicator_setups(steps)),
        len(steps),
        pairs,
        *(covered or [""]),
        *(round(modelled_seconds(steps, costs), 1) for costs in COSTS.values()),
        round(modelled_seconds(without_nccl_tests.steps, COSTS["middle"]), 1),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 4, 64, 2048])
    gc.disable()
    rows = []
    with tempfile.TemporaryDirectory() as folder, h100_host(folder):
        for hosts in parser.parse_args().hosts:
            rows += [row(hosts), row(hosts, tp=4, pp=2)]
    counts = [
        "hosts",
        "layout",
        "CUDA starts\nper rank",
        "set-ups",
        "steps",
        "pair\nreadings",
        "pairs\ncovered",
    ]
    print(tabulate(rows, [*counts, *(f"seconds:\n{name}" for name in (*COSTS, "middle, no nccl-tests"))]))
    print("Targets: one CUDA start, 6 set-ups (8 with TP and PP), and 45 s up to 64 hosts.")
    print("nccl-tests counts as a set-up, and its own start of CUDA is in the seconds.")


if __name__ == "__main__":
    main()
