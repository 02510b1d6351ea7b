"""Only one rank asks the Hub, which is a server of the test's own."""

import hashlib
import http.server
import json
import sys
import threading

import torch

from devkit.models.config.tokenizer import bytes_tokenizer
from tests.support import harness, model_kit

_COMMIT = "c" * 40


class _Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder` as acme/model, and notes the tokens, by which the ranks differ."""

    def do_GET(self):
        self.server.askers.add(self.headers.get("Authorization"))
        path, status = self.path.partition("?")[0], 200
        file = self.server.folder / path.rpartition("/")[2]
        if "/tree/" in path:
            content = b"[]"
        elif path.startswith("/api/"):
            content = json.dumps({"id": "acme/model", "sha": _COMMIT, "siblings": []}).encode()
        else:
            status, content = (200, file.read_bytes()) if file.is_file() else (404, b"")
        self.send_response(status)
        headers = {"X-Repo-Commit": _COMMIT, "ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *args): ...


# A new process, because the Hub's address is read on import. Ranks 0 and 1 share a cache, and so do ranks 2 and 3.
_SCRIPT = """
import os, sys, torch, devkit
from huggingface_hub import constants
from devkit.models.weights import hub_broadcast
from devkit.models.weights.build import whole_model

def main(rt, folder):
    constants.HF_HUB_CACHE, hub_broadcast.CHUNK_BYTES = f"{folder}/host-{rt.rank // 2}", 10_000
    os.environ.update(HF_TOKEN=f"rank-{rt.rank}", DEVKIT_CACHE=f"{folder}/cache-{rt.rank // 2}")
    spec = hub_broadcast.resolve_model_once(rt, devkit.Settings(model="acme/model", pretrained=True))
    weights = whole_model(spec, pretrained=True, seed=0).state_dict()
    torch.save((spec.weights_digest, spec.tokenizer.get_vocab(), weights), f"{folder}/result-{rt.rank}")

if __name__ == "__main__":
    slow = ["devkit.models.weights.hub_broadcast", "devkit.models.weights.build"]
    slow.append("transformers.models.llama.modeling_llama")
    devkit.launch(main, sys.argv[1], backend="cpu", spawn=4, preload=slow)
"""


def test_one_rank_asks_and_hosts_with_other_caches_get_the_files(tmp_path):
    model = model_kit.save("llama", tmp_path / "served")
    (tmp_path / "script.py").write_text(_SCRIPT)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as hub:
        hub.folder, hub.askers = tmp_path / "served", set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "NO_PROXY": "127.0.0.1"}
        result = harness.run_command([sys.executable, tmp_path / "script.py", tmp_path], env=env, timeout=400)
        hub.shutdown()
    assert result.returncode == 0, result.output
    assert hub.askers - {None} == {"Bearer rank-0"}
    digests, vocabularies, weights = zip(*(torch.load(tmp_path / f"result-{rank}") for rank in range(4)), strict=True)
    assert len(set(digests)) == 1 and list(vocabularies) == [bytes_tokenizer().get_vocab()] * 4
    torch.testing.assert_close(list(weights), [model.state_dict()] * 4, rtol=0, atol=0)
