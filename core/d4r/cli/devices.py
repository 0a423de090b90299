"""`d4r devices`."""

from typing import Any

from d4r.cli import common
from d4r.device.selection import Choice, backends, devices_of
from d4r.discovery import plugins
from d4r.engine.cpu import CpuExecutor
from d4r.engine.host import HostExecutor
from d4r.errors import Error

_ON_THE_HOST = [
    {
        "backend": backend,
        "index": 0,
        "name": name,
        "kind": "software",
        "driver": "",
        "memory": None,
        "matrix": None,
    }
    for backend, name in (("cpu", CpuExecutor.name), ("reference", HostExecutor.name))
]


def _describe(choice: Choice) -> dict[str, Any]:
    info, units = choice.info, choice.info.target.matrix
    return {
        "backend": choice.backend.name,
        "index": info.index,
        "name": info.name,
        "kind": info.kind,
        "driver": info.driver,
        "memory": info.memory,
        "matrix": units and f"{units.m}x{units.n}x{units.k}",
    }


def devices(as_json: common.JsonOption = False) -> None:
    """List the devices of every backend, and why a backend has none."""
    found, unavailable = [], dict(plugins().failures)
    for backend in backends():
        try:
            found += [_describe(choice) for choice in devices_of(backend)]
        except Error as error:
            unavailable[backend.name] = str(error)
    found += _ON_THE_HOST
    if as_json:
        common.print_json({"devices": found, "unavailable": unavailable})
        return
    shown = [each | {"memory": each["memory"] and f"{each['memory'] / 2**30:.0f} GiB"} for each in found]
    rows = [["" if value is None else value for value in each.values()] for each in shown]
    common.print_table(("backend", "device", "name", "kind", "driver", "memory", "matrix tiles"), rows)
    for name, reason in unavailable.items():
        print(common.printable(f"{name} is not available: {reason}"))
