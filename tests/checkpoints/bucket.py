"""A stand-in for Google Cloud Storage's JSON API, on loopback. It cannot rename or copy."""

import base64
import email
import hashlib
import http.server
import itertools
import json
import os
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

NAME = "runs"


class Bucket(http.server.ThreadingHTTPServer):
    """`before_change(name)` runs before each write or deletion, and returns True to cancel it."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.generations, self.uploads, self.refused = {}, {}, {}, []
        self.lock, self.counter = threading.Lock(), itertools.count(1)
        self.before_change = lambda name: False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, address):
        """A client that is killed breaks its connections."""

    @property
    def environment(self):
        """Sends every client here, and keeps them from looking for credentials anywhere else."""
        address = f"127.0.0.1:{self.server_port}"
        kept = {
            k: x for k, x in os.environ.items() if not re.search("GOOGLE|GCS|GCLOUD|(?i:proxy)", k)
        }
        return kept | {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "CLOUDSDK_CONFIG": os.devnull,
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        }

    def describe(self, name):
        data = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(data)),
            "generation": str(self.generations[name]),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode(),
            **dict.fromkeys(["timeCreated", "updated"], "2026-01-01T00:00:00.000Z"),
        }


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = re.fullmatch(rf"(/upload|/download)?/storage/v1/b/{NAME}/?(o/?(.*))?", url.path)
        with self.server.lock:
            status, content, *headers = self.answer(*found.groups()) if found else (404, None)
        if status >= 400:
            content = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(*headers)}.items():
            self.send_header(name, str(value))
        if not isinstance(content, bytes):
            self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = serve

    def answer(self, prefix, has_objects, name):
        if prefix == "/upload":
            return self.upload()
        if self.command not in ("GET", "DELETE"):
            self.server.refused.append(self.path)
            return 400, None
        if not has_objects:
            return 200, {"kind": "storage#bucket", "name": NAME}
        if not name:
            return self.listing()
        if (name := unquote(name)) not in self.server.objects:
            return 404, None
        if status := self.failed_condition(name):
            return status, b""
        if self.command == "DELETE":
            return self.change(name, None)
        is_download = self.query.get("alt") == "media"
        return self.download(name) if is_download else (200, self.server.describe(name))

    def failed_condition(self, name):
        generation = str(self.server.generations.get(name, 0))
        if self.query.get("ifGenerationNotMatch") == generation:
            return 304
        return 412 if self.query.get("ifGenerationMatch", generation) != generation else None

    def listing(self):
        prefix, files, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            is_within = self.query.get("startOffset", "") <= name < self.query.get("endOffset", "~")
            if name.startswith(prefix) and is_within:
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and self.query.get("delimiter"):
                    folders.add(f"{prefix}{first}/")
                else:
                    files.append(self.server.describe(name))
        return 200, {"kind": "storage#objects", "items": files, "prefixes": sorted(folders)}

    def download(self, name):
        data, generation = self.server.objects[name], self.server.generations[name]
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
        end = min(int(span[2]) + 1, len(data)) if span[1] and span[2] else len(data)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return (206, data[start:end], headers) if start < end else (416, None)

    def upload(self):
        kind, uploads = self.query.get("uploadType"), self.server.uploads
        if "upload_id" in self.query:
            name, data = uploads[self.query["upload_id"]]
            data += self.body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            return self.change(name, bytes(data))
        if kind == "resumable":
            name = self.query.get("name") or json.loads(self.body)["name"]
            uploads[key := str(len(uploads))] = name, bytearray()
            return (
                200,
                {},
                {"Location": f"http://{self.headers['Host']}{self.path}&upload_id={key}"},
            )
        if kind == "multipart":
            header = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            about, part = email.message_from_bytes(header + self.body).get_payload()
            name, data = json.loads(about.get_payload())["name"], part.get_payload(decode=True)
            return self.change(name, data)
        name = self.query["name"]
        return (412, None) if self.failed_condition(name) else self.change(name, self.body)

    def change(self, name, data):
        server = self.server
        if server.before_change(name):
            return 403, None
        if data is None:
            del server.objects[name], server.generations[name]
            return 204, b""
        server.objects[name], server.generations[name] = data, next(server.counter)
        return 200, server.describe(name)
