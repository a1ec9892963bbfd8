"""moto's S3 server on loopback, behind a proxy that can fail as a store does.

python -m tests.bucket    # Prints the server's address, and serves until its input ends.
"""

import contextlib
import http.client
import http.server
import io
import logging
import os
import secrets
import subprocess
import sys
import threading
from pathlib import Path

from tests.processes import process

KEYS_IN_TESTS = 10  # To a page. Storing more than the usual thousand takes half a minute.

# So that no client looks for real keys, asks a metadata server, or reaches beyond this machine.
NO_CLOUD = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@contextlib.contextmanager
def server(page=1000):
    """Yield the `host:port` of a new one, whose listings have so many keys to a page."""
    env = os.environ | NO_CLOUD | {"MOTO_S3_DEFAULT_MAX_KEYS": str(page)}
    options = {"stdin": subprocess.PIPE, "stderr": None, "cwd": Path(__file__).parents[1]}
    with process("-m", "tests.bucket", env=env, **options) as served:
        yield served.stdout.readline().strip()


def make_bucket(address, name=None):
    name = name or f"bucket-{secrets.token_hex(4)}"
    connection = http.client.HTTPConnection(address)
    with contextlib.closing(connection):
        connection.request("PUT", f"/{name}")
        assert connection.getresponse().status == 200
    return f"s3://{name}"


def variables(address):
    return NO_CLOUD | {"AWS_ENDPOINT_URL": f"http://{address}"}


@contextlib.contextmanager
def proxy(address, orders):
    """Yield its address. From the first data file on, it does what the file `orders` says."""
    ended, has_begun, lost = threading.Event(), threading.Event(), set()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not (order := orders.read_text() if orders.exists() else ""):
                has_begun.clear()
            elif self.command != "GET" and ".distcp" in self.path:
                has_begun.set()
            if not has_begun.is_set():
                return self.forward(body)
            self.close_connection = True
            if order == "loses answers":  # The client then sends each file again.
                is_first = self.command == "PUT" and self.path not in lost
                lost.update([self.path] * is_first)
                return self.forward(body, answers=not is_first)
            if order == "errors":
                return self.send_error(500)
            return ended.wait(60 if order == "stalls" else 0)

        def forward(self, body, answers=True):
            with contextlib.closing(http.client.HTTPConnection(address)) as upstream:
                headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
                upstream.request(self.command, self.path, body, headers)
                data = (response := upstream.getresponse()).read()
            if not answers:
                return
            self.send_response_only(response.status)
            for pair in response.getheaders():
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{listening.server_port}"
        finally:
            ended.set()
            listening.shutdown()


def _serve():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, lock = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ, respond):
        """S3 decides a conditional write at one moment, and moto's threads do not."""
        from werkzeug.wsgi import get_input_stream

        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        with lock:
            return app(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    listening = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=listening.serve_forever, daemon=True).start()
    print(f"127.0.0.1:{listening.server_port}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
