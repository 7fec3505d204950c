"""Changes to torch that last for as long as any count runs."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple


class Replacement(NamedTuple):
    """One attribute of a class, a module or an object."""

    owner: object
    name: str
    wrap: Callable[[Any], object]
    """Makes ours from the original."""


class Shared:
    """A context that the first thread to come enters, and that the last one to go leaves."""

    def __init__(self, make: Callable[[], AbstractContextManager[object]]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._context = self._make()
                self._context.__enter__()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._context.__exit__(None, None, None)


def preceded_by(action: Callable[[], None], original: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        action()
        return original(*arguments, **keywords)

    return run


def between(before: Callable[[], None], after: Callable[[], None], original: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        before()
        try:
            return original(*arguments, **keywords)
        finally:
            after()

    return run
