"""Which device to run on."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from d4r.errors import Error, InputError
from d4r.runtime.device import Backend, DeviceInfo, UnavailableError
from d4r.runtime.plugins import plugins

DRIVER_ADVICE = (
    "install your GPU's Vulkan driver (on Debian and Ubuntu: libvulkan1 with mesa-vulkan-drivers or "
    "NVIDIA's driver; on Windows it comes with the graphics driver)"
)

_PREFERRED = ("vulkan", "wgpu")
_KIND_RANK = {"discrete": 0, "integrated": 1, "software": 2}


class Choice(NamedTuple):
    backend: Backend
    info: DeviceInfo


def backends() -> list[Backend]:
    """Every backend but `cpu`, in the order in which `auto` tries them."""
    found = plugins().backends
    names = [name for name in _PREFERRED if name in found] + sorted(found.keys() - _PREFERRED)
    return [found[name] for name in names]


def devices_of(backend: Backend) -> list[Choice]:
    """A backend's devices. Whatever goes wrong in a plugin comes out as one of our errors."""
    try:
        return [Choice(backend, info) for info in backend.devices()]
    except Error:
        raise
    except Exception as error:
        raise UnavailableError(f"it failed to list its devices ({type(error).__name__}: {error})") from error


def select(backend: str | Backend, device: int | str | None) -> Choice | None:
    """The device that the user asked for, or None for the CPU. Only `auto` falls back."""
    if backend == "cpu":
        if device not in (None, 0):
            raise InputError(f"the cpu backend has no device {device!r}")
        return None
    if backend == "auto":
        return _automatic() if device is None else _matching(_all_devices(), device)
    named = _named(backend) if isinstance(backend, str) else backend
    try:
        choices = devices_of(named)
    except Error as error:
        raise UnavailableError(f"the {named.name} backend is not available: {error}") from error
    if device is None:
        return min(choices, key=lambda choice: _KIND_RANK[choice.info.kind])
    return _matching(iter(choices), device)


def _named(name: str) -> Backend:
    found = plugins()
    if name in found.backends:
        return found.backends[name]
    if name in found.failures:
        raise UnavailableError(f"the {name} plugin failed to load: {found.failures[name]}")
    names = ", ".join(["auto", *(each.name for each in backends()), "cpu"])
    raise UnavailableError(f"there is no backend called {name!r}; choose from {names}")


def _all_devices() -> Iterator[Choice]:
    for backend in backends():
        with suppress(Error):
            yield from devices_of(backend)


def _automatic() -> Choice | None:
    """Stops at the first discrete GPU, which saves starting the other backends' drivers."""
    integrated = None
    for choice in _all_devices():
        if choice.info.kind == "discrete":
            return choice
        if choice.info.kind == "integrated":
            integrated = integrated or choice
    return integrated


def _matching(choices: Iterator[Choice], device: int | str) -> Choice:
    for choice in choices:
        info = choice.info
        if device == info.index or (isinstance(device, str) and device.lower() in info.name.lower()):
            return choice
    raise InputError(f"no device matches {device!r}; `d4r devices` lists them")
