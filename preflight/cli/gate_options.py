"""The gate's command line. `runner.options` validates the values."""

import argparse

from preflight.cli.history_options import add_history_options
from preflight.cli.main import COMMANDS
from preflight.cli.options import add_config_options
from preflight.cli.outputs import add_output_options
from preflight.cli.parser import Parser, split_then
from preflight.reports.formats import formats_of
from preflight.runner.options import DEGREES, RawOptions

_DESCRIPTION = """\
Check the allocation, then give one verdict on every rank:

  torchrun ... -m preflight [OPTIONS] && torchrun ... train.py
  srun python -m preflight [OPTIONS]
  preflight run [OPTIONS]"""
_EXIT_CODES = "exit codes: 0 go, 1 no-go, 2 bad usage, config or input file, 3 no verdict could be reached"


def gate_parser() -> Parser:
    commands = "".join(f"\n  {name:13}{summary}" for name, summary in COMMANDS.items())
    parser = Parser("run", f"{_DESCRIPTION}\n\ncommands (preflight COMMAND --help):{commands}", _EXIT_CODES)
    parser.usage = "%(prog)s [OPTIONS] [--then SCRIPT ARGS]\n       preflight COMMAND ... | --version"
    _add_job_options(parser.add_argument_group("the job"))
    add_config_options(parser)
    run = parser.add_argument_group("the run")
    run.add_argument("--deadline", metavar="SECONDS", help="bound on the whole run (default: 300)")
    run.add_argument(
        "--join-timeout",
        metavar="SECONDS",
        help="how long to wait for a missing rank (default: half the deadline)",
    )
    run.add_argument("--train-nodes", metavar="N", help="with spare nodes: go if N are healthy")
    run.add_argument("--baseline", metavar="FILE", help="an earlier JSON report to compare with")
    run.add_argument("--ranks", metavar="N", help="with no launcher (default: one per GPU)")
    run.add_argument(
        "-v", "--verbose", action="store_const", const="true", help="log each step's time, and NCCL's own log"
    )
    add_history_options(parser)
    add_output_options(parser, formats_of("run"))
    return parser


def _add_job_options(job: argparse._ArgumentGroup) -> None:
    for name, kind in DEGREES.items():
        job.add_argument(f"--{name.replace('_', '-')}", metavar="N", help=f"{kind} parallel degree")
    job.add_argument(
        "--framework",
        metavar="NAME",
        help="whose rules apply: megatron (default) or torchtitan",
    )
    job.add_argument("--rank-order", metavar="ORDER", help="fastest first (default: tp-cp-ep-dp-pp)")
    job.add_argument("--job", metavar="FILE", help="read the job from any file that lint reads, and lint it")
    for name, meaning in (
        ("--path", "a folder that the job writes, or with :ro only reads"),
        ("--shared-path", "like --path, and all hosts must see the same files"),
    ):
        job.add_argument(name, action="append", default=[], metavar="DIR[:ro]", help=f"{meaning}; repeatable")
    job.add_argument(
        "--device",
        metavar="{auto,cuda,cpu}",
        help="cuda (also for ROCm) fails without GPUs; cpu leaves them alone",
    )
    job.add_argument(
        "--then",
        nargs=argparse.REMAINDER,
        help="last: SCRIPT ARGS or -m MODULE ARGS. Reads the job from ARGS, and runs it on a go",
    )


def read_options(arguments: list[str]) -> RawOptions:
    ours, script = split_then(arguments)
    given = vars(gate_parser().parse_args(ours)) | {"then": script}
    return {name: value for name, value in given.items() if value is not None}
