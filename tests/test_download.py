import hashlib
import http.server
import os
import stat
import threading

import pooch.core
import pytest
from helpers import run
from test_datasets import jpeg, load, write_yfcc

from domainbed_fair import datasets
from domainbed_fair.readers import downloads

CONTENT = b"digits" * 1000


@pytest.fixture
def server(monkeypatch):
    """Answers each request with the next of its `answers`, and then keeps to the last."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            status, body, length = served.answers[min(len(served.asked), len(served.answers)) - 1]
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    served = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    served.asked, served.address = [], f"http://127.0.0.1:{served.server_port}"
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    checksum = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"
    monkeypatch.setitem(
        downloads.FILES, "ccMNIST", [downloads.File("MNIST/a.gz", f"{served.address}/a", checksum)]
    )
    monkeypatch.setattr(pooch.core.time, "sleep", lambda _: None)
    yield served
    served.shutdown()


def test_failures_are_retried_and_a_whole_file_is_not_fetched_again(server, tmp_path):
    server.answers = [(503, b"", None), (200, CONTENT[:100], len(CONTENT)), (200, CONTENT, None)]
    for _ in range(2):
        assert run("download", "--datasets", "ccmnist", "--data_dir", tmp_path).code == 0
    assert len(server.asked) == 3 and [path.read_bytes() for path in tmp_path.glob("MNIST/*")] == [CONTENT]


@pytest.mark.parametrize(
    ("dataset", "answer", "cause"),
    [
        ("ccMNIST", (404, b"gone", None), "404"),
        ("ccMNIST", (200, b"other", None), "checksum is wrong"),
        ("NYSF", (200, b"<html>Moved</html>", None), "not a zip file"),
    ],
)
def test_a_bad_download_leaves_nothing_and_says_what_to_do(server, tmp_path, dataset, answer, cause):
    server.answers = [answer]
    outcome = run("download", "--datasets", dataset, "--data_dir", tmp_path, "--mirror", server.address)
    assert outcome.code == 1 and cause in outcome.err and f"put it in {tmp_path}" in outcome.err
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_file_gets_the_umasks_mode(server, tmp_path, umask, mode):
    server.answers, before = [(200, CONTENT, None)], os.umask(umask)
    try:
        assert run("download", "--datasets", "ccMNIST", "--data_dir", tmp_path).code == 0
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "MNIST" / "a.gz").stat().st_mode) == mode


@pytest.mark.parametrize(
    ("dataset", "name", "cause"),
    [("ccMNIST", "MNIST/a.gz", "checksum is wrong"), ("NYSF", "NYSF/sqf-2011-csv.zip", "not a zip file")],
)
def test_a_file_that_is_there_is_named_and_never_replaced(server, tmp_path, dataset, name, cause):
    server.answers, mine = [(200, CONTENT, None)], tmp_path / name
    mine.parent.mkdir()
    mine.write_bytes(b"mine")
    outcome = run("download", "--datasets", dataset, "--data_dir", tmp_path, "--mirror", server.address)
    assert outcome.code == 1 and f"{mine} is in the way" in outcome.err and cause in outcome.err
    assert mine.read_bytes() == b"mine" and not server.asked


def test_kaggles_copy_of_utkface_is_named_and_will_do(tmp_path):
    command = "download", "--datasets", "UTKFairFace", "--data_dir", tmp_path
    assert "jangedoo/utkface-new" in run(*command).err
    (tmp_path / "UTKFace").mkdir()
    (tmp_path / "UTKFace" / "archive.zip").touch()
    assert "UTKFace.tar.gz" not in run(*command).err


def test_licensed_files_are_asked_for_by_name(tmp_path):
    outcome = run("download", "--datasets", "UTKFairFace", "--data_dir", tmp_path)
    assert outcome.code == 1 and "UTKFace.tar.gz" in outcome.err and "fairface_label_val.csv" in outcome.err
    built_in = [name for name in datasets.DATASETS if hasattr(datasets, name)]
    assert set(downloads.FILES) == set(built_in)


def test_yfcc_photos_of_which_some_are_gone(server, tmp_path):
    write_yfcc(tmp_path / "YFCC100M_FDG", 100)
    tags = tmp_path / "YFCC100M_FDG" / "yfcc100m_autotags.bz2"
    tags.rename(tags.with_name("yfcc100m_autotags-v1.bz2"))
    server.answers = [(404, b"", None)] * 20 + [(200, jpeg(), None)]
    assert (
        run("download", "--datasets", "YFCC100M-FDG", "--data_dir", tmp_path, "--mirror", server.address).code
        == 0
    )
    assert len(load("YFCC100M_FDG", tmp_path, image_size=16).y) == len(list(tmp_path.rglob("*.jpg"))) > 20
