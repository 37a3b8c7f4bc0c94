"""An object that lives in a child process, so that a crash or a hang in it costs one call.

The child is started with `subprocess`, which daemons such as Dask's workers may do too. It ends
when its parent does, however that comes about.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from typing import Any

from warploom.errors import Error

_MOST_REASON_CHARACTERS = 600
# There is a child for each core, so thread pools within them would only contend.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class ChildDied(Error):
    """The child crashed or hung in a call. The next call gets a fresh one."""


class Child:
    """Calls the methods of a copy of `resident`. One thread may call at a time.

    A method's `Error` is raised again here. Any other exception may have left the process
    unsound, as a GPU fault does, so it ends the child. `niceness` lowers its share of the cores.
    """

    def __init__(self, resident: object, niceness: int = 0) -> None:
        self._resident, self._niceness = resident, niceness
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Begin the child's imports now, without waiting for them."""
        if self._process is not None:
            return
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `stop`)
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        program = (
            f"import os; os.nice({self._niceness}); "
            f"import {__name__} as child; child.serve({theirs.fileno()})"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD, "PYTHONPATH": path},
                process_group=0,  # Ctrl-C is the parent's to handle
            )
        self._connection = Connection(ours.detach())
        self._connection.send(self._resident)

    def call(self, method: str, *arguments: object, limit_s: float) -> Any:
        self.start()
        try:
            self._connection.send((method, arguments))
            answered = self._connection.poll(limit_s)
            outcome, value = self._connection.recv() if answered else ("hung", None)
        except (EOFError, OSError):
            outcome, value = "crashed", self._last_words()
        if outcome == "returned":
            return value
        if outcome == "refused":
            raise Error(value)
        self.stop()
        raise ChildDied(f"did not end within {limit_s:.3g} s" if outcome == "hung" else value)

    def interrupt(self) -> None:
        """Make a call that another thread is waiting on raise `ChildDied`."""
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()
            self._connection.close()
            self._output.close()

    def _last_words(self) -> str:
        assert self._process is not None
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "its process stopped answering"
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        size = self._output.seek(0, os.SEEK_END)
        self._output.seek(max(0, size - _MOST_REASON_CHARACTERS))
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"its process died ({how})", *lines[-1:]])


def serve(descriptor: int) -> None:
    """The child's main function."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    resident = connection.recv()
    while True:
        method, arguments = connection.recv()
        try:
            answer = "returned", getattr(resident, method)(*arguments)
        except Error as error:
            answer = "refused", str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:_MOST_REASON_CHARACTERS]
            answer = "crashed", f"{type(error).__name__}: {first_line}"
        connection.send(answer)


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written, so this returns when the parent's end closes
    os._exit(1)
