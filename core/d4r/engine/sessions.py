"""onnxruntime's sessions, made safe for Ctrl-C and for forks. All of them take memory from one arena."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from d4r.errors import CompileError, InputError
from d4r.formats.onnx_export.values import Net
from d4r.worker import Worker

_ONLY_FATAL = 4
"""onnxruntime would print each error that it also raises."""

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def thread_count() -> int:
    """Return OMP_NUM_THREADS, as NumPy's BLAS takes it, or else the processors that this process may use."""
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(int(given), usable) if given.isdecimal() and int(given) else usable


@cache
def _library() -> Any:
    # `disable_telemetry_events` comes too late to stop the first report, and the identifier stored with it.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        library = import_module("onnxruntime")
    except ImportError as error:
        raise InputError(
            f"the cpu backend needs onnxruntime ({error}); `pip install onnxruntime`, or use the slow "
            "reference backend"
        ) from None
    library.disable_telemetry_events()
    memory = library.OrtMemoryInfo(
        "Cpu", library.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, library.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # The program that uses d4r has registered an arena already.
        library.create_and_register_allocator(memory, library.OrtArenaCfg({}))
    return library


def _open(file: bytes, threads: int) -> Any:
    options = _library().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
    # A pattern would be allocated in the second run, on top of what the first one took.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # Threads that spin would take the cores from codecs, and from a cluster's other workers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return _library().InferenceSession(file, options, ["CPUExecutionProvider"], enable_fallback=False)


def free_spare_memory() -> None:
    """Hand back what the arena holds and no tensor uses. Only the end of a run can do that."""
    if _library.cache_info().currsize:
        net, options = Net(), _library().RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        with suppress(Exception):  # A program's own allocator need not be one that shrinks.
            _open(net.file({"nothing": (net.value(0), [])}), 1).run(None, {}, options)


class Session:
    """It is opened by its first run, and again in a forked child."""

    def __init__(self, file: bytes) -> None:
        self._file = file
        self._opened: Any = None
        self._worker: Worker | None = None
        _sessions.add(self)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """The results lie in the arena until they are dropped."""
        options = _library().RunOptions()
        options.log_severity_level = _ONLY_FATAL
        # Python handles no signal while its main thread is in a library.
        self._worker = self._worker or Worker()
        call = self._worker.submit(lambda: self._run(inputs, options))
        try:
            return call.result()
        finally:
            if not call.is_done:
                options.terminate = True
                with suppress(Exception):
                    call.result()

    def _run(self, inputs: Mapping[str, NDArray[Any]], options: Any) -> list[NDArray[Any]]:
        try:
            self._opened = self._opened or _open(self._file, thread_count())
            return list(self._opened.run(None, inputs, options))
        except MemoryError:
            raise
        except Exception as error:  # Its errors have no base class of their own.
            if "bad_alloc" in str(error) or "Failed to allocate" in str(error):
                raise MemoryError(str(error)) from None
            raise CompileError(f"onnxruntime failed ({str(error).strip():.300})") from None

    def disown(self) -> None:
        """Forget the parent's session without ever destroying it, which would wait for its threads."""
        if self._opened:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._opened))
        self._opened = self._worker = None


def _after_fork() -> None:
    for session in _sessions:
        session.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
