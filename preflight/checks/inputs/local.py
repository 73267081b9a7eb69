"""Runs the checks of a job's inputs in this process, for `lint --probe-host`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from pydantic_core import to_json

from preflight.checks.core import Cluster, Here
from preflight.checks.core.cluster import ProbeRequest
from preflight.checks.core.evidence import Evidence
from preflight.checks.core.judging import judge_all
from preflight.checks.core.probe import PROBES
from preflight.checks.inputs import CHECKS
from preflight.model.config import Config
from preflight.model.finding import Finding, Status
from preflight.model.job import Job
from preflight.model.request import Member, Request


def _unavailable(_: object) -> NoReturn:
    raise NotImplementedError("lint neither writes files nor forms process groups")


class _ThisProcess:
    """A transport with one rank. These probes bound their own waits, so they need no worker to be killed."""

    def __init__(self, host: str) -> None:
        self._here = Here(
            rank=0,
            local_rank=0,
            host=host,
            on_gpu=False,
            group_rank=None,
            open_store=_unavailable,
            remove_at_exit=_unavailable,
        )

    def exchange(self, step: str, requests: Mapping[int, ProbeRequest]) -> Mapping[int, bytes]:
        return {
            rank: to_json(PROBES[each.probe].answer(self._here, each.arguments))
            for rank, each in requests.items()
        }

    def is_alive(self, rank: int) -> bool:
        return True

    def seconds_left(self) -> float:
        return float("inf")


def check_inputs(job: Job, config: Config, host: str) -> list[Finding]:
    """Returns the findings, before the policy, of the checks that apply. The job must have its `live`."""
    evidence = Evidence(request=Request(job=job), world_size=1, members={0: Member(rank=0, host=host)})
    findings, _ = judge_all(CHECKS, Cluster(evidence, config, _ThisProcess(host)))
    return [
        replace(finding, file=finding.file or job.file)
        for finding in findings
        if finding.status is not Status.SKIP
    ]
