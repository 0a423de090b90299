"""Models by name and by address, from a server on this machine. The makers' own hosts are never reached."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import d4r
from d4r.formats.downloads import cache_folder
from d4r.loading import catalogue
from helpers import DATA, d4r_command

WEIGHTS = (DATA / "compact_zip.pth").read_bytes()
FILES = {
    "/a/x2.pth": WEIGHTS,
    "/a/x2%20copy.pth": WEIGHTS,
    "/a/..%2F..%2Fx2.pth": WEIGHTS,
    "/a/cut.pth": WEIGHTS,
    "/a/huge.pth": WEIGHTS,
    "/a/page.pth": b"<!DOCTYPE html><html><body>Sign in</body></html>",
    **{f"/a/{name}": (DATA / "exports" / name).read_bytes() for name in ("u_net.param", "u_net.bin")},
}


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/moved/x2.pth":
            self.send_response(302)
            self.send_header("Location", "/a/x2.pth")
            return self.end_headers()
        if self.path not in FILES:
            return self.send_error(404)
        missing = {"/a/cut.pth": 100, "/a/huge.pth": 1 << 40}.get(self.path, 0)
        self.send_response(200)
        self.send_header("Content-Length", str(len(FILES[self.path]) + missing))
        self.end_headers()
        return self.wfile.write(FILES[self.path])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def entry(server, monkeypatch):
    digest = hashlib.sha256(WEIGHTS).hexdigest()
    entry = catalogue.Entry("tiny-x2", 2, "tests", "d4r", "MIT", f"{server.url}/a/x2.pth", digest)
    monkeypatch.setattr(catalogue, "MODELS", {entry.name: entry})
    return entry


def cached_files():
    return [each for each in cache_folder().rglob("*") if each.is_file()]


@pytest.mark.parametrize(
    "path", ["a/x2.pth", "moved/x2.pth", "a/x2%20copy.pth", "a/..%2F..%2Fx2.pth", "a/u_net.param"]
)
def test_an_address_is_fetched_once(server, path):
    first, asked = d4r.load(f"{server.url}/{path}"), len(server.asked)
    assert d4r.load(f"{server.url}/{path}").graph.parameters == first.graph.parameters > 0
    assert len(server.asked) == asked and all(each.parent.parent == cache_folder() for each in cached_files())


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.pth", "answered 404"),
        ("cut.pth", "broke off"),
        ("page.pth", "web page"),
        ("huge.pth", "limit|larger"),
    ],
)
def test_a_failed_download_is_explained_and_not_kept(server, path, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(f"{server.url}/a/{path}")
    assert not cached_files()


def test_a_server_that_is_gone_is_explained(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(d4r.InputError, match="cannot be reached"):
        d4r.load(f"{server.url}/a/x2.pth")


def test_a_name_is_fetched_checked_and_listed(server, entry):
    def listed():
        return json.loads(d4r_command("models", "--json").stdout)["models"][0]["cached"]

    assert not listed()
    model = d4r.load("Tiny_x2")
    assert (model.name, model.licence, listed()) == ("tiny-x2", "MIT", True)
    assert re.search(r"tiny-x2 .* yes", d4r_command("models").stdout)
    d4r.load("tiny-x2")
    cached_files()[0].write_bytes(b"damaged")
    assert d4r.load("tiny-x2").architecture == "Compact" and len(server.asked) == 2


def test_a_file_with_another_digest_is_refused(entry):
    catalogue.MODELS[entry.name] = entry._replace(sha256="0" * 64)
    with pytest.raises(d4r.InputError, match="SHA-256"):
        d4r.load(entry.name)
    assert not cached_files()


def test_a_file_of_that_name_comes_first(server, entry):
    shutil.copy(DATA / "package_v1.d4r", entry.name)
    assert d4r.load(entry.name).name != entry.name and not server.asked


def test_a_mistyped_name_gets_the_nearest(entry):
    with pytest.raises(d4r.InputError, match="did you mean `tiny-x2`"):
        d4r.load("tinyx2")


def test_the_catalogue_has_only_secure_addresses_and_whole_digests():
    for name, each in catalogue.MODELS.items():
        assert catalogue.find(name) is each and each.url.startswith("https://")
        assert re.fullmatch("[0-9a-f]{64}", each.sha256)
