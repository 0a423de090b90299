"""hf:// addresses, through the real client and a hub of our own on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import numpy as np
import onnx
import pytest

import d4r
from helpers import DATA, d4r_command

CONTENT = (DATA / "compact_zip.pth").read_bytes()
PAIR = {
    "pair.param": b"7767517\n2 2\nInput in 0 1 x\nConvolution c 1 1 x y 0=3 1=1 6=9\n",
    "pair.bin": bytes(4 + 4 * 9),
    # The same two layers as words: type, inputs, outputs, blobs, and settings that end with -233.
    "words.param.bin": np.array(
        [7767517, 2, 2, 16, 0, 1, 0, -233, 6, 1, 1, 0, 1, 0, 3, 1, 1, 6, 9, -233], "<i4"
    ).tobytes(),
    "words.bin": bytes(4 + 4 * 9),
}


class Hub(BaseHTTPRequestHandler):
    files: ClassVar = dict(PAIR)
    breaks: ClassVar = {"once.pth": 1, "always.pth": 1000}

    def do_HEAD(self):
        is_found = self.path.startswith(
            ("/someone/models/resolve/main/small/", "/someone/models/resolve/v1/")
        )
        self.name = self.path.rpartition("/")[2]
        self.content = self.files.get(self.name, CONTENT)
        self.send_response(200 if is_found else 403 if "gated" in self.path else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(self.name.encode()).hexdigest()}"')
        self.send_header("Content-Length", 3 << 30 if "huge" in self.path else len(self.content) * is_found)
        if not is_found:
            code = "EntryNotFound" if "/someone/" in self.path else "RepoNotFound"
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else code)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.breaks.get(self.name):
            self.breaks[self.name] -= 1
        else:
            self.wfile.write(self.content)

    def log_message(self, *_):
        pass


def with_external_data():
    weight = onnx.numpy_helper.from_array(np.ones((3, 3, 1, 1), np.float32), "weight")
    content = weight.raw_data
    onnx.external_data_helper.set_external_data(weight, "any-name.weights")
    weight.ClearField("raw_data")
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1,3,h,w] x) => (float[1,3,h,w] y) '
        "{y = Conv(x, weight)}"
    )
    proto.graph.initializer.append(weight)
    return {"net.onnx": proto.SerializeToString(), "any-name.weights": content}


def test_external_data_may_lie_among_the_shared_blobs(tmp_path):
    (snapshot := tmp_path / "models--someone--models/snapshots/commit").mkdir(parents=True)
    for name, content in with_external_data().items():
        (blob := tmp_path / "blobs" / name[:2] / "hash").parent.mkdir(parents=True)
        blob.write_bytes(content)
        (snapshot / name).symlink_to(blob)
    assert d4r.load(snapshot / "net.onnx").architecture == "ONNX"


def test_a_model_is_fetched_and_then_cached(tmp_path):
    Hub.files |= with_external_data()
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
            ("someone/models/small/words.param.bin", 0, "ncnn"),
            ("someone/models/small/net.onnx", 0, "ONNX"),
            ("someone/models/small/once.pth", 0, "Compact"),
            ("someone/models/small/always.pth", 2, "broke off"),
            ("someone/gated/x2.pth", 2, "is gated"),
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
