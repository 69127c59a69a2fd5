"""What a function's code may change outside itself, found in its bytecode."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType

ITEMS, ANYTHING = "[]", "*"
_NAMED = {f"{action}_{kind}" for action in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF")}
_CHANGE_ITEMS = {
    *("add", "append", "appendleft", "extend", "extendleft", "insert", "setdefault", "update"),
    *("clear", "discard", "pop", "popitem", "popleft", "remove"),
    *("move_to_end", "reverse", "rotate", "sort"),
    *("heappop", "heappush", "heappushpop", "heapreplace", "insort", "shuffle"),
}
_CHANGE_ANYTHING = {"setattr", "delattr", "__setattr__", "__dict__", "vars", "globals"}


@lru_cache(maxsize=1024)
def names_written(code: CodeType) -> frozenset[str]:
    """Attributes and outer variables; ITEMS for those of any container; ANYTHING if the names are computed."""
    steps = list(dis.get_instructions(code))
    stores = [(last.opname, step.argval) for last, step in pairwise(steps) if step.opname.startswith("STORE_FAST")]
    # After `outputs = []`, `outputs.append(x)` changes nothing that was there before the call.
    made_here = {name for source, name in stores if source in ("BUILD_LIST", "BUILD_MAP")}
    made_here -= {name for source, name in stores if source not in ("BUILD_LIST", "BUILD_MAP")}
    made_here -= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    names = {ANYTHING} if _CHANGE_ANYTHING.intersection(code.co_names) else set()
    for last, step in pairwise(steps):
        is_call = step.opcode in dis.hasname and step.argval in _CHANGE_ITEMS and last.argval not in list(made_here)
        if step.opname in _NAMED:
            names.add(step.argval)
        elif is_call or step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            names.add(ITEMS)
    return frozenset(names).union(*(names_written(x) for x in code.co_consts if isinstance(x, CodeType)))
