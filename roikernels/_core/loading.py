"""Modules load at first use, and neither a fork nor Ctrl-C may leave one half imported."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

# The thread pool's module and `logging` take locks before a fork, which an import may need.
# Hooks run in reverse order, so theirs must be registered before ours.
with suppress(RuntimeError):  # This fails if the interpreter is exiting.
    import concurrent.futures.thread  # noqa: F401

_importing = threading.RLock()
_held = ExitStack()
# A fork waits for these too. Add to them only while importing.
fork_locks: list[AbstractContextManager[Any]] = []


def _before_fork() -> None:
    _importing.acquire()
    _held.callback(_importing.release)
    for lock in fork_locks:
        _held.enter_context(lock)


def _after_fork() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


@contextmanager
def undisturbed() -> Iterator[None]:
    """Make forks and Ctrl-C wait until the block ends."""
    with _importing:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            yield
            return
        frames = []
        signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if frames:
                handler(signal.SIGINT, frames[0])
