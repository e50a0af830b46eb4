"""A loopback mock of the Hugging Face Hub API, as far as an upload uses it."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO, TOKEN, COMMIT = "team/memory", "hf_test", "0" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.private, self.files = f"http://127.0.0.1:{self.server_port}", None, {}

    def build_response(self, path, body):
        if path == "/api/whoami-v2":
            return {"name": "team"}
        if path == "/api/validate-yaml":
            return {}
        if path == "/api/repos/create":
            if self.private is None:
                request = json.loads(body)
                self.private = request.get("private") or request.get("visibility") == "private"
            return {"url": f"{self.url}/{REPO}"}
        if self.private is None or not path.startswith(f"/api/models/{REPO}"):
            return None
        if "/tree/" in path:
            return [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in self.files]
        if "/preupload/" in path:
            return {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]}
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.files[line["value"]["path"]]
            return {"commitUrl": f"{self.url}/{REPO}/commit/{COMMIT}", "commitOid": COMMIT}
        return {"id": REPO, "private": self.private, "sha": COMMIT}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_authorized = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        response = self.server.build_response(self.path.partition("?")[0], body) if is_authorized else None
        content = json.dumps(response or {}).encode()
        self.send_response(401 if not is_authorized else 404 if response is None else 200)
        if is_authorized and response is None:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(monkeypatch):
    with Hub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
