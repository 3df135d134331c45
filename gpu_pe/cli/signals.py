"""Ctrl-C, SIGTERM and SIGHUP end a command at once, and leave no staging directory.

A Python handler waits for the running call to return, and SciPy's LAPACK also holds the GIL. So the
signals keep the operating system's default action, except while there are files to remove.
"""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gpu_pe.atomic import abort_staging


def use_default_signal_actions() -> AbstractContextManager[None]:
    """For the whole process. A container's first process has no default actions."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return clean_up_on_signal() if os.getpid() == 1 else nullcontext()


@contextmanager
def clean_up_on_signal() -> Iterator[None]:
    """Replace the default action by a thread that removes the staged files and then exits."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    names = ("SIGINT", "SIGTERM", "SIGHUP") if is_main_thread else ()
    candidates = [getattr(signal, name) for name in names if hasattr(signal, name)]
    numbers = [number for number in candidates if signal.getsignal(number) is signal.SIG_DFL]
    if not numbers:
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def wait_for_signal() -> None:
        while received := receiver.recv(1):
            if received[0] in numbers:
                abort_staging()
                os._exit(128 + received[0])

    previous_descriptor = signal.set_wakeup_fd(sender.fileno())
    for number in numbers:
        signal.signal(number, lambda *_: None)
    (thread := threading.Thread(target=wait_for_signal, daemon=True)).start()
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(previous_descriptor)
        sender.close()
        thread.join()
        receiver.close()
