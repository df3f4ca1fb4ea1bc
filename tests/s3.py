"""S3 on loopback, which counts its requests and fails those that a test chooses.

    with serve() as s3:
        s3.fail("GET", "safetensors", times=2)          # 503, twice
        s3.fail(fault="cut", chance=0.1, times=10**6)   # at random, from `s3.random`

Other processes reach it inside `client(s3.endpoint)`.
"""

import contextlib
import dataclasses
import logging
import os
import random
import re
import threading
from unittest import mock

import pytest

from evtrain.checkpoint.storage import Folder

# A status refuses the request. "lost" carries it out, and then answers 500. "cut" sends half of
# the body that it promised, and "flip" changes a bit of it.
FAULTS = (503, 500, "lost", "cut", "flip")
_CODES = {503: "ServiceUnavailable", 500: "InternalError", 403: "AccessDenied"}


def environment(endpoint):
    return mock.patch.dict(
        os.environ,
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_MAX_ATTEMPTS="1",  # so that each fault gets past botocore
    )


@dataclasses.dataclass
class Rule:
    method: str
    pattern: str
    fault: int | str
    times: int
    chance: float
    after: int
    hits: int = 0


class Server:
    """`requests` has the method and the path with its query, of each request so far."""

    def __init__(self, app):
        self._app, self._lock = app, threading.Lock()
        self.rules, self.requests, self.random = [], [], random.Random(0)
        self.endpoint = None

    def fail(self, method="", pattern="", fault=503, times=1, chance=1.0, after=0):
        """`method` and `pattern` are regular expressions. The first `after` that fit them pass."""
        self.rules.append(rule := Rule(method, pattern, fault, times, chance, after))
        return rule

    def reset(self):
        self.rules, self.requests = [], []

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        request = Request(environ)
        with self._lock:  # moto is not safe for threads
            fault = self._choose(request.method, request.full_path)
            if fault in _CODES:
                request.get_data()
            else:
                response = Response.from_app(self._app, environ, buffered=True)
        if fault in _CODES or fault == "lost":
            status = 500 if fault == "lost" else fault
            body = f"<Error><Code>{_CODES[status]}</Code><Message>Injected</Message></Error>"
            response = Response(body, status, mimetype="application/xml")
        elif fault and (body := response.get_data()):
            spoiled = (
                body[: len(body) // 2] if fault == "cut" else body[:-1] + bytes([body[-1] ^ 1])
            )
            response.response = [spoiled]
        return response(environ, start_response)

    def _choose(self, method, path):
        self.requests.append((method, path))
        for rule in self.rules:
            fits = re.match(rule.method, method) and re.search(rule.pattern, path)
            if fits and rule.after:
                rule.after -= 1
            elif fits and rule.hits < rule.times and self.random.random() < rule.chance:
                rule.hits += 1
                return rule.fault
        return None


@contextlib.contextmanager
def serve():
    """A server with an empty `s3://bucket`, and this process's environment pointed at it."""
    moto = pytest.importorskip("moto.server")
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(moto.create_backend_app("s3"))
    http = make_server("127.0.0.1", 0, server, threaded=True)
    server.endpoint = f"http://127.0.0.1:{http.port}"
    (thread := threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True)).start()
    try:
        with client(server.endpoint):
            Folder("s3://bucket").system.mkdir("bucket")
            yield server
    finally:
        http.shutdown()
        thread.join()
        s3_backends.reset()


@contextlib.contextmanager
def client(endpoint):
    """For a process that may have used another server: fsspec keeps its clients."""
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()
    with environment(endpoint):
        yield
