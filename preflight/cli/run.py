"""`preflight run`, and `torchrun -m preflight`: the gate.

This process only guards the one that runs the gate. It imports little, so it forks and exits quickly.
"""

import gc
import sys
from dataclasses import replace

from preflight.cli.main import STARTED
from preflight.cli.parser import split_then
from preflight.model.errors import InputError
from preflight.runner.launch.exec import exec_script
from preflight.runner.launch.variables import LaunchInfo, find_launch
from preflight.runner.progress import say
from preflight.system.guardian import NO_VERDICT, run_guarded

# What the gate's process reports to its guardian in place of an exit code.
_START_TRAINING = 256
_NOT_STARTED = "the training was not started, since a rank is missing or was told to stop"
_STARTING = (
    "the gate passed, and the training starts now. "
    "Any error below is the training's own, even if torchrun names preflight"
)


def main(arguments: list[str]) -> int:
    if sys.platform != "linux":
        raise InputError("the gate runs on Linux only; lint and report run anywhere")
    ours, script = split_then(arguments)
    if not {"-h", "--help"}.isdisjoint(ours):
        from preflight.cli.gate_options import gate_parser

        gate_parser().parse_args(ours)
    launch = find_launch()
    code, signalled = run_guarded(lambda: _run_gate(arguments, launch, trains=bool(script)))
    if not script or code != _START_TRAINING:
        return code
    if _local_rank(launch) == 0:
        say(_NOT_STARTED if signalled else _STARTING)
    if not signalled:
        exec_script(script)
    return NO_VERDICT


def _run_gate(arguments: list[str], launch: LaunchInfo | None, *, trains: bool) -> int:
    # Nearly all that an import makes stays, so looking for garbage among it only takes time.
    gc.disable()
    from preflight.cli.gate_options import read_options
    from preflight.runner.launch.error_file import write_error_file
    from preflight.runner.start import start_gate

    result = start_gate(lambda: read_options(arguments), launch, STARTED)
    outcome = result.outcome
    if trains and outcome.exit_code == 0:
        if outcome.everyone_present and result.unanimous:
            return _START_TRAINING
        outcome = replace(outcome, exit_code=NO_VERDICT, brief=f"{_NOT_STARTED}\n{outcome.brief}")
        if _local_rank(launch) == 0:
            say(_NOT_STARTED)
    write_error_file(outcome, _local_rank(launch))
    return outcome.exit_code


def _local_rank(launch: LaunchInfo | None) -> int:
    return launch.rank_info.local_rank if launch else 0
