"""Models of the Hugging Face hub, and a stand-in for it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download, get_hf_file_metadata, hf_api, hf_hub_url, try_to_load_from_cache

from tensorkiln.formats import hub as hub_names

OLD, NEW = "1" * 40, "2" * 40


class Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.is_silent:
            hub.closing.wait()
            return
        if path.startswith("/api/models/owner/repo"):
            commit = hub.refs.get(revision := unquote(path.split("/")[6]) if path.count("/") > 5 else "main", revision)
            files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.commits[commit]]
            described = {"id": "owner/repo", "sha": commit, "siblings": [{"rfilename": f["path"]} for f in files]}
            content = json.dumps(files if "/tree/" in path else described).encode()
        else:
            revision, _, file = path.removeprefix("/owner/repo/resolve/").partition("/")
            commit = hub.refs.get(unquote(revision), revision)
            content = hub.commits.get(commit, {}).get(file)
            if self.command == "GET":
                hub.after_download()
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(commits, tmp_path, monkeypatch):
    """Serves owner/repo on the loopback address. `commits` has each commit's files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server:
        server.commits = commits
        server.refs = {"main": OLD, "refs/pr/1": NEW, "v2": NEW}
        server.is_silent, server.closing, server.after_download = False, threading.Event(), lambda: None
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # an old client has a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url("owner/repo", "file").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1000)
        monkeypatch.setattr(hub_names, "_silent_until", 0.0)
        monkeypatch.setattr(hub_names, "_PATIENCE_SECONDS", 60)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def skip_unless_available(repository, *files):
    """Asks for metadata, since a download would try again for half a minute."""
    for file in files:
        try:
            try_to_load_from_cache(repository, file) or get_hf_file_metadata(hf_hub_url(repository, file), timeout=30)
        except Exception as error:  # of whichever HTTP library the hub's client uses
            pytest.skip(f"cannot download {repository}: {error}")
