"""hf:// addresses, through the real client and a hub of our own on the loopback interface."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import d4r
from helpers import DATA, d4r_command

CONTENT = (DATA / "compact_zip.pth").read_bytes()
PAIR = {
    "pair.param": b"7767517\n2 2\nInput in 0 1 x\nConvolution c 1 1 x y 0=3 1=1 6=9\n",
    "pair.bin": bytes(4 + 4 * 9),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_found = self.path.startswith(
            ("/someone/models/resolve/main/small/", "/someone/models/resolve/v1/")
        )
        self.content = PAIR.get(self.path.rpartition("/")[2], CONTENT)
        self.send_response(200 if is_found else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(self.content)}"')
        self.send_header("Content-Length", 3 << 30 if "huge" in self.path else len(self.content) * is_found)
        if not is_found:
            self.send_header("X-Error-Code", "EntryNotFound" if "/someone/" in self.path else "RepoNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)

    def log_message(self, *_):
        pass


def test_a_model_is_fetched_and_then_cached(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        for address, status, message in [
            ("someone/models/small/x2.pth", 0, "Compact"),
            ("someone/models@v1/x2.pth", 0, "Compact"),
            ("someone/models/small/pair.param", 0, "ncnn"),
            ("someone/models/missing.pth", 2, "no such file"),
            ("nobody/models/x2.pth", 2, "no such repository"),
            ("someone/models/small/huge.pth", 2, "the limit for a model"),
        ]:
            done = d4r_command("inspect", f"hf://{address}", **environment)
            assert done.returncode == status and message in done.stdout + done.stderr
        server.shutdown()
    for name, status in (("x2.pth", 0), ("other.pth", 2)):
        done = d4r_command("inspect", f"hf://someone/models/small/{name}", HF_HUB_OFFLINE="1", **environment)
        assert done.returncode == status


@pytest.mark.parametrize(
    "address", ["hf://", "hf://owner/repository", "hf://owner/repository/../x", "hf:///a/b"]
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(d4r.InputError, match="OWNER/REPO/FILE"):
        d4r.load(address)
