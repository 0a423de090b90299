"""Starts the process that runs wgpu, and sends it requests. `server.py` describes the messages.

Only background threads touch the pipes, so Ctrl-C cannot cut a message short.
"""

import io
import mmap
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from d4r import errors
from d4r.worker import Worker

_PANIC = re.compile(r"panicked at [^\n]*\n(.*?)(?:\nnote: |\nstack backtrace:|\nthread '|\Z)", re.DOTALL)


def _anonymous_file() -> IO[bytes]:
    """Return a file that has no name to leave behind. It is not in /dev/shm, which containers keep small."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("d4r"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class Reply:
    """The answer to a request. Waiting for it may be interrupted, and taken up again."""

    def __init__(self, client: "Client", number: int) -> None:
        self._client, self.number = client, number
        self._outcome: tuple[str | None, Any] | None = None
        self._awaited = threading.Lock()
        self._awaited.acquire()

    def resolve(self, error: str | None, value: object) -> None:
        self._outcome = error, value
        self._awaited.release()

    def result(self) -> Any:
        while self._outcome is None:
            if self._client.ending:
                raise errors.DeviceLostError(self._client.ending)
            if sys.is_finalizing():  # The background threads have stopped, so no reply would come.
                raise errors.DeviceLostError("Python is shutting down")
            self._awaited.acquire(timeout=0.05)  # On Windows, Ctrl-C does not end a wait for a lock.
        error, value = self._outcome
        if error:
            raise getattr(errors, error)(value)
        return value


class Client:
    """A running server. Any thread may send it requests. Get it from `connect`."""

    def __init__(self) -> None:
        self.ending: str | None = None
        """This says why the server is gone, once it is."""
        self.numbers = count(1)
        self._replies: dict[int, Reply] = {}
        self._log = _anonymous_file()
        if sys.platform == "win32":
            self._start(0, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW)
        else:
            # A write to a dead server must not end a program that has restored SIGPIPE's default action.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
            self._sharing, far_end = socket.socketpair()
            with far_end:
                self._start(far_end.fileno(), pass_fds=[far_end.fileno()], start_new_session=True)
        threading.Thread(target=self._read_replies, daemon=True).start()

    def _start(self, sharing: int, **options: Any) -> None:
        # Without -S, a site's start-up files could print into the replies.
        command = [sys.executable, "-S", "-P", str(Path(__file__).with_name("server.py")), str(sharing)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=self._log, env=environment, **options
        )
        self._pipes: list[Any] = [self._process.stdin, self._process.stdout]

    @property
    def is_running(self) -> bool:
        return not self.ending and self._process.poll() is None

    def send(self, device: int, method: str, *arguments: object) -> Reply:
        """Queue a request, without waiting. A device serves its requests in order."""
        reply, message = self._request(device, method, arguments)
        if not self.ending:
            _worker().submit(partial(self._write, message))
        return reply

    def share(self, device: int, size: int) -> tuple[Reply, mmap.mmap]:
        """Make memory that the server maps too. The system frees it when both have let go of it."""
        if self.ending:
            raise errors.DeviceLostError(self.ending)
        try:
            return _worker().submit(partial(self._share, device, size)).result()
        except OSError as error:
            raise errors.OutOfMemoryError(f"wgpu could not share {size / 1e6:.1f} MB: {error}") from None

    def _share(self, device: int, size: int) -> tuple[Reply, mmap.mmap]:
        name = f"d4r-{os.urandom(16).hex()}"
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size, name)
        else:
            with _anonymous_file() as file:
                file.truncate(size)
                memory = mmap.mmap(file.fileno(), size)
                try:
                    socket.send_fds(self._sharing, [b"\0"], [file.fileno()])
                except OSError:  # The reply then reports the server's end.
                    self._process.kill()
        reply, message = self._request(device, "share", (size, name))
        self._write(message)
        return reply, memory

    def _request(self, device: int, method: str, arguments: tuple[object, ...]) -> tuple[Reply, bytes]:
        reply = Reply(self, next(self.numbers))
        self._replies[reply.number] = reply
        return reply, pickle.dumps((reply.number, device, method, arguments))

    def _write(self, message: bytes) -> None:
        with suppress(OSError):  # The reader reports the server's end.
            while message and not self.ending:
                message = message[self._pipes[0].write(message) :]

    def _read_replies(self) -> None:
        replies = io.BufferedReader(self._pipes[1])
        with suppress(Exception):
            while True:
                number, error, value = pickle.load(replies)
                self._replies.pop(number).resolve(error, value)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip()
        panic = _PANIC.search(log)
        cause = panic[1] if panic else log.rpartition("\n")[2] if status == 1 else f"status {status}"
        self.ending = f"wgpu's process ended: {' '.join(cause.split()):.300}"
        _worker().submit(self.close)

    def close(self) -> None:
        """Close this process's ends of the pipes. The server exits when no process has them open."""
        self.ending = self.ending or "a forked process cannot use its parent's wgpu device"
        for file in (*self._pipes, self._log):
            file.close()
        if sys.platform != "win32":
            self._sharing.close()


_workers: dict[int, Worker] = {}
_client: Client | None = None


def _worker() -> Worker:
    """Return the thread that starts servers and writes to them. A forked process needs its own."""
    return _workers.get(os.getpid()) or _workers.setdefault(os.getpid(), Worker())


def connect() -> Client:
    """Return this process's one client. Start a server first, if none is running."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise errors.DeviceError(
            "wgpu runs in a Python process of its own, and this program cannot start one"
        )
    try:
        return _worker().submit(_running_client).result()
    except OSError as error:
        raise errors.DeviceError(f"wgpu's process could not be started: {error}") from None


def _running_client() -> Client:
    global _client
    if not (_client and _client.is_running):
        _client = Client()
    return _client


def _leave_the_parents_server() -> None:
    _workers.clear()
    if _client:
        _client.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_parents_server)
