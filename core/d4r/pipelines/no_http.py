"""For `--preload` of `dask scheduler` and `dask worker`: closes the HTTP port, which TLS does not guard."""

from typing import Any


def dask_setup(server: Any) -> None:
    if listening := server.services.pop("dashboard", None):
        listening.stop()
    # A worker opens its port only after this is called.
    server.start_http_server = lambda *arguments, **options: None
