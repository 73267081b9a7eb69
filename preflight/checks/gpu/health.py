"""The base class of the checks that judge one field of each GPU's `Health`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, ClassVar

from preflight.checks.common.faults import Fault, merge
from preflight.checks.core import Check, NotApplicable, Run, Survey
from preflight.checks.gpu.in_use import JobGpu, job_gpus
from preflight.checks.gpu.inventory import inventory
from preflight.model.finding import Finding
from preflight.model.hostlist import name_hosts
from preflight.model.text import count

RESET = "Run without this host until the GPU has been reset (nvidia-smi --gpu-reset) or the host rebooted"


class HealthCheck(Check):
    needs: ClassVar[tuple[Survey[Any], ...]] = (inventory,)
    # The field of `Health` that the check judges, and what messages call it.
    health_field: ClassVar[str]
    subject: ClassVar[str]
    # The start of the message for healthy GPUs. It is followed by "on 8 GPUs".
    pass_message: ClassVar[str]

    @abstractmethod
    def faults(self, gpus: Sequence[JobGpu], run: Run) -> Iterator[Fault]:
        """Yields what is wrong with `gpus`, all of which reported the field."""

    def judge(self, run: Run) -> Iterator[Finding]:
        read = self.readable(run)
        refused = {
            gpu.host: why for gpu in job_gpus(run) if gpu.health.refused and (why := self._refusal(gpu))
        }
        if refused:
            why = next(iter(refused.values()))
            message = f"On {name_hosts(refused)}, the driver does not report {self.subject}: {why}"
            yield self.unverified(message, "sudo nvidia-smi -q", hosts=refused)
        if not read:
            if not refused:
                raise NotApplicable(f"These GPUs do not report {self.subject}")
            return
        yield from merge(self, self.faults(read, run), len(run.hosts))
        yield self.passed(f"{self.pass_message} on {count(len(read), 'GPU')}")

    def readable(self, run: Run) -> list[JobGpu]:
        value_in = attrgetter(self.health_field)
        return [gpu for gpu in job_gpus(run) if not gpu.health.trouble and value_in(gpu.health) is not None]

    def _refusal(self, gpu: JobGpu) -> str | None:
        # With MIG on, the driver refuses many queries about the whole GPU, which is normal.
        if gpu.health.partitions is not None or getattr(gpu.health, self.health_field) is not None:
            return None
        return dict(gpu.health.refused).get(self.health_field)
