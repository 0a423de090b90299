"""A Dask cluster for one run, which only the process that started it can use."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import dask.config
from distributed import Nanny, Scheduler, Security, SpecCluster, Worker

from d4r.engine.sessions import thread_count


class _WithoutHttp:
    """Dask serves HTTP to anyone, even with TLS and without a dashboard, and has no option against it."""

    def start_http_server(self, *arguments: object, **options: object) -> None:
        pass


class _Scheduler(_WithoutHttp, Scheduler):  # type: ignore[misc]
    pass


class _Worker(_WithoutHttp, Worker):  # type: ignore[misc]
    pass


@contextmanager
def local_cluster(workers: int) -> Iterator[SpecCluster]:
    """Every port asks for a certificate that is made here, and is forgotten afterwards."""
    security = Security.temporary()
    shared = {"host": "127.0.0.1", "protocol": "tls://", "security": security, "dashboard": False}
    # Dask would give a worker up for good if, 15 s after one death, it were just restarting from another.
    patience = {"distributed.deploy.lost-worker-timeout": "365 days"}
    # Workers import from their scratch folder, which by default lies in one that all users share.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, dask.config.set(patience):
        own = {"worker_class": _Worker, "nthreads": 1, "memory_limit": 0, "local_directory": scratch}
        # Dask would leave each worker one thread for the cpu backend.
        own["env"] = {"OMP_NUM_THREADS": str(max(1, thread_count() // (workers or 1)))}
        worker = {"cls": Nanny, "options": shared | own | {"silence_logs": logging.CRITICAL}}
        with SpecCluster(
            scheduler={"cls": _Scheduler, "options": shared | {"port": 0}},
            workers=dict.fromkeys(range(workers), worker),
            security=security,
            silence_logs=logging.CRITICAL,
        ) as started:
            yield started
