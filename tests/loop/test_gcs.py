"""gs:// through gcsfs, against an emulator on loopback. It needs `pip install gcsfs gcp-storage-emulator`."""

import socket
import sys
import urllib.request
from importlib.util import find_spec

import pytest

from tests.support import checkpoint_kit as kit
from tests.support import harness


@pytest.fixture
def env(tmp_path):
    """Anonymous, and without the experimental client, which asks Google's own hosts about each bucket."""
    if not (find_spec("gcsfs") and find_spec("gcp_storage_emulator")):
        pytest.skip("needs gcsfs and gcp-storage-emulator")
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
            **dict.fromkeys(["FSSPEC_GS_TOKEN", "FSSPEC_GCS_TOKEN"], "anon"),
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], f"127.0.0.1:{port}"),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
        }


@pytest.mark.slow
def test_a_run_and_its_data_move_between_blank_machines(tmp_path, env):
    def devkit(*words, disk):
        command = [sys.executable, "-m", "devkit", *words]
        result = harness.run_command(command, env=env | {"DEVKIT_CACHE": tmp_path / disk}, cwd=harness.ROOT)
        assert result.returncode == 0, result.output
        return result.stdout

    flags = ("--schedule", "constant", "--warmup-steps", 0)
    kit.train(tmp_path / "local", *flags)
    upload = f"{env['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/bucket/o?uploadType=media&name=data/tokens.bin"
    content, headers = (tmp_path / "tokens.bin").read_bytes(), {"Content-Type": "application/octet-stream"}
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urllib.request.Request(upload, content, headers))
    command = kit.command(tmp_path / "unused", *flags, "--out", "gs://bucket/run", "--keep", 1, data="gs://bucket/data")
    devkit(*command, "--steps", 4, disk="first")
    assert "Resuming from gs://bucket/run/checkpoints/step-00000004" in devkit(*command, disk="second")
    devkit("checkpoint", "export", "gs://bucket/run", tmp_path / "exported", disk="third")
    weights = [folder / "model.safetensors" for folder in (tmp_path / "exported", tmp_path / "local" / "model")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
