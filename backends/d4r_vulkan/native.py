"""Statuses and lifetimes for the `vulkan` package, which raises on every result but success."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import vulkan as vk

from d4r.device.contract import Resource
from d4r.errors import DeviceError

Handle = Any


@contextmanager
def checked(action: str) -> Iterator[None]:
    try:
        yield
    except (vk.VkError, vk.VkException) as error:
        raise DeviceError(f"Vulkan could not {action}: {type(error).__name__}") from error


class Owner(Resource):
    """Destroys the handles that it created, last first, when it is closed or its making fails."""

    def __init__(self, device: Handle) -> None:
        self.device = device
        self._handles = ExitStack()

    @contextmanager
    def making(self, what: str) -> Iterator[None]:
        try:
            with checked(what):
                yield
        except BaseException:
            self.close()
            raise

    def own(self, handle: Handle, destroy: Callable[..., None]) -> Handle:
        self._handles.callback(destroy, self.device, handle, None)
        return handle

    def create(self, kind: str, **settings: Any) -> Handle:
        """vkCreateKIND with a VkKINDCreateInfo of these settings."""
        info = getattr(vk, f"Vk{kind}CreateInfo")(**settings)
        return self.own(
            getattr(vk, f"vkCreate{kind}")(self.device, info, None), getattr(vk, f"vkDestroy{kind}")
        )

    def close(self) -> None:
        self._handles.close()
