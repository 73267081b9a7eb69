"""Computes a value from a run's surveys once, however many checks ask for it."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from preflight.checks.core import Run

T = TypeVar("T")


def memoize_per_run(derive: Callable[[Run], T]) -> Callable[[Run], T]:
    """Caches the function's result for each run. The function may read only surveys that have finished."""

    @wraps(derive)
    def cached(run: Run) -> T:
        if derive not in run.memo:
            run.memo[derive] = derive(run)
        value: T = run.memo[derive]
        return value

    return cached
