"""The view of a run's evidence from which checks judge."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeVar

from preflight.checks.core.evidence import Evidence, Gap, NotApplicable, Unmeasured
from preflight.checks.core.survey import Survey
from preflight.model.config import Config
from preflight.model.job import Job
from preflight.model.request import Member, Request
from preflight.model.topic import Topic

T = TypeVar("T")
TopicT = TypeVar("TopicT", bound=Topic)


class Run:
    """Gives checks the evidence: `run[survey]` is that survey's result."""

    def __init__(self, evidence: Evidence, config: Config, memo: dict[object, Any] | None = None) -> None:
        self.evidence = evidence
        self.config = config
        # What `memoize_per_run` has derived from this evidence.
        self.memo = memo or {}
        self._decoded: dict[str, Any] = {}
        # The surveys that were asked for, but that nothing had run.
        self.never_taken: list[Survey[Any]] = []

    @property
    def request(self) -> Request:
        return self.evidence.request

    @property
    def job(self) -> Job:
        return self.evidence.request.job

    @property
    def on_gpu(self) -> bool:
        return self.evidence.on_gpu

    @property
    def members(self) -> dict[int, Member]:
        """Every rank that joined."""
        return self.evidence.members

    @cached_property
    def hosts(self) -> dict[str, list[int]]:
        """The ranks that joined on each host, in rank order."""
        ranks = defaultdict(list)
        for rank in sorted(self.members):
            ranks[self.members[rank].host].append(rank)
        return dict(ranks)

    def nccl_host(self, rank: int) -> str:
        """Returns a key that is equal for ranks that NCCL takes to be on one host. It is not for display.

        Two pods of one node are two hosts to NCCL, which sends between them over the network.
        """
        member = self.evidence.members[rank]
        return (self.evidence.on_gpu and member.nccl_host) or member.host

    @property
    def nccl_hosts(self) -> dict[str, list[int]]:
        """The ranks that joined, grouped by `nccl_host`, in rank order."""
        # Not cached until the first survey has found out whether there are GPUs.
        return self._ranks_by_nccl_host if self.on_gpu else self.hosts

    @cached_property
    def _ranks_by_nccl_host(self) -> dict[str, list[int]]:
        ranks = defaultdict(list)
        for rank in sorted(self.members):
            ranks[self.nccl_host(rank)].append(rank)
        return dict(ranks)

    @property
    def training_ranks(self) -> list[int]:
        """The ranks that joined and will train, in the order in which training numbers them."""
        chosen = self.evidence.train_hosts
        return sorted(self.members) if chosen is None else [r for host in chosen for r in self.hosts[host]]

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        members = self.members
        return list({members[rank].host: None for rank in ranks})

    def configured(self, topic: type[TopicT]) -> TopicT:
        """Returns a check with its settings, for a survey that depends on them."""
        return self.config.make(topic)

    def __getitem__(self, survey: Survey[T]) -> T:
        """Returns the survey's result. Hosts and ranks whose probe failed are missing from it."""
        if survey.name not in self._decoded:
            if survey.name not in self.evidence.results:
                if survey.name not in self.evidence.gaps:
                    self.never_taken.append(survey)
                gap = self.evidence.gaps.get(survey.name, Gap("unmeasured", "Not measured in this run"))
                raise (NotApplicable if gap.kind == "not_applicable" else Unmeasured)(gap.reason)
            self._decoded[survey.name] = survey.decode(self.evidence.results[survey.name])
        result: T = self._decoded[survey.name]
        return result

    def get(self, survey: Survey[T]) -> T | None:
        """Returns the survey's result, or None if it has none. This is for a check's `uses`."""
        try:
            return self[survey]
        except (NotApplicable, Unmeasured):
            return None
