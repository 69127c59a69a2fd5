"""A bounded cache."""

from collections.abc import Hashable
from typing import Generic, TypeVar

MOST_ITEMS = 128
_Item = TypeVar("_Item")


class Recent(Generic[_Item]):
    """Forgets the item that has gone unused for longest. Threads may race, and at worst make an item twice."""

    def __init__(self) -> None:
        self._items: dict[Hashable, _Item] = {}

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Hashable) -> _Item | None:
        if len(self._items) < MOST_ITEMS:
            return self._items.get(key)
        item = self._items.pop(key, None)
        return None if item is None else self.put(key, item)

    def put(self, key: Hashable, item: _Item) -> _Item:
        self._items[key] = item
        for oldest in list(self._items)[:-MOST_ITEMS] if len(self._items) > MOST_ITEMS else ():
            self._items.pop(oldest, None)
        return item
