"""A loopback mock of the Google Cloud Storage JSON API, as far as gcsfs and tensorstore use it."""

import itertools
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

NAME = "bucket"


class Bucket(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations, self.written_names = {}, {}, []
        self.lock, self.generation_counter = threading.Lock(), itertools.count(1)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients cancel reads that they no longer need.
            super().handle_error(request, address)

    def get_environment(self, empty_directory):
        """Return variables that point every client at this mock, with no lookup of credentials or metadata."""
        host = f"127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_directory / "none.json"),
            "CLOUDSDK_CONFIG": str(empty_directory),
            "HOME": str(empty_directory),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
        }

    def copy_objects(self, prefix, directory):
        for name, content in self.objects.items():
            if name.startswith(f"{prefix}/"):
                (path := directory / name.removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return directory


@contextmanager
def serve_bucket():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *details):
        pass

    def handle_request(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.build_response(url.path, dict(parse_qsl(url.query)), body)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = handle_request

    def build_response(self, path, query, body):
        bucket, match = self.server, re.search(rf"/b/{NAME}(/o)?(?:/(.*))?$", path)
        if not match:
            return 404, None, {}
        if not match[1]:
            return 200, {"kind": "storage#bucket", "name": NAME}, {}
        name = unquote(match[2] or "") or query.get("name")
        if query.get("uploadType") == "resumable":  # The content follows in a single request.
            name = quote(name or json.loads(body)["name"], safe="")
            return 200, {}, {"Location": f"http://{self.headers['Host']}{path}?name={name}"}
        if query.get("uploadType") == "multipart":
            boundary = self.headers.get_param("boundary").encode()
            metadata, body = (part.partition(b"\n\n")[2][:-1] for part in body.split(b"--" + boundary)[1:3])
            name = json.loads(metadata)["name"]
        if not name:
            return 200, self.list_objects(query.get("prefix", ""), query.get("delimiter")), {}
        generation = str(bucket.generations.get(name, 0))
        if self.command != "POST" and name not in bucket.objects:
            return 404, None, {}
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, None, {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if self.command == "DELETE":
            del bucket.objects[name], bucket.generations[name]
            return 204, b"", {}
        if self.command == "POST":
            bucket.objects[name], bucket.generations[name] = body, next(bucket.generation_counter)
            bucket.written_names.append(name)
        if query.get("alt") != "media":
            return 200, self.get_metadata(name), {}
        content, headers = bucket.objects[name], {"x-goog-generation": generation}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        first = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[first : int(span[2]) + 1 if all(span.groups()) else None]
        return 206, part, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"}

    def list_objects(self, prefix, delimiter):
        suffixes = sorted(name.removeprefix(prefix) for name in self.server.objects if name.startswith(prefix))
        nested = {suffix for suffix in suffixes if delimiter and delimiter in suffix}
        return {
            "kind": "storage#objects",
            "items": [self.get_metadata(prefix + suffix) for suffix in suffixes if suffix not in nested],
            "prefixes": sorted({prefix + suffix.partition(delimiter)[0] + delimiter for suffix in nested}),
        }

    def get_metadata(self, name):
        size, generation = len(self.server.objects[name]), self.server.generations[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z")
        metadata = {"kind": "storage#object", "bucket": NAME, "name": name}
        return metadata | times | {"size": str(size), "generation": str(generation)}
