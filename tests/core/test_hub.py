from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from reflectgym.io.hub import Unreachable, download_files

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
