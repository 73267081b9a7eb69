"""Hosts with stand-in GPUs and ports, on which the real surveys, probes and judges run in this process."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from unittest.mock import patch

from preflight.checks.common.devices import Device, TorchGpu, devices
from preflight.checks.core import Cluster, Here, ProbeError, Run
from preflight.checks.core.evidence import Evidence
from preflight.checks.core.judging import judge_all
from preflight.checks.core.probe import PROBES
from preflight.checks.registry import CHECKS
from preflight.model.config import Config, General
from preflight.model.policy import apply_policy
from preflight.model.request import Request
from tests.support.in_process import as_sent
from tests.support.judging import members
from tests.support.nvml import GIB, HEALTHY_H100, StandInNvml, gpu_address
from tests.support.sysfs import Sysfs

# Probes that wait for each other. They read nothing of their host's.
_CONCURRENT = ("run_endpoints",)


class Host:
    def __init__(self, folder, number, gpus):
        self.sysfs = Sysfs(folder / "sys")
        self.nvml = StandInNvml(folder / "nvml", gpus, serial=number)
        self.env = self.sysfs.env | {"STAND_IN_NVML": str(self.nvml.folder), "HOME": str(folder)}
        self.folder = folder

    def program(self, name, script):
        """Puts a shell script on this host's PATH."""
        path = self.folder / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        self.env["PATH"] = f"{path.parent}:{os.environ['PATH']}"
        return path


class Site:
    """With `cuda`, each rank is said to have a GPU, and the GPU's work is done on the CPU.

    `answers` replaces probes by name, with functions of `Here` and the probe's arguments.
    """

    def __init__(self, folder, monkeypatch, hosts=4, gpus=0, cuda=False):
        self.hosts = [Host(folder / f"node{n}", n, gpus) for n in range(hosts)]
        self.hosts[0].nvml.use(monkeypatch)
        # The job can use RDMA, until a test empties this stand-in for /dev/infiniband.
        self.device_files = folder / "infiniband"
        self.device_files.mkdir(exist_ok=True)
        (self.device_files / "uverbs0").touch()
        monkeypatch.setattr("preflight.system.rdma._DEVICE_FILES", self.device_files)
        monkeypatch.setattr("preflight.system.rdma.has_verbs_library", lambda preferred=None: True)
        # The name of the probe and the ranks of each exchange, in order.
        self.steps = []
        self.members = members(hosts, gpus if cuda else 1)
        self.answers = {"find_device": self._device}
        self.gpu_name, self.cuda = HEALTHY_H100["name"], cuda
        # Which GPU a rank has, where that is not its local rank's; and variables that only one rank has.
        self.placed, self.rank_env = {}, {}
        # Called after the inspection stage, before each later survey.
        self.after_inspection = lambda: None

    def __getitem__(self, number):
        return self.hosts[number]

    def _device(self, here, look_for_gpu):
        if not self.cuda:
            return Device(cpu="cpu")
        host, index = self[int(here.host[4:])], self.placed.get(here.rank, here.local_rank)
        gpu = TorchGpu(
            index=here.local_rank,
            visible=len(self.members) // len(self.hosts),
            name=self.gpu_name,
            uuid=index if isinstance(index, str) else host.nvml.uuid(index),
            pci_address=None if isinstance(index, str) else gpu_address(index),
            memory=80 * GIB,
            capability=(9, 0),
        )
        return Device(cpu="cpu", gpu=gpu, build="CUDA 12.8")

    def run(self, *only, request=None, settings=None):
        """Returns the findings of these ids or families, after the policy. `settings` are by id."""
        kinds = {check.id: check for check in CHECKS}
        checks = {id: kinds[id].Settings.model_validate(given) for id, given in (settings or {}).items()}
        config = Config(General(only=only), checks)
        ranks = {member.rank: member for member in self.members}
        evidence = Evidence(request=request or Request(), world_size=len(ranks), members=ranks)
        self.cluster = Cluster(evidence, config, self)
        chosen = [check for check in CHECKS if config.enables(check.id) and check.id != "gpu.available"]
        self.cluster.take(devices)
        surveys = sorted((s for check in chosen for s in check.needs + check.uses), key=lambda s: s.stage)
        for survey in surveys:
            if survey.stage > 1:
                self.after_inspection()
            self.cluster.take(survey)
        findings, self.measurements = judge_all(chosen, self.cluster)
        return Findings(apply_policy(findings, config))

    def judge_again(self, id, **settings):
        """Judges the last run's evidence by other settings of one check, as `preflight report` does."""
        check = next(check for check in CHECKS if check.id == id)
        config = Config(General(only=(id,)), {id: check.Settings.model_validate(settings)})
        return Findings(apply_policy(judge_all([check], Run(self.cluster.evidence, config))[0], config))

    def ranks_in_steps(self, probe):
        return [ranks for name, ranks in self.steps if name == probe]

    def exchange(self, step, requests):
        self.steps.append((next(iter(requests.values())).probe.rpartition(".")[2], sorted(requests)))
        if any(request.probe.rpartition(".")[2] in _CONCURRENT for request in requests.values()):
            self._store  # noqa: B018
            with ThreadPoolExecutor(len(requests)) as pool, patch.dict(os.environ, self[0].env):
                return dict(zip(requests, pool.map(self._answer, requests, requests.values()), strict=True))
        answers = {}
        for rank, request in requests.items():
            env = self[int(self.members[rank].host[4:])].env | self.rank_env.get(rank, {})
            with patch.dict(os.environ, env):
                answers[rank] = self._answer(rank, request)
        return answers

    @cached_property
    def _store(self):
        from torch.distributed import HashStore

        return HashStore()

    def _open_store(self, name):
        from torch.distributed import PrefixStore

        return PrefixStore(f"{id(self.cluster)}/{name}", self._store)

    def _answer(self, rank, request):
        member, probe = self.members[rank], PROBES[request.probe]
        here = Here(
            rank=rank,
            local_rank=member.local_rank,
            host=member.host,
            on_gpu=False,
            group_rank=request.group_rank,
            open_store=self._open_store,
            remove_at_exit=lambda path: None,
        )
        if replacement := self.answers.get(request.probe.rpartition(".")[2]):
            answer = replacement(here, **request.arguments)
            return as_sent(answer if isinstance(answer, ProbeError) else probe.encode(answer))
        return as_sent(probe.answer(here, request.arguments))

    def is_alive(self, rank):
        return True

    def seconds_left(self):
        return 300


class Findings(list):
    @property
    def problems(self):
        return [finding for finding in self if finding.status.is_problem]

    @property
    def problem(self):
        """Asserts that there is exactly one problem, and returns it."""
        assert len(self.problems) == 1, self.problems or self
        return self.problems[0]

    def status(self, id):
        return "/".join(finding.status.value for finding in self if finding.id == id)

    def message(self, id):
        return "\n".join(finding.message for finding in self if finding.id == id)


def blame(finding):
    return finding.id, finding.status.value, finding.hosts, finding.culprit
