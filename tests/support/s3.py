"""An S3 server on loopback (moto), in a thread of the test's process, with faults that a test can switch on."""

import io
import logging
import os
import threading
import uuid
from contextlib import contextmanager

import pytest

from devkit.core.bucket import Bucket

SECRET = "made-up-secret-key"


class Server:
    """`fault(method, path)` may wait, and may return "error" for a 503, or "cut" to drop the request half read."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.fault = None
        self.requests, self.bytes_sent = [], 0
        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.port}"

    def close(self):
        self._server.shutdown()

    def _serve(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        fault = self.fault(*request) if self.fault else None
        if fault == "cut":
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0) // 2)
            environ["werkzeug.socket"].shutdown(2)
            raise ConnectionResetError
        if fault == "error":
            start_response("503 Service Unavailable", [])
            return [b"<Error><Code>ServiceUnavailable</Code><Message>down</Message></Error>"]
        length = int(environ.get("CONTENT_LENGTH") or 0)
        body = environ["wsgi.input"].read(length)
        if len(body) < length:  # The client was killed. S3 stores nothing then.
            raise ConnectionResetError
        environ["wsgi.input"] = io.BytesIO(body)
        with self._lock:  # moto's state is not safe for threads.
            self.requests.append(request)
            answer = list(self._app(environ, start_response))
            self.bytes_sent += sum(map(len, answer))
            return answer


@contextmanager
def serving():
    """Every client of this process and its jobs gets the loopback endpoint and made-up keys, and asks nobody else."""
    server = Server()
    variables = {
        **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"], server.endpoint),
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": 1,  # so that our own retries are what is tested
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield server
    server.close()


def new_url():
    """The URL of a run in a new, empty bucket."""
    name = f"b{uuid.uuid4().hex}"
    Bucket(f"s3://{name}")._fs.mkdir(name)
    return f"s3://{name}/runs/one"


def upload(folder, url):
    bucket = Bucket(url)
    for path in folder.rglob("*"):
        if path.is_file():
            bucket.write(str(path.relative_to(folder)), path.read_bytes())


def contents(url):
    bucket = Bucket(url)
    return {name: bucket.read(name) for name in bucket.list() if not name.startswith(".lease")}


def saved_steps(url):
    names = Bucket(url).list("checkpoints")
    return sorted(int(name[17:25]) for name in names if name.endswith("manifest.json") and "/step-" in name)
