"""The steps at which a plan is cut, because what follows depends on values. They have no kernels."""

import re

from shunter._ops.base import Op

ITEM = Op("item", "The one integer in x, as the size that `out` names.")
REQUIRE = Op("require", "A condition on sizes that are known only by now.")
COND = Op("cond", "The outputs of one of two blocks of steps.")
WHILE_LOOP = Op("while_loop", "The state, once a block has been run on it for as long as another says.")
FRESH_SEED = Op("fresh_seed", "A uint64 that is new each time.")
CONTROL = {op.name: op for op in (ITEM, REQUIRE, COND, WHILE_LOOP, FRESH_SEED)}
BLOCK_NAMES = {COND: ("if_true", "if_false"), WHILE_LOOP: ("condition", "body")}


def size_name(tensor: str, axis: int) -> str:
    """Of a result of a branch or a loop, or of an input. A size's name has fewer characters to choose from."""
    return f"_{re.sub('[^A-Za-z0-9_.-]', lambda other: f'.{ord(other[0]):x}.', tensor)}_{axis}"
