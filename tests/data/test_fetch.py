import gc
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import lossland as ll
from lossland.data import downloads

NAME, CONTENT = "cifar-10-binary.tar.gz", b"pixels" * 5000


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server's address and folder, with an empty cache."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("LOSSLAND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(downloads.FILES, NAME, downloads.Source(address, hashlib.sha256(CONTENT).hexdigest()))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield address, folder
        server.shutdown()


def test_a_fetched_file_is_kept_and_not_fetched_again(cli, mirror):
    address, folder = mirror
    (folder / NAME).write_bytes(CONTENT)
    cli("fetch cifar10 --mirror", address)
    (folder / NAME).unlink()
    cli("fetch cifar10 --mirror", address)
    assert ll.fetched(NAME).read_bytes() == CONTENT


def test_a_missing_or_altered_file_is_refused_and_not_kept(refused, mirror):
    address, folder = mirror
    assert "404" in refused("fetch cifar10 --mirror", address)
    gc.collect()  # A connection left open would warn here.
    (folder / NAME).write_bytes(CONTENT[:-1])
    assert "wrong checksum" in refused("fetch cifar10 --mirror", address)
    with pytest.raises(ll.MissingData, match="lossland fetch cifar10"):
        ll.fetched(NAME)


def test_the_listed_checksum_is_that_of_their_file(reference):
    digest = hashlib.sha256((reference / "li2018/resnet56.t7").read_bytes()).hexdigest()
    assert downloads.FILES["resnet56.t7"].sha256 == digest
