"""Turns evidence into a report. It is pure, so that `preflight report` can do it again by another config."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from preflight.checks.baseline import Baseline
from preflight.checks.core import Check, Run
from preflight.checks.core.evidence import Evidence
from preflight.checks.core.judging import judge_all
from preflight.model.config import Config
from preflight.model.finding import Finding, Measurement
from preflight.model.policy import apply_policy, culprits_of, exit_code_of, verdict_of
from preflight.model.report import Report, Verdict
from preflight.verdict import spares
from preflight.verdict.estimates import MeasuredJob
from preflight.verdict.floors import blame_lone_hosts
from preflight.verdict.live_job import judge_job, live_job


@cache
def evidence_adapter() -> TypeAdapter[Evidence]:
    return TypeAdapter(Evidence)


def assess(
    evidence: Evidence,
    config: Config,
    checks: Sequence[type[Check]],
    baseline: Sequence[Measurement] | None = None,
    carried_over: Sequence[Finding] = (),
    memo: dict[object, Any] | None = None,
) -> Report:
    """`memo` is that of the `Cluster` which gathered this evidence, and saves deriving it all again."""
    run = Run(evidence, config, memo)
    found, measurements = judge_all(checks, run)
    found = blame_lone_hosts(found, measurements, len(run.hosts))
    found += carried_over
    if baseline is not None and config.severity(Baseline.id) != "off":
        found += config.make(Baseline).compare(measurements, baseline)
    chosen: tuple[str, ...] = ()
    if run.request.train_nodes:
        settled = apply_policy(found, config)
        chosen = spares.choose(settled, run)
        found.append(spares.verdict_on_spares(settled, chosen, run))
        run = Run(replace(evidence, train_hosts=chosen or None), config)
    job = live_job(run)
    measured_job = MeasuredJob(job, run, measurements)
    found = [*measured_job.priced(found), *judge_job(job, run)]
    # Judged separately, so that a spare host's fault cannot hide a fault of the hosts that train.
    decisive = apply_policy(
        (finding for finding in found if not spares.spared(finding, chosen)), config, run.hosts
    )
    aside = apply_policy((finding for finding in found if spares.spared(finding, chosen)), config, run.hosts)
    verdict = verdict_of(decisive, config)
    if verdict is not Verdict.FAIL and _is_incomplete(evidence, chosen):
        verdict = Verdict.INCOMPLETE
    exit_code = exit_code_of(verdict, config)
    findings = spares.merged(decisive, aside)
    if verdict is Verdict.PASS and any(finding.status.is_problem for finding in aside):
        verdict = Verdict.WARN
    absent_hosts = [absence.host for absence in evidence.absences if absence.host]
    return Report(
        verdict=verdict,
        exit_code=exit_code,
        world_size=evidence.world_size,
        backend="nccl" if evidence.on_gpu else "gloo",
        hosts=tuple(dict.fromkeys([*run.hosts, *absent_hosts])),
        findings=tuple(findings),
        measurements=tuple(measurements),
        culprits=culprits_of(findings),
        train_hosts=chosen,
        jobs=(job.summary(),),
        estimates=measured_job.estimates(),
        config_sources=config.sources,
        durations=evidence.durations,
        evidence=_saved(evidence),
    )


def _is_incomplete(evidence: Evidence, chosen: Sequence[str]) -> bool:
    if evidence.interruption and evidence.interruption.cause != "deadline":
        return True
    return not chosen and any(absence.kind in ("signalled", "unanswered") for absence in evidence.absences)


def _saved(evidence: Evidence) -> dict[str, Any]:
    job = evidence.request.job
    request = replace(evidence.request, job=replace(job, settings=job.settings.for_report()))
    # The results are encoded already, and are most of its size.
    rest = replace(evidence, request=request, results={})
    saved: dict[str, Any] = evidence_adapter().dump_python(rest, mode="json")
    return saved | {"results": evidence.results}
