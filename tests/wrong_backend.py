"""A plugin that is wrong on purpose: WGSL with one fault, which the variable FAULT names."""

import os

from d4r import DeviceError, plugin
from d4r_wgpu import WgpuBackend


class WrongBackend(WgpuBackend):
    name = "wrong"
    compiled = 0

    def compile(self, kernel, target):
        source, (fault, _, place) = plugin.emit_wgsl(kernel), os.environ["FAULT"].partition(":")
        self.compiled += 1
        if fault == "crash":
            raise DeviceError("the card fell off the bus")
        if fault == "tokens":
            source = source.replace("6.28125f", "1.0f")
        if self.compiled == int(place):
            source = source.replace("fma(", "wrong_fma(")
            value = {"drift": "fma(a, b * 1.1, c)", "nan": "fma(a, b, c) / (a - a) * 0.0"}[fault]
            source += f"fn wrong_fma(a: vec4f, b: vec4f, c: vec4f) -> vec4f {{ return {value}; }}"
        return source.encode()


@plugin.hookimpl
def d4r_backends():
    return [WrongBackend()]
