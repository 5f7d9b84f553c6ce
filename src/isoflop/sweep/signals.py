"""How a command takes signals."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from isoflop.reporting.terminal import move_output_to_log


@contextmanager
def handling(handlers: Mapping[signal.Signals, Callable[..., Any]]) -> Iterator[None]:
    """Install signal handlers while the block runs, if this thread may."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if on_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def outliving_terminal(study: Path) -> AbstractContextManager[None]:
    """Survive a dropped connection, and go on with the output in the study's log."""
    return handling({signal.SIGHUP: lambda *_: move_output_to_log(study)})


def interruptible() -> AbstractContextManager[None]:
    """Make SIGTERM act as Ctrl-C does, and SIGINT too, which a shell's background jobs start out ignoring."""
    return handling(dict.fromkeys((signal.SIGTERM, signal.SIGINT), signal.default_int_handler))
