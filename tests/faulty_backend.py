"""A backend whose devices fail when told to. They are all one real device underneath."""

import time
from collections import Counter
from dataclasses import replace

from d4r import DeviceError, plugin
from d4r_wgpu import WgpuBackend

CALLS = ("open", "load", "record", "submit", "wait", "mapped", "allocate", "allocate_staging", "close")


class FaultyBackend(plugin.Backend):
    """`fails(device, call, count)` says whether a device is lost at the count-th such call, from 1."""

    name = "faulty"

    def __init__(self, fails=lambda *_: False, *, names=("card",), memory=(), delays=(), real=None):
        self.real, self.fails, self.names = real or WgpuBackend(), fails, names
        self.memory, self.delays = dict(memory), dict(delays)
        self.calls, self.held, self.open_resources = Counter(), Counter(), 0

    def devices(self):
        info = self.real.devices()[0]
        return [replace(info, index=at, name=name, kind="integrated") for at, name in enumerate(self.names)]

    def open(self, info):
        return FaultyDevice(self, info.index)

    def compile(self, kernel, target):
        return self.real.compile(kernel, target)


class FaultyDevice(plugin.Device):
    def __init__(self, backend, index):
        self._backend, self._index, self._is_lost = backend, index, False
        self._check("open")
        self._real = self._watched(backend.real.open(backend.real.devices()[0]))

    def _check(self, call):
        backend = self._backend
        backend.calls[self._index, call] += 1
        self._is_lost |= backend.fails(self._index, call, backend.calls[self._index, call])
        if self._is_lost:
            raise DeviceError(f"lost in {call}")

    def _watched(self, resource, size=0):
        backend = self._backend
        backend.open_resources += 1
        backend.held[self._index] += size

        def watch(call, real):
            def before():
                self._check(call)
                return real()

            def after():
                real()
                time.sleep(backend.delays.get(self._index, 0) if call == "wait" else 0)
                if call == "close":
                    backend.open_resources -= 1
                    backend.held[self._index] -= size
                self._check(call)

            return after if call in ("wait", "close") else before

        for call in filter(lambda each: hasattr(resource, each), ("submit", "wait", "mapped", "close")):
            setattr(resource, call, watch(call, getattr(resource, call)))
        return resource

    def allocate(self, size):
        self._check("allocate")
        if self._backend.held[self._index] + size > self._backend.memory.get(self._index, 1 << 40):
            raise DeviceError("no memory")
        return self._watched(self._real.allocate(size), size)

    def allocate_staging(self, size, direction):
        self._check("allocate_staging")
        return self._watched(self._real.allocate_staging(size, direction))

    def load(self, kernel, code):
        self._check("load")
        return self._watched(self._real.load(kernel, code))

    def record(self, commands, *, timed=False):
        self._check("record")
        return self._watched(self._real.record(commands, timed=timed))

    def close(self):
        self._real.close()
