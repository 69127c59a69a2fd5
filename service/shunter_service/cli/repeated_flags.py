"""Refuses a second value for a flag that takes one, as in `--axis 0 --axis 1`."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand

from shunter_service.cli.flags import RUNTIME_FLAGS, spelling

# Scripts put their usual settings first and override them, so of these the last one counts.
_OVERRIDABLE = {"--host", "--port", "--data-dir", "--max-body", "--max-queue", "--timeout", "--log-level"}
_OVERRIDABLE |= set(map(spelling, RUNTIME_FLAGS))


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, flags_given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(flags_given).items():
            name, is_switch = flag.opts[0], getattr(flag, "is_flag", False)
            if count > 1 and not (flag.multiple or is_switch or name in _OVERRIDABLE):
                raise typer.BadParameter(f"it is given {count} times, but takes one value", ctx, param_hint=name)
        return super().parse_args(ctx, args)
