"""Folds and expands Slurm host lists such as `node[001-064]`, and ranges such as `0-3,8`."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, product

# Slurm 22 refuses a list with anything after the brackets, so only a trailing number is folded.
_TRAILING_NUMBER = re.compile(r"(.*?)([0-9]{1,18})", re.DOTALL)
_ITEM = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_MAX_HOSTS = 1_000_000


@lru_cache(maxsize=2**15)
def natural_order(name: str) -> tuple[tuple[int, str], ...]:
    """Returns a sort key that puts node2 before node10."""
    parts = re.findall(r"([0-9]+)|([^0-9]+)", name)
    return tuple((int(digits or -1), digits or text) for digits, text in parts)


def _runs(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    for _, run in groupby(enumerate(sorted(set(numbers))), key=lambda item: item[1] - item[0]):
        members = [number for _, number in run]
        yield members[0], members[-1]


def fold_numbers(numbers: Iterable[int], width: int = 0) -> str:
    return ",".join(
        f"{first:0{width}}" if first == last else f"{first:0{width}}-{last:0{width}}"
        for first, last in _runs(numbers)
    )


def expand_numbers(ranges: str) -> list[int]:
    """Returns the numbers in a list such as the kernel's `0-31,64-95`."""
    return [int(number) for number in _expand_ranges(ranges.strip())] if ranges.strip() else []


def fold_hosts(hosts: Iterable[str]) -> str:
    """Folds all the hosts into a form that `sbatch --exclude` takes."""
    plain = []
    numbered: defaultdict[str, list[str]] = defaultdict(list)
    for host in set(hosts):
        if match := _TRAILING_NUMBER.fullmatch(host):
            numbered[match[1]].append(match[2])
        else:
            plain.append(host)
    folded = [item for head, digits in numbered.items() for item in _fold_family(head, digits)]
    return ",".join(sorted(plain + folded, key=lambda item: natural_order(item.replace("[", ""))))


def _fold_family(head: str, numbers: list[str]) -> Iterator[str]:
    padded = {len(digits) for digits in numbers if digits.startswith("0") and len(digits) > 1}
    by_width = defaultdict(list)
    for digits in numbers:
        by_width[len(digits) if len(digits) in padded else 0].append(int(digits))
    for width, values in by_width.items():
        ranges = fold_numbers(values, width)
        yield f"{head}{ranges}" if len(values) == 1 else f"{head}[{ranges}]"


def name_hosts(hosts: Iterable[str], max_characters: int = 80) -> str:
    """Folds the hosts for use in a sentence. A long list is cut short and ends with a count."""
    ordered = sorted(set(hosts), key=natural_order)
    shown = len(ordered)
    while len(folded := fold_hosts(ordered[:shown])) > max_characters and shown > 1:
        shown //= 2
    return folded if shown == len(ordered) else f"{folded} and {len(ordered) - shown:,} more"


def quote_hosts(text: str, hosts: Iterable[str]) -> str:
    """Quotes these hosts, folded or not, wherever a shell would act on their names in a text to paste."""
    stems = {host.rstrip("0123456789") for host in hosts if shlex.quote(host) != host} - {""}
    if not stems:
        return text
    names = "|".join(map(re.escape, sorted(stems, key=len, reverse=True)))
    # A name that is quoted already is passed over. An apostrophe follows a letter, and opens no quote.
    pattern = rf"""((?:{names})(?:\[[0-9,-]+\]|[0-9]*))|(?<!\w)(?:'[^']*'(?:"'")?)+"""
    return re.sub(pattern, lambda match: shlex.quote(match[1]) if match[1] else match[0], text)


def name_ranks(ranks: Iterable[int], max_runs: int = 8) -> str:
    """Returns `rank 3` or `ranks 0-7,16`. A long list is cut short and ends with a count."""
    ordered = sorted(set(ranks))
    runs = list(_runs(ordered))[:max_runs]
    shown = [rank for rank in ordered if rank <= runs[-1][1]]
    more = f" and {len(ordered) - len(shown):,} more" if len(shown) < len(ordered) else ""
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {fold_numbers(shown)}{more}"


def expand_hosts(hostlist: str) -> list[str]:
    """Returns every host in a folded list, in order. Raises `ValueError` for a malformed one."""
    if _ITEM.sub("", hostlist).strip(", \t\n"):
        raise ValueError(f"unbalanced brackets in the host list '{hostlist}'")
    hosts = []
    for item in _ITEM.findall(hostlist):
        parts = re.split(r"\[([^\]]*)\]", item)
        choices = [_expand_ranges(part) if index % 2 else [part] for index, part in enumerate(parts)]
        for pieces in product(*choices):
            hosts.append("".join(pieces))
            if len(hosts) > _MAX_HOSTS:
                raise ValueError(f"more than {_MAX_HOSTS:,} hosts in '{hostlist}'")
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        first, _, last = part.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span or span.stop - span.start + len(numbers) > _MAX_HOSTS:
            raise ValueError(f"bad range '{part}'")
        numbers += (f"{number:0{len(first)}}" for number in span)
    return numbers
