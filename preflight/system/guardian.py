"""Runs a command in a child process, under a parent that can always exit.

A thread that is stuck on a dead mount keeps its process from exiting, and from calling `exec`, even after
SIGKILL. So the process that the launcher waits for touches no user's path. It passes signals on to its child,
and goes on as soon as the child has reported its exit code.
"""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NamedTuple, NoReturn

from preflight.system.limits import limits_note

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
NO_VERDICT = 3
_POLL_INTERVAL = 0.1
# A healthy child is gone well within this, and its memory and ports with it.
_EXIT_TIMEOUT = 1.0
# In the child, the pipe to the guardian.
_pipe: int | None = None


class Exit(NamedTuple):
    code: int
    # Whether the guardian was told to stop. The child may have ended too early to hear of it.
    signalled: bool


def run_guarded(main: Callable[[], int]) -> Exit:
    """Runs `main` in a child, and returns its exit code or raises its error. Call it before any thread."""
    flush_output()
    read_end, write_end = os.pipe()
    # Until the handlers are in place, a signal would end only one of the two processes.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if (child := os.fork()) == 0:
            _run_child(main, write_end, mask)
        return _guard(child, read_end, mask)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(read_end)
        os.close(write_end)


def exit_now(code: int) -> NoReturn:
    """Tells the guardian, and exits without waiting for blocked threads or for torch's slow teardown."""
    _exit_with(code)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def end_with_parent(by: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, by)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _run_child(main: Callable[[], int], pipe: int, mask: set[int | signal.Signals]) -> NoReturn:
    global _pipe
    _pipe = pipe
    result: int | BaseException = 1
    try:
        end_with_parent(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        result = main()
    except BaseException as error:
        result = _picklable(error)
    finally:
        try:
            flush_output()
        finally:
            _exit_with(result)


def _picklable(error: BaseException) -> BaseException:
    """A traceback does not survive pickling, so its text goes along as a note."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    vars(copy)["__notes__"] = [f"In the child process: {traceback.format_exc()}"]
    return copy


def _exit_with(result: int | BaseException) -> NoReturn:
    try:
        if _pipe is not None:
            with os.fdopen(_pipe, "wb") as pipe:
                pickle.dump(result, pipe)
            # If this process cannot end, it must not hold the launcher's output open.
            os.closerange(0, 3)
    finally:
        os._exit(result if isinstance(result, int) else 1)


def _guard(child: int, pipe: int, mask: set[int | signal.Signals]) -> Exit:
    received: list[int] = []

    def forward(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    # Under nohup, SIGHUP must stay ignored.
    handlers = {n: signal.getsignal(n) for n in STOP_SIGNALS}
    for number, handler in handlers.items():
        if number != signal.SIGHUP or handler != signal.SIG_IGN:
            signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    result = _await_result(child, pipe)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    code = reap(child, _EXIT_TIMEOUT)
    if isinstance(result, BaseException):
        raise result
    if result is None:
        _end_like_child(-(received[0] if received else signal.SIGKILL) if code is None else code)
    return Exit(result, bool(received))


def _end_like_child(code: int) -> NoReturn:
    """Shows the launcher how the child was killed or ended by a library, unless a limit explains it."""
    how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
    if -code not in (*STOP_SIGNALS, signal.SIGKILL) and limits_note(how):
        raise RuntimeError(f"its process {how}")
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    # A child that reported nothing reached no verdict, even if it exited with 0.
    raise SystemExit(code or NO_VERDICT)


def _await_result(child: int, pipe: int) -> int | BaseException | None:
    """Returns None if the child died without a result. The pipe cannot tell, since its children hold it."""
    dead = False
    while not select.select([pipe], [], [], _POLL_INTERVAL)[0]:
        if dead:
            return None
        dead = _is_dead(child)
    with os.fdopen(pipe, "rb", closefd=False) as file:
        result: int | BaseException = pickle.load(file)
    return result


def _is_dead(pid: int) -> bool:
    """`waitpid` would not say so while one of its threads is stuck."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except FileNotFoundError:
        return True


def reap(pid: int, timeout: float) -> int | None:
    """Returns a child's exit code, or None if it does not end in time, as when it is stuck in the kernel."""
    until = time.monotonic() + timeout
    while True:
        try:
            ended, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:
            return 0
        if ended:
            return os.waitstatus_to_exitcode(status)
        if time.monotonic() > until:
            return None
        time.sleep(0.003)
