"""Runs the surveys: first the inspections, all at once, and then the others, most valuable first."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from preflight.checks.common.devices import devices
from preflight.checks.compute.corruption import seeded_results
from preflight.checks.core import Check, Cluster, Run, Stage, Survey
from preflight.checks.core.judging import judge_all
from preflight.checks.gpu.inventory import inventory
from preflight.checks.gpu.xid import kernel_logs
from preflight.checks.registry import CHECKS, SURVEYS_FOR_RULES
from preflight.model.config import Config
from preflight.model.policy import apply_policy
from preflight.system.timeouts import in_background
from preflight.verdict import spares

logger = logging.getLogger(__name__)

# A deadline cuts the end of the run, so what finds a job that would crash, train wrongly or crawl comes
# first. The checks of compute take a second, so they go before the communicators, which can take minutes.
FIRST = (
    *("storage.shared", "compute.corruption", "compute.straggler"),
    *("network.pairs", "network.nccl_log", "network.all_reduce", "network.nccl_log_of_groups"),
)
# nccl-tests only confirms another check, and ends the workers to have the GPUs to itself. It takes the
# RDMA transfers along, and the ports' counters are read after those.
LAST = ("network.nccl_tests", "rdma.transfers", "rdma.counters")


def surveys_of(checks: Sequence[type[Check]], config: Config) -> list[Survey[Any]]:
    enabled = (check for check in checks if check.essential or config.enables(check.id))
    wanted = [survey for check in enabled for survey in (*check.needs, *check.uses)]
    return list(dict.fromkeys([devices, *wanted, *SURVEYS_FOR_RULES]))


def run_stages(cluster: Cluster, checks: Sequence[type[Check]], starting: Callable[[str], None]) -> None:
    """Runs every survey that the enabled checks need. `starting` is told what is about to happen."""
    surveys = surveys_of(checks, cluster.config)
    starting("inspecting the hosts")
    with _timing(cluster, devices.name):
        cluster.take(devices)
    with _timing(cluster, "inspections"):
        _inspect(cluster, surveys)

    def take_in_turn(some: list[Survey[Any]]) -> None:
        for survey in some:
            starting(f"measuring {survey.name}")
            with _timing(cluster, survey.name):
                cluster.take(survey)

    rest = sorted((survey for survey in surveys if survey.stage is not Stage.INSPECT), key=_priority)
    if cluster.request.train_nodes:
        # Any benchmark may rule a host out, and the collectives run on the hosts that are chosen.
        take_in_turn([survey for survey in rest if survey.stage is Stage.BENCHMARK])
        _choose_hosts(Run(cluster.evidence, cluster.config), checks)
        rest = [survey for survey in rest if survey.stage is not Stage.BENCHMARK]
    take_in_turn(rest)


def _inspect(cluster: Cluster, surveys: Sequence[Survey[Any]]) -> None:
    """Runs the inspections at once, since they time nothing. Each rank still runs one probe at a time.

    A host's GPUs make their CUDA contexts one after another, which takes far longer than the inspections.
    So the first computation, which is not timed either, starts beside them.
    """
    starts_cuda = cluster.on_gpu and seeded_results in surveys
    # These must find the GPUs unused, and must not wait behind one that hangs.
    for survey in (inventory, kernel_logs) if starts_cuda else ():
        if survey in surveys:
            cluster.take(survey)
    threads = {s: in_background(partial(cluster.take, s)) for s in surveys if s.stage is Stage.INSPECT}
    if starts_cuda:
        # So may a site's own checks.
        for survey in threads.keys() - surveys_of(CHECKS, cluster.config):
            threads[survey].join()
        cluster.take(seeded_results)
    for thread in threads.values():
        thread.join()


def _priority(survey: Survey[Any]) -> tuple[int, Stage]:
    order = (*FIRST, None, *LAST)
    return order.index(survey.name if survey.name in order else None), survey.stage


@contextmanager
def _timing(cluster: Cluster, name: str) -> Iterator[None]:
    logger.debug("%s: starting", name)
    began = time.monotonic()
    yield
    cluster.evidence.durations[name] = seconds = round(time.monotonic() - began, 3)
    logger.debug("%s: took %.2f s", name, seconds)


def _choose_hosts(so_far: Run, checks: Sequence[type[Check]]) -> None:
    findings = apply_policy(judge_all(checks, so_far)[0], so_far.config)
    so_far.evidence.train_hosts = spares.choose(findings, so_far) or None
