"""Threads that take work off the event loop."""

import threading
from _thread import LockType
from collections import deque
from collections.abc import Callable
from typing import Any


class ThreadPool:
    """Up to `limit` threads, started as they are needed. Tasks must not raise.

    Short tasks are done soonest by one thread, since several only pass the GIL around. So unless the pool is `eager`,
    a task is left for the leading thread, until `step_aside` or `notice_delay` finds that one held up.
    """

    def __init__(self, name: str, limit: int, *, eager: bool) -> None:
        self._name, self._limit, self._eager = name, limit, eager
        self._lock = threading.Lock()
        self._tasks: deque[tuple[object, Callable[..., None], tuple[Any, ...]]] = deque()
        self._idle: list[LockType] = []  # each sleeps on its own bell
        self._leader: LockType | None = None
        self._threads = self._running = 0
        self._taken = self._taken_at_last_look = 0

    @property
    def has_tasks(self) -> bool:
        return bool(self._tasks)

    @property
    def spare_threads(self) -> int:
        """Below zero, it counts the tasks that have no thread."""
        return self._limit - self._running - len(self._tasks)

    def submit(self, owner: object, task: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            self._tasks.append((owner, task, arguments))
            if self._eager or self._leader is None:
                self._wake()

    def withdraw(self, owner: object) -> bool:
        with self._lock:
            for position, entry in enumerate(self._tasks):
                if entry[0] is owner:
                    del self._tasks[position]
                    return True
        return False

    def step_aside(self) -> None:
        """Says that a thread will be away for a while."""
        with self._lock:
            self._leader = None
            if self._tasks:
                self._wake()

    def notice_delay(self) -> None:
        """Called now and then. Wakes another thread if tasks wait and none was taken since the last time."""
        with self._lock:
            if self._tasks and self._taken == self._taken_at_last_look:
                self._wake()
            self._taken_at_last_look = self._taken

    def _wake(self) -> None:
        if self._idle:
            self._leader = self._idle.pop()  # the latest, whose caches are warm
            self._leader.release()
        elif self._threads < self._limit:
            bell = threading.Lock()
            bell.acquire()
            threading.Thread(target=self._serve, args=(bell,), name=f"shunter-{self._name}", daemon=True).start()
            self._threads, self._leader = self._threads + 1, bell

    def _serve(self, bell: LockType) -> None:
        ran = False
        while True:
            with self._lock:
                self._running -= ran
                if ran := bool(self._tasks):
                    entry = self._tasks.popleft()
                    self._running += 1
                    self._taken += 1
                else:
                    self._idle.append(bell)
                    if self._leader is bell:
                        self._leader = None
            if ran:
                entry[1](*entry[2])
                del entry  # or a sleeping thread would keep a request's memory
            else:
                bell.acquire()
