"""Flags that are derived from the runtime's options and from the ops, so that new ones appear by themselves."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from itertools import zip_longest
from typing import Annotated, Any

import typer

from shunter.serving import OPS, ArgumentError, Op, Options, parse_flag

Command = Callable[..., None]


@dataclass(frozen=True, slots=True)
class Flag:
    """A switch is `--name` or `--no-name`. Other flags take text, which their owner parses."""

    help: str | None  # without any, it is not listed
    is_switch: bool = False


def _op_flags() -> dict[str, Flag]:
    """`shunter run OP --help` shows those of one op, and the whole list would be of no use."""
    options = {option.name: option.kind == "flag" and not option.words for op in OPS.values() for option in op.options}
    return {
        name: Flag(None, is_switch) for name, is_switch in (options | dict.fromkeys(NUMBER_OPERANDS, False)).items()
    }


# Operands that are most often one number, which is not worth a file.
NUMBER_OPERANDS = ("seed", "min", "max", "values", "repeats", "start", "stop", "prepend", "append")
OP_FLAGS = _op_flags()
RUNTIME_FLAGS = {
    option.name: Flag(option.metadata["help"], option.metadata["parse"] is parse_flag) for option in fields(Options)
}
READING_FLAGS = {
    "header": Flag("Whether a CSV file's first row is a header.", is_switch=True),
    "delimiter": Flag("A CSV file's delimiter: a character, tab or space."),
    "decimal": Flag("A CSV file's decimal mark."),
    "index": Flag("Whether a CSV file's first column labels the rows (true or false), or how many columns do."),
    "input_dtype": Flag("The dtype that text is read as."),
}


def flags_of(op: Op) -> list[str]:
    numbers = [name for name in op.operands + op.optional_operands if name in NUMBER_OPERANDS]
    return numbers + [option.name for option in op.options]


def spelling(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(parameter: str, flags: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Replaces a command's parameter by these flags. The command gets those that were given, as a dict."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**arguments: Any) -> None:
            given = {name: value for name in flags if (value := arguments.pop(f"{parameter}_{name}")) is not None}
            command(**arguments, **{parameter: given})

        signature = inspect.signature(command)
        parameters = [each for each in signature.parameters.values() if each.name != parameter]
        parameters += [_parameter(f"{parameter}_{name}", name, flag) for name, flag in flags.items()]
        gather.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {each.name: each.annotation for each in parameters}
        return gather

    return decorate


def _parameter(variable: str, name: str, flag: Flag) -> inspect.Parameter:
    annotation: Any
    if flag.is_switch:
        option = typer.Option(
            f"{spelling(name)}/{spelling(f'no_{name}')}", help=flag.help, hidden=not flag.help, show_default=False
        )
        annotation = Annotated[bool | None, option]
    else:
        spellings = [spelling(name), f"-{name}"] if len(name) == 1 else [spelling(name)]
        annotation = Annotated[
            str | None, typer.Option(*spellings, help=flag.help, hidden=not flag.help, metavar="VALUE")
        ]
    return inspect.Parameter(variable, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


with_runtime_flags = with_flags("runtime_options", RUNTIME_FLAGS)


def spell_switches(words: Sequence[str]) -> list[str]:
    """Lets a switch be written as in a query too: `--header=false` or `--header false` for `--no-header`."""
    flags = OP_FLAGS | RUNTIME_FLAGS | READING_FLAGS
    negations = {spelling(name): spelling(f"no_{name}") for name, flag in flags.items() if flag.is_switch}
    spelled: list[str] = []
    for word in _spell_valued_switches(words):
        switch, _, value = word.partition("=")
        if word.lower() in ("true", "false") and spelled and spelled[-1] in negations:
            switch, value = spelled.pop(), word
        if switch in negations and value.lower() in ("true", "false"):
            word = switch if parse_flag(value) else negations[switch]
        spelled.append(word)
    return spelled


def _spell_valued_switches(words: Sequence[str]) -> Iterator[str]:
    """`--index` takes a number of columns and `--causal` a word, but each may also be written as a switch."""
    own_values = {
        option.name: "|".join(option.words).replace("_", ".?")
        for op in OPS.values()
        for option in op.options
        if option.words
    }
    values = {spelling(name): f"(?i:true|false|{own})" for name, own in (own_values | {"index": r"-*\d+"}).items()}
    for word, following in zip_longest(words, words[1:], fillvalue=""):
        if word in values and not re.fullmatch(values[word], following):
            yield f"{word}=true"
        elif word.startswith("--no-") and (switch := word.replace("no-", "", 1)) in values:
            yield f"{switch}=false"
        else:
            yield word


def named_values(flag: str, words: Sequence[str] | None, example: str) -> dict[str, str]:
    """Those of a flag that repeats, as NAME=VALUE."""
    values = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not equals:
            raise ArgumentError(f"{flag} takes a name and its value, as in {example}, not {word!r:.80}")
        if name in values:
            raise ArgumentError(f"{flag}: {name!r:.80} is given twice")
        values[name] = value
    return values
