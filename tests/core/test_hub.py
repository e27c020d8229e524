import hashlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from reflectgym import InputError
from reflectgym.envs import make_env
from reflectgym.envs.hotpotqa import REVISION
from reflectgym.io.hub import Unreachable, download_files, pins_of
from tests.helpers import write_hotpot

TABLE = b"id,item\n1,hinge\n2,bolt\n"
WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(TABLE), TABLE)


@pytest.mark.parametrize(
    "broken",
    [
        pytest.param(WHOLE.removesuffix(b"2,bolt\n"), id="cut after a row"),
        pytest.param(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n8\r\nid,item\n\r\n", id="chunked"
        ),
        pytest.param(b"HTTP/1.1 404 Not Found\r\n\r\n", id="missing"),
    ],
)
def test_only_a_whole_download_is_kept(broken):
    replies = [broken, WHOLE]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(replies.pop(0))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = {"tables/stock.csv": f"http://127.0.0.1:{server.server_port}/stock.csv"}
        try:
            with pytest.raises(Unreachable, match=r"stock\.csv"):
                download_files(urls)
            download_files(urls)
        finally:
            server.shutdown()
    assert (download_files(urls) / "tables/stock.csv").read_bytes() == TABLE


def test_a_download_must_have_its_hash_and_its_pin_is_known(tmp_path):
    (tmp_path / "stock.csv").write_bytes(TABLE)
    urls, digest = {"stock.csv": (tmp_path / "stock.csv").as_uri()}, hashlib.sha256(TABLE).hexdigest()
    with pytest.raises(Unreachable, match=r"(?s)SHA-256 is not 0+.*stock\.csv from file:"):
        download_files(urls, {"stock.csv": "0" * 64})
    assert pins_of(download_files(urls, {"stock.csv": digest}) / "stock.csv") == {
        "stock.csv": f"sha256:{digest}"
    }
    assert pins_of(tmp_path) == {}


def test_a_hub_data_set_is_asked_for_at_its_commit_and_the_protocol_says_so(tmp_path, monkeypatch):
    write_hotpot(tmp_path / "distractor")
    asked, is_cached = [], False

    def offline(*_, **request):
        asked.append(request["revision"])
        if not (is_cached and request.get("local_files_only")):
            raise OSError("no network")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", offline)
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(InputError, match=rf"Fetch distractor/\* from .*{REVISION}.*env\.data="):
        make_env("hotpotqa")
    is_cached = True
    env = make_env("hotpotqa")
    assert set(asked) == {REVISION} and env.protocol(env.tasks)["downloaded"] == {
        "hotpotqa/hotpot_qa": REVISION
    }
