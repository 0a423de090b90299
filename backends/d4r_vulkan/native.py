"""Statuses and lifetimes for the `vulkan` package, which raises on every result but success."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import vulkan as vk

from d4r.device.contract import Resource
from d4r.errors import DeviceError, DeviceLostError, OutOfMemoryError

Handle = Any


_CAUSES = {
    vk.VkErrorDeviceLost: DeviceLostError,
    vk.VkErrorOutOfDeviceMemory: OutOfMemoryError,
    vk.VkErrorOutOfHostMemory: OutOfMemoryError,
}


@contextmanager
def checked(action: str, otherwise: type[DeviceError] = DeviceError) -> Iterator[None]:
    try:
        yield
    except (vk.VkError, vk.VkException) as error:
        raise _CAUSES.get(type(error), otherwise)(
            f"Vulkan could not {action}: {type(error).__name__}"
        ) from error


def check(status: int, action: str) -> None:
    """Check the status of a function that was called bare, as those are that run for each frame."""
    if status != vk.VK_SUCCESS:
        with checked(action):
            raise vk.exception_codes.get(status, vk.VkErrorUnknown)


def function(device: Handle, name: str) -> Any:
    """Return an extension's function, bare."""
    return vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))


class Owner(Resource):
    """Destroys the handles that it created, last first, when it is closed or its making fails."""

    def __init__(self, device: Handle) -> None:
        self.device = device
        self._handles = ExitStack()

    @contextmanager
    def making(self, what: str, otherwise: type[DeviceError] = DeviceError) -> Iterator[None]:
        try:
            with checked(what, otherwise):
                yield
        except BaseException:
            self.close()
            raise

    def own(self, handle: Handle, destroy: Callable[..., None]) -> Handle:
        self._handles.callback(destroy, self.device, handle, None)
        return handle

    def create(self, kind: str, **settings: Any) -> Handle:
        """Call vkCreateKIND with a VkKINDCreateInfo of these settings."""
        info = getattr(vk, f"Vk{kind}CreateInfo")(**settings)
        return self.own(
            getattr(vk, f"vkCreate{kind}")(self.device, info, None), getattr(vk, f"vkDestroy{kind}")
        )

    def close(self) -> None:
        self._handles.close()
