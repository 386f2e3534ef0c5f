"""A mock Hub on loopback. Its replies have the fields and headers that huggingface_hub 2.10 reads.

The client's function that reads each reply is named beside its route.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from yaml import safe_load

WRITE_TOKEN, READ_TOKEN, USER = "hf_mock_write", "hf_mock_read", "tester"
_REPO = r"(?P<name>[^/]+/[^/]+|gpt2)"  # The oldest repositories have no organization.
_API = rf"/api/(?P<repo_type>model|dataset)s/{_REPO}"


class HttpError(Exception):
    def __init__(self, status, message, code=None):
        self.reply = status, {"error": message}, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


@dataclass
class Repo:
    private: bool = False
    is_gated: bool = False
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    branches: dict = field(default_factory=lambda: {"main": "0" * 40})

    def resolve_revision(self, revision="main"):
        sha = self.branches.get(revision, revision)
        if sha not in self.commits:
            raise HttpError(404, "Invalid rev id", "RevisionNotFound")
        return sha, self.commits[sha]

    def get_files(self):
        return self.resolve_revision()[1]

    def commit(self, files, branch="main", deleted_names=()):
        parent, before = self.resolve_revision(branch)
        sha = hashlib.sha1(parent.encode() + b"".join(files.values())).hexdigest()
        self.commits[sha], self.branches[branch] = (
            {name: data for name, data in before.items() if name not in deleted_names} | files,
            sha,
        )
        return sha


class MockHub(ThreadingHTTPServer):
    """`faults` maps a route's name to a status to answer with, or to None to drop the connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.models, self.datasets, self.blobs, self.faults, self.requests = {}, {}, {}, {}, []


def _compute_blob_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def _describe_file(path, data):
    return {"type": "file", "path": path, "size": len(data), "oid": _compute_blob_id(data)}


