"""The exported page, as a visitor uses it."""

import io
import signal
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image, ImageCms
from playwright.sync_api import expect

import d4r
from browser import opened, served
from d4r.exports.web import site
from helpers import ROOT, d4r_command, d4r_process

HOSTILE = '<img src=x onerror="throw 1"></h1>'
CAT = Image.open(ROOT / "examples/chelsea.png").convert("RGB").crop((150, 90, 190, 120))
KEEP_DEVICES = """
const request = GPUAdapter.prototype.requestDevice;
GPUAdapter.prototype.requestDevice = async function (about) {
    return window.device = await request.call(this, about);
};
"""
expect.set_options(timeout=300_000)


def saved_as(form, image=CAT, **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def pick(page, name, content):
    expect(button := page.get_by_role("button", name="Open a picture")).to_be_enabled()
    with page.expect_file_chooser() as chooser:
        button.press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def save(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save PNG").click()
    return download.value.suggested_filename, Image.open(download.value.path())


def shown(page):
    return np.asarray(Image.open(io.BytesIO(page.locator("#viewer").screenshot())).convert("RGB"), int)


@pytest.fixture(scope="module")
def bicubic():
    model = d4r.load("bicubic")
    return site(d4r.Model(name=HOSTILE, architecture=HOSTILE, licence=HOSTILE, graph=model.graph))


def test_the_saved_picture_is_the_commands_upright_and_with_its_profile(browser, tmp_path):
    assert d4r_command("export", "picture", "--format", "web", "-o", tmp_path / "site").returncode == 0
    folder = tmp_path / "site"
    files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*.*")}
    (exif := Image.Exif())[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red, green = (profile.index(each) for each in (b"rXYZ", b"gXYZ"))
    profile = profile[:red] + b"gXYZ" + profile[red + 4 : green] + b"rXYZ" + profile[green + 4 :]
    sources = {
        "turned.jpg": saved_as("JPEG", exif=exif, icc_profile=profile, subsampling=0),
        "cat.png": saved_as("PNG", icc_profile=profile),
        "grey.png": saved_as("PNG", CAT.convert("L")),
    }
    with opened(browser, files) as page:
        for name, content in sources.items():
            (tmp_path / name).write_bytes(content)
            d4r_command("run", tmp_path / name, "-o", tmp_path / f"{name}.png", "--backend", "wgpu")
            expected = Image.open(tmp_path / f"{name}.png")
            pick(page, name, content)
            expect(page.get_by_role("status")).to_contain_text(f"to {expected.width}×{expected.height} in")
            expect(page.get_by_role("status")).to_contain_text(f"{name}:")
            suggested, found = save(page)
            assert suggested == f"{name[:-4]}-picture.png"
            assert found.info.get("icc_profile") == expected.info.get("icc_profile")
            np.testing.assert_allclose(np.asarray(found, int), expected.convert("RGB"), rtol=0, atol=1)
        expect(page.locator("#device")).to_contain_text("swiftshader, which is no GPU")


def test_dropped_and_pasted_pictures_keep_alpha_and_names_stay_text(browser, bicubic):
    faint = CAT.convert("RGBA")
    faint.putalpha(3)
    send = """([kind, name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name));
        dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: transfer})
                                      : new ClipboardEvent(kind, {clipboardData: transfer}));
    }"""
    with opened(browser, bicubic) as page:
        expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
        page.evaluate(send, ["drop", f"{HOSTILE}.png", [*saved_as("PNG")]])
        expect(page.get_by_role("status")).to_contain_text(f"{HOSTILE}.png: 40×30 to 80×60")
        opaque = np.asarray(save(page)[1])
        page.evaluate(send, ["paste", "faint.png", [*saved_as("PNG", faint)]])
        expect(page.get_by_role("status")).to_contain_text("faint.png: 40×30")
        page.evaluate(send, ["drop", HOSTILE, [*b"words"]])
        expect(page.get_by_role("alert")).to_contain_text(f"{HOSTILE} is no picture")
        np.testing.assert_array_equal(save(page)[1], np.dstack([opaque, np.full((60, 80), 3)]))
        assert page.locator("img").count() == 0


def test_it_works_by_keyboard_and_by_pointer_at_a_phones_width(browser, bicubic):
    with opened(browser, bicubic, viewport={"width": 340, "height": 640}) as page:
        expect(page.get_by_role("status")).to_have_text("Ready.")
        for key in ("Tab", "Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.get_by_role("status")).to_contain_text("sample.png: 256×176 to 512×352")
        assert page.evaluate("document.documentElement.scrollWidth") == 340

        page.locator("#view").focus()
        views = [shown(page)]
        for keys in ("+ + + + +", "ArrowRight", "0"):
            for key in keys.split():
                page.keyboard.press(key)
            views.append(shown(page))
        fitted, zoomed, panned, fitted_again = views
        assert min(np.abs(zoomed - each).mean() for each in (fitted, panned)) > 4
        assert np.abs(fitted - fitted_again).mean() < 1

        divider = page.get_by_role("slider")
        for key in ("Tab", "ArrowRight"):
            page.keyboard.press(key)
        expect(divider).to_have_attribute("aria-valuenow", "55")
        box = page.locator("#view").bounding_box()
        divider.drag_to(page.locator("#view"), target_position={"x": box["width"] / 4, "y": 100})
        expect(divider).to_have_attribute("aria-valuenow", "25")
        page.locator("#actual").click()
        page.mouse.wheel(0, -300)
        expect(page.locator("#actual")).to_have_text("200%")


def test_a_lost_device_is_named_and_the_page_recovers(browser, bicubic):
    with opened(browser, bicubic, KEEP_DEVICES) as page:
        expect(page.get_by_role("status")).to_have_text("Ready.")
        page.evaluate("device.destroy()")
        pick(page, "cat.png", saved_as("PNG"))
        expect(page.get_by_role("alert")).to_contain_text("The graphics device was lost")
        expect(page.get_by_role("button", name="Save PNG")).to_be_disabled()
        page.get_by_role("button", name="Try again").click()
        assert save(page)[1].size == (80, 60)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("delete Navigator.prototype.gpu", "This browser has no WebGPU"),
        ("GPU.prototype.requestAdapter = async () => null", "offers no WebGPU device"),
    ],
)
def test_a_browser_without_webgpu_is_told_so(browser, bicubic, script, words):
    with opened(browser, bicubic, script) as page:
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_role("button", name="Try the sample")).to_be_disabled()


def test_the_demo_serves_this_machine_alone_and_ends_quietly(browser):
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
    options = "--fx", "(brightness :factor gain)", "--set", "gain=0.5"
    with d4r_process("demo", *options, text=True, preexec_fn=listen) as demo:
        try:
            url = demo.stdout.readline().strip()
            assert urlsplit(url).hostname == "127.0.0.1"
            for path, host, status in [("/../LICENSE", "localhost", 404), ("/", "example.com", 403)]:
                connection = HTTPConnection(urlsplit(url).netloc)
                connection.request("GET", path, headers={"Host": host})
                assert connection.getresponse().status == status
            with browser.new_page() as page:
                page.set_default_timeout(300_000)
                page.goto(url)
                pick(page, "cat.png", saved_as("PNG"))
                np.testing.assert_allclose(save(page)[1], np.asarray(CAT) / 2, rtol=0, atol=0.51)
                page.get_by_label("gain").fill("1")
                page.keyboard.press("Enter")
                np.testing.assert_array_equal(save(page)[1], CAT)
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
        finally:
            demo.kill()
        assert "Traceback" not in demo.stderr.read()


def test_a_port_that_is_taken_is_named():
    with served({}) as url:
        result = d4r_command("demo", "-m", "bicubic", "--port", urlsplit(url).port)
    assert result.returncode == 2
    assert "cannot listen on port" in result.stderr
