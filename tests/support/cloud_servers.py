"""Enough of the Hub, of GCS and of the clouds' metadata services for their own clients, on loopback.

Each is a `before` for a server of web_server.py, and keeps its files in that server's folder.
"""

import base64
import json
import os
from urllib.parse import parse_qs, quote, unquote

TOKEN = "dummy-token"


def as_json(request, content, status=200, headers=None):
    return request.answer(status, json.dumps(content).encode(), {"Content-Type": "application/json", **(headers or {})})


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def replace_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def metadata(request):
    """What a machine on AWS or Google Cloud is told of its own credentials."""
    name = request.name
    if name == "/latest/api/token" or name.endswith("security-credentials/"):
        return request.answer(200, b"role")
    if name.endswith("security-credentials/role"):
        keys = {"AccessKeyId": "testing", "SecretAccessKey": "testing", "Token": TOKEN}
        return as_json(request, {**keys, "Expiration": "2100-01-01T00:00:00Z"})
    google = {"Metadata-Flavor": "Google"}
    if name.endswith("/token"):
        return as_json(request, {"access_token": TOKEN, "expires_in": 3600}, headers=google)
    if "/service-accounts/" in name:
        return as_json(request, {"email": "default", "scopes": []}, headers=google)
    return request.answer(
        200, b"googleapis.com" if "universe" in name else b"project", {**google, "Content-Type": "text/plain"}
    )


def gcs(request):
    if request.headers.get("Authorization") != f"Bearer {TOKEN}":
        return 401
    folder = request.server.folder
    query = {name: values[0] for name, values in parse_qs(request.query).items()}
    key = request.name.partition("/b/bucket/o")[2].lstrip("/")

    def facts(path):
        status = path.stat()
        name = str(path.relative_to(folder))
        return {"kind": "storage#object", "name": name, "size": status.st_size, "generation": str(status.st_mtime_ns)}

    if request.name.startswith("/upload"):
        boundary = request.body.partition(b"\n")[0]
        about, content = (part.partition(b"\n\n")[2] for part in request.body.split(b"\n" + boundary)[:2])
        path = folder / json.loads(about)["name"]
        replace_file(path, content)
        return as_json(request, facts(path))
    if not key:
        names = [facts(path) for path in files_in(folder)]
        items = [each for each in names if each["name"].startswith(query.get("prefix", ""))]
        return as_json(request, {"kind": "storage#objects", "items": items})
    if not (folder / key).is_file():
        return 404
    if request.command == "DELETE":
        (folder / key).unlink()
        return 204
    if request.name.startswith("/download"):
        request.name = key
        return None
    return as_json(request, facts(folder / key))


class Hub:
    """One repository or bucket, whose files come from a second server by signed links.

    A link holds for the range that resolved it, for one version of its file, and only as it was spelled. The
    repository has Python's usual .gitignore, which names parts/.
    """

    def __init__(self, cdn, prefix="datasets/me/robots/resolve/main"):
        self.cdn = cdn
        self.prefix = f"/{prefix}/"
        self.token = TOKEN
        self.commits = 0
        self.links = {}
        self.large_files = None
        """Their contents by hash, if chunks are to go by Git LFS and not inside the commit."""
        cdn.before = self.check_link

    def __call__(self, request):
        if request.name.startswith("/lfs/"):
            self.large_files[request.name.removeprefix("/lfs/")] = request.body
            return 200
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401
        if request.name.endswith("/lfs/objects/batch"):
            objects = json.loads(request.body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{request.server.url}/lfs/{each['oid']}"}}
            return as_json(request, {"objects": objects})
        if request.name.startswith("/api/"):
            return self.call(request, *request.name.split("/", 7)[4:])
        file = self.cdn.folder / request.name.removeprefix(self.prefix).lstrip("/")
        if not request.name.startswith(self.prefix) or not file.is_file():
            return 404
        version = self.cdn.folder / ".versions" / str(file.stat().st_ino)
        version.parent.mkdir(exist_ok=True)
        if not version.exists():
            os.link(file, version)
        query = f"type=application%2Foctet-stream&Signature={os.urandom(8).hex()}%7E"
        self.links[query] = f".versions/{version.name}", request.headers.get("Range")
        name = quote(request.name.removeprefix(self.prefix))
        return request.answer(302, headers={"Location": f"{self.cdn.url}/{name}?{query}"})

    def check_link(self, request):
        version, signed_range = self.links.get(request.query, (None, None))
        if (
            not version
            or signed_range not in (None, request.headers.get("Range"))
            or "Authorization" in request.headers
        ):
            return 403
        request.name = version

    def call(self, request, repository="", action="", revision="", path=""):
        folder = self.cdn.folder

        def facts(path):
            kind = "file" if path.is_file() else "directory"
            return {"type": kind, "path": str(path.relative_to(folder)), "size": path.stat().st_size, "oid": "0"}

        if repository != "robots":
            return as_json(request, {}, 404, {"X-Error-Code": "RepoNotFound"})
        if action == "revision":
            return as_json(request, {"id": "me/robots", "sha": f"{self.commits:040x}"})
        if action == "paths-info":
            paths = [folder / name for name in parse_qs(request.body.decode())["paths"]]
            return as_json(request, [facts(path) for path in paths if path.exists()])
        if action == "tree":
            return as_json(request, [facts(path) for path in (folder / unquote(path)).rglob("*")])
        if action == "preupload":
            asked = json.loads(request.body)
            for file in asked["files"]:
                file["uploadMode"] = "lfs" if self.large_files is not None and "/c." in file["path"] else "regular"
                file["shouldIgnore"] = "parts/" in file["path"] and "parts/" in asked.get("gitIgnore", "parts/")
            return as_json(request, asked)
        header, *changes = map(json.loads, request.body.splitlines())
        if header["value"]["parentCommit"] != f"{self.commits:040x}":
            return as_json(request, {"error": "A commit has happened since."}, 412)
        for change in changes:
            if change["key"] == "file":
                replace_file(folder / change["value"]["path"], base64.b64decode(change["value"]["content"]))
            elif change["key"] == "lfsFile":
                replace_file(folder / change["value"]["path"], self.large_files[change["value"]["oid"]])
            else:
                (folder / change["value"]["path"]).unlink()
        self.commits += 1
        url = f"{request.server.url}/datasets/me/robots/commit/{self.commits:040x}"
        return as_json(request, {"commitUrl": url, "commitOid": f"{self.commits:040x}"})
