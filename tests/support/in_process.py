"""Runs real surveys and probes in the test's own process, with a folder and variables for each host."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

from preflight.checks.core import Cluster, Here, ProbeError
from preflight.checks.core.evidence import Evidence
from preflight.checks.core.judging import judge_all
from preflight.checks.core.probe import PROBES
from preflight.model.config import Config, General
from preflight.model.policy import apply_policy
from preflight.model.request import Request
from preflight.runner.control.messages import Reply, encode, read_reply
from tests.support.judging import members


def as_sent(answer):
    """An answer or an error, as it reaches rank 0."""
    reply = Reply(error=answer) if isinstance(answer, ProbeError) else Reply(answer=answer)
    return read_reply(encode(reply).encode())


@dataclass
class InProcess:
    """A transport. A relative path means another folder on each host that has a working folder."""

    ranks: list = field(default_factory=lambda: members(1))
    cwd: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    time_left: float = 300
    # The requests of each exchange, by host.
    sent: list = field(default_factory=list)
    scratch: list = field(default_factory=list)

    def exchange(self, step, requests):
        self.sent.append({self.ranks[rank].host: request for rank, request in requests.items()})
        return {rank: as_sent(self.answer(self.ranks[rank], request)) for rank, request in requests.items()}

    def answer(self, member, request):
        here = Here(
            rank=member.rank,
            local_rank=member.local_rank,
            host=member.host,
            on_gpu=request.on_gpu,
            group_rank=None,
            open_store=None,
            remove_at_exit=self.scratch.append,
        )
        with ExitStack() as stack:
            # It empties and refills the environment, which can crash a `getenv` in another survey's thread.
            if member.host in self.env:
                stack.enter_context(mock.patch.dict(os.environ, self.env[member.host]))
            if member.host in self.cwd:
                stack.callback(os.chdir, os.getcwd())  # noqa: PTH109
                os.chdir(self.cwd[member.host])
            return PROBES[request.probe].answer(here, request.arguments)

    def is_alive(self, rank):
        return True

    def seconds_left(self):
        return self.time_left

    def run(self, *checks, request=None, **settings):
        """Returns the findings, after the policy, and the measurements. `settings` are the first check's."""
        evidence = Evidence(
            request=request or Request(device="cpu"),
            world_size=len(self.ranks),
            members={member.rank: member for member in self.ranks},
        )
        config = Config(
            general=General(only=tuple(check.id for check in checks)),
            checks={checks[0].id: checks[0].Settings.model_validate(settings)},
        )
        cluster = Cluster(evidence, config, self)
        try:
            for check in checks:
                for survey in (*check.needs, *check.uses):
                    cluster.take(survey)
        finally:
            for folder in self.scratch:
                shutil.rmtree(folder, ignore_errors=True)
        findings, measurements = judge_all(checks, cluster)
        return apply_policy(findings, config), measurements


def said(findings):
    """Each finding's status and hosts."""
    return [(finding.status.value, *finding.hosts) for finding in findings]