class _Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("POST", "/api/repos/create", "create_repo"),  # create_repo
        ("POST", "/api/validate-yaml", "validate_card"),  # _validate_yaml
        ("GET", f"{_API}/auth-check/write", "check_write_access"),  # auth_check
        ("POST", f"{_API}/branch/(?P<revision>[^/]+)", "create_branch"),  # create_branch
        ("POST", f"{_API}/preupload/(?P<revision>[^/]+)", "choose_upload_modes"),  # _fetch_upload_modes
        ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", "create_lfs_batch"),  # post_lfs_batch_info
        ("PUT", "/blobs/(?P<oid>.+)", "upload_blob"),  # _upload_single_part
        ("POST", f"{_API}/commit/(?P<revision>[^/]+)", "create_commit"),  # _send_commit
        ("GET", f"{_API}(/revision/(?P<revision>[^/]+))?", "get_repo_info"),  # ModelInfo, DatasetInfo
        ("GET", f"{_API}/tree/(?P<revision>[^/]+)(/(?P<path>.+))?", "list_files"),  # RepoFile
        ("POST", f"{_API}/paths-info/(?P<revision>[^/]+)", "get_paths_info"),  # RepoFile
        (
            "GET",
            f"(/(?P<repo_type>dataset)s)?/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
            "download_file",
        ),  # HfFileMetadata
    )

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests.append(self.path)
        try:
            route, arguments = self.match_route()
            if (fault := self.server.faults.get(route, 0)) is None:
                return
            if fault:
                raise HttpError(fault, "Storage quota exceeded")
            status, content, headers = getattr(self, route)(**arguments)
        except HttpError as error:
            status, content, headers = error.reply
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def log_message(self, *_):
        """Suppress the access log, because the client reports failures."""

    def match_route(self):
        for method, pattern, name in self.ROUTES:
            if method == self.command.replace("HEAD", "GET") and (
                match := re.fullmatch(pattern, urlsplit(self.path).path)
            ):
                return name, {key: unquote(value) for key, value in match.groupdict().items() if value}
        raise HttpError(404, "No such route")

    def get_repo(self, name, repo_type="model", write=False):
        repo = getattr(self.server, f"{repo_type}s").get(name)
        if repo is None or (repo.private and self.token not in (READ_TOKEN, WRITE_TOKEN)):
            raise HttpError(404 if self.token else 401, "Repository not found", "RepoNotFound")
        if write:
            self.authorize_write(name)
        return repo

    def authorize_write(self, name):
        if self.token not in (READ_TOKEN, WRITE_TOKEN):
            raise HttpError(401, "Invalid username or password.")
        if self.token != WRITE_TOKEN or name.startswith("other-user/"):
            raise HttpError(403, "You don't have the rights to write there")

    def create_repo(self):
        request = json.loads(self.body)
        self.authorize_write(name := f"{request['organization'] or USER}/{request['name']}")
        status = 409 if name in self.server.models else 200
        self.server.models.setdefault(name, Repo(private=request.get("visibility") == "private"))
        return status, {"url": f"{self.server.url}/{name}"}, {}

    def validate_card(self):
        metadata = safe_load(json.loads(self.body)["content"].split("---\n")[1])
        if metadata.get("license", "mit") not in ("mit", "apache-2.0", "other"):
            return 400, {"errors": [{"message": '"license" must be one of [mit, apache-2.0, other]'}]}, {}
        return 200, {"errors": [], "warnings": []}, {}

    def check_write_access(self, repo_type, name):
        self.get_repo(name, repo_type, write=True)
        return 200, b"OK", {}

    def create_branch(self, repo_type, name, revision):
        branches = self.get_repo(name, repo_type, write=True).branches
        status = 409 if revision in branches else 200
        branches.setdefault(revision, branches["main"])
        return status, {}, {}

    def choose_upload_modes(self, repo_type, name, revision):
        self.get_repo(name, repo_type, write=True).resolve_revision(revision)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}, {}

    def create_lfs_batch(self, name):
        self.get_repo(name, write=True)
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}?signature=secret"}}
        return 200, {"transfer": "basic", "objects": objects}, {}

    def upload_blob(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise HttpError(400, "The content does not match its hash")
        self.server.blobs[oid] = self.body
        return 200, b"", {}

    def create_commit(self, repo_type, name, revision):
        header, *operations = map(json.loads, self.body.splitlines())
        repo = self.get_repo(name, repo_type, write=not self.is_pull_request())
        head, existing_files = repo.resolve_revision(revision)
        if header["value"].get("parentCommit", head) != head:
            raise HttpError(412, "A commit has happened since. Please refresh and try again.")
        deleted_names = {operation["value"]["path"] for operation in operations if operation["key"] == "deletedFile"}
        if deleted_names - existing_files.keys():
            raise HttpError(404, "A file with this name doesn't exist", "EntryNotFound")
        files = {
            v["path"]: self.server.blobs[v["oid"]] if "oid" in v else base64.b64decode(v["content"])
            for v in (operation["value"] for operation in operations if operation["key"] != "deletedFile")
        }
        reply = {}
        if self.is_pull_request():
            revision, reply["pullRequestUrl"] = "refs/pr/1", f"{self.server.url}/{name}/discussions/1"
            repo.branches[revision] = head
        sha = repo.commit(files, revision, deleted_names)
        return 200, reply | {"commitOid": sha, "commitUrl": f"{self.server.url}/{name}/commit/{sha}"}, {}

    def is_pull_request(self):
        return "create_pr=1" in urlsplit(self.path).query

    def get_repo_info(self, repo_type, name, revision="main"):
        repo = self.get_repo(name, repo_type)
        sha, files = repo.resolve_revision(revision)
        return 200, {"id": name, "sha": sha, "private": repo.private, "siblings": [{"rfilename": f} for f in files]}, {}

    def list_files(self, repo_type, name, revision, path=None):
        if path:
            raise HttpError(404, "These repositories are flat", "EntryNotFound")
        return (
            200,
            [_describe_file(*file) for file in self.get_repo(name, repo_type).resolve_revision(revision)[1].items()],
            {},
        )

    def get_paths_info(self, repo_type, name, revision):
        files = self.get_repo(name, repo_type).resolve_revision(revision)[1]
        return 200, [_describe_file(path, data) for path, data in files.items() if path.encode() in self.body], {}

    def download_file(self, name, revision, path, repo_type="model"):
        if self.get_repo(name, repo_type).is_gated:
            raise HttpError(403, "Access to this model is restricted", "GatedRepo")
        sha, files = self.get_repo(name, repo_type).resolve_revision(revision)
        if path not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        return 200, files[path], {"ETag": f'"{_compute_blob_id(files[path])}"', "X-Repo-Commit": sha}
