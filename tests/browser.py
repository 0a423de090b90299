"""Chromium with WebGPU on SwiftShader, and sites for it to open."""

import base64
import os
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from d4r.exports.web.server import SiteServer

_ARGUMENTS = [
    *("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"),
    *("--enable-features=Vulkan", "--use-vulkan=swiftshader", "--use-angle=swiftshader"),
    *("--disable-gpu-rasterization", "--disable-accelerated-2d-canvas"),  # These would compile shaders too.
]
_PRELUDE = """
window.d4r = await import("./d4r.js");
window.decode = ([text, width]) => new ImageData(new Uint8ClampedArray(Uint8Array.fromBase64(text)), width);
window.encode = ({data, width}) => [new Uint8Array(data).toBase64(), width];
"""


@contextmanager
def launched():
    # The tests' own Vulkan driver and layers are not for the browser.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("VK_", "LD_"))}
    if not (program := os.environ.get("D4R_TEST_CHROMIUM")):
        pytest.fail("needs Chromium: run `make test`, or name it in D4R_TEST_CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_ARGUMENTS, env=environment)


@contextmanager
def served(files):
    with SiteServer(files) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.url
        finally:
            server.shutdown()


@contextmanager
def opened(browser, files, before="", **options):
    """Open a site, after running a script in it. It must throw nothing, and ask no other server."""
    with served(files) as url, browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(300_000)
        page.on("pageerror", faults.append)
        page.on("request", lambda each: url[:-1] in each.url or faults.append(each.url))
        page.add_init_script(before)
        page.goto(url)
        yield page
        assert not faults


@contextmanager
def module_of(browser, files, before=""):
    """Give an empty page that has the module as `d4r`, and `decode` and `encode` for pictures."""
    with opened(browser, files | {"index.html": b"<!doctype html>"}, before) as page:
        page.evaluate(f"async () => {{{_PRELUDE}}}")
        yield page


def encoded(picture):
    channels = picture.shape[2]
    colour = np.broadcast_to(picture[..., :3], (*picture.shape[:2], 3))
    alpha = picture[..., 3] if channels == 4 else np.full(picture.shape[:2], 255, np.uint8)
    return [base64.b64encode(np.dstack([colour, alpha]).tobytes()).decode(), picture.shape[1]]


def decoded(text, width):
    return np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, width, 4)


def run(page, picture, values=None, **limits):
    """Return the module's result as RGBA. It must be told of its progress, up to the end."""
    script = """async ([picture, values, limits]) => {
        const model = await d4r.load("model/model.json", limits), shares = [];
        const onProgress = (stage, share) => stage === "running" && shares.push(share);
        const result = await model.run(decode(picture), {values, onProgress}).finally(() => model.destroy());
        return [encode(result), shares.at(-1)];
    }"""
    result, share = page.evaluate(script, [encoded(picture), values or {}, limits])
    assert share == pytest.approx(1)
    return decoded(*result)
