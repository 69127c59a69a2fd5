"""What `shunter run --help` and `shunter run OP --help` say about the ops."""

import textwrap

from shunter.serving import FAMILIES, REQUIRED, Op
from shunter_service.cli.flags import NUMBER_OPERANDS, spelling

_WIDTH = 76
_KEEP_LINES = "\b\n"  # Click's mark for a paragraph that it must not wrap again
_VALUES = {"integer": "N", "integers": "N,...", "number": "NUMBER", "dtype": "DTYPE", "word": "TEXT"}


def list_of_ops() -> str:
    def paragraph(title: str, ops: tuple[Op, ...]) -> str:
        names = textwrap.fill(" ".join(op.name for op in ops), _WIDTH, initial_indent="  ", subsequent_indent="  ")
        return f"{_KEEP_LINES}{title}:\n{names}"

    paragraphs = (paragraph(title, ops) for title, ops in FAMILIES.items())
    return "\n\n".join([*paragraphs, "`shunter run OP --help` shows what one op takes."])


def help_of(op: Op) -> str:
    files = [name.upper() + "..." * op.variadic for name in op.operands]
    files += [f"[{name.upper()}]" for name in op.optional_operands]
    rows = [
        (f"{spelling(name)} NUMBER", f"In place of the file {name.upper()}.")
        for name in op.operands + op.optional_operands
        if name in NUMBER_OPERANDS
    ]
    for name, kind, _, default, _, words in op.options:
        flag = f"{spelling(name)} / {spelling(f'no_{name}')}" if kind == "flag" else f"{spelling(name)} {_VALUES[kind]}"
        flag += "".join(f" / {spelling(name)} {word}" for word in words)
        shown = str(default).lower()
        rows.append((flag, "Required." if default is REQUIRED else "" if default is None else f"By default {shown}."))
    width = max((len(flag) for flag, _ in rows), default=0)
    paragraphs = [
        " ".join(["Usage: shunter run", op.name, *files, "[OPTIONS]"]),
        textwrap.fill(op.summary, _WIDTH, initial_indent="  ", subsequent_indent="  "),
        "\n".join(["Options:", *(f"  {flag:{width}}  {note}".rstrip() for flag, note in rows)]) if rows else "",
        "`shunter run --help` shows the options for reading, saving and the runtime.",
    ]
    return "\n\n".join(filter(None, paragraphs))
