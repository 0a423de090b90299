"""Which device to run on."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from d4r.errors import Error, InputError
from d4r.runtime.device import Backend, DeviceInfo, UnavailableError
from d4r.runtime.plugins import plugins

DRIVER_ADVICE = (
    "install your GPU's Vulkan driver (on Debian and Ubuntu: libvulkan1 with mesa-vulkan-drivers or "
    "NVIDIA's driver; on Windows it comes with the graphics driver)"
)

_PREFERRED = ("vulkan", "hip", "wgpu")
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
        choices = [Choice(backend, info) for info in backend.devices()]
    except Error:
        raise
    except Exception as error:
        raise UnavailableError(f"it failed to list its devices ({type(error).__name__}: {error})") from error
    if not choices:
        raise UnavailableError("it has no device")
    return choices


def select(backend: str | Backend, device: int | str | None) -> Choice | None:
    """The device that the user asked for, or None for the CPU. Only `auto` falls back."""
    if backend == "cpu":
        if device not in (None, 0):
            raise InputError(f"the cpu backend has no device {device!r}")
        return None
    if backend == "auto":
        return _automatic() if device is None else _matching(_all_devices(), device)
    choices = _devices_or_reason(named(backend) if isinstance(backend, str) else backend)
    if device is None:
        return min(choices, key=lambda choice: _KIND_RANK[choice.info.kind])
    return _matching(choices, device)


def every_match(backend: str, device: int | str | None) -> list[Choice]:
    """Every device that the options allow, software ones too."""
    if backend == "cpu":
        return []
    choices = list(_all_devices()) if backend == "auto" else _devices_or_reason(named(backend))
    if device is None:
        return choices
    return [choice for choice in choices if _matches(choice.info, device)] or [_matching(choices, device)]


def _devices_or_reason(backend: Backend) -> list[Choice]:
    try:
        return devices_of(backend)
    except Error as error:
        raise UnavailableError(f"the {backend.name} backend is not available: {error}") from error


def named(name: str) -> Backend:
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


def _matches(info: DeviceInfo, device: int | str) -> bool:
    return device == info.index or (isinstance(device, str) and device.lower() in info.name.lower())


def _matching(choices: Iterable[Choice], device: int | str) -> Choice:
    for choice in choices:
        if _matches(choice.info, device):
            return choice
    raise InputError(f"no device matches {device!r}; `d4r devices` lists them")
