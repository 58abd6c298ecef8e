"""What the instances in one worker process have in common, such as a model's weights."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class SharedObjects:
    """Keeps one object for each key. An instance that is alone in its process has one too."""

    def __init__(self) -> None:
        # Instances open their engines one at a time, since importing a library or setting it up
        # from two threads at once is not safe.
        self.opening = threading.Lock()
        self._objects: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def get(self, key: str, make: Callable[[], T]) -> T:
        """Return the key's object. The first caller makes it, or the next if that one raises."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._objects:
                self._objects[key] = make()
            found: T = self._objects[key]
            return found
