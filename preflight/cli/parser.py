"""The argument parser of every command."""

import argparse
from typing import NoReturn

from preflight.cli.main import COMMANDS
from preflight.model.errors import InputError, suggest


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, since a later option could make one ambiguous, and raises on bad usage."""

    def __init__(self, command: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=f"preflight {command}",
            description=description,
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        if (unknown := message.removeprefix("unrecognized arguments: ")) != message:
            message = self._unexpected(unknown.partition(" ")[0])
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def _unexpected(self, word: str) -> str:
        if word.startswith("-"):
            option = word.partition("=")[0]
            return f"unknown option {option}; {suggest(option, self._option_string_actions)}"
        if word in COMMANDS:
            return f"the command comes before its options: `preflight {word} ...`"
        if word.endswith(".py") and "--then" in self._option_string_actions:
            return f"to train after the check, write `--then {word}`"
        return f"unexpected argument '{word}'; a value with a space in it needs quotes"


def split_then(arguments: list[str]) -> tuple[list[str], list[str] | None]:
    """Splits off what follows `--then`, which argparse would not leave as it is."""
    for index, word in enumerate(arguments):
        if word == "--then" or word.startswith("--then="):
            return arguments[:index], [*word.split("=", 1)[1:], *arguments[index + 1 :]]
    return arguments, None
