"""Export and import by URL, against servers that these tests start on loopback."""

import functools
import http.server
import logging
import os
import socket
import sys
import threading
import urllib.request

import pytest
from cache.support import Key, fill_cache, get_expected_payload, start_script, wait_for_output

from primkey.primitives.cache import BundleError, KernelCache, RemoteError, transfer

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """Dummy credentials, and no route to a real account, a proxy or instance metadata."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))


@pytest.fixture
def origin(tmp_path):
    origin = KernelCache(tmp_path / "origin")
    fill_cache(origin, [Key(1), Key(2)])
    return origin


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server.start()
    address = "http://{}:{}".format(*server.get_host_and_port())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{address}/fleet", method="PUT")).close()
    yield address
    server.stop()


@pytest.fixture
def s3(s3_server, only_loopback, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    return fsspec.filesystem("s3")


@pytest.fixture
def http_bundle(origin, tmp_path):
    """The URL of a bundle on a web server, and its SHA-256."""
    sha256 = origin.export_bundle(tmp_path / "bundle").sha256
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/bundle", sha256
        server.shutdown()


@pytest.fixture
def port():
    """A loopback port of our own. It refuses connections until it listens, and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port


def get_socket_url(port):
    return "http://{}:{}".format(*port.getsockname())


def test_fleet_shares_kernels_through_s3(s3, origin, cache, primkey):
    for key in (Key(3), Key(4)):
        fill_cache(origin, [key])
        exported = primkey(
            "cache", "export", "s3://fleet/kernels", "--cache", origin.path, "--json"
        )
        imported = primkey(
            "cache", "import", "s3://fleet/kernels", "--sha256", exported.json["sha256"]
        )
        assert imported.code == 0
        assert cache.get(key) == get_expected_payload(key)


def test_s3_object_that_is_no_bundle_is_neither_imported_nor_replaced(s3, origin, cache, directory):
    s3.pipe_file("fleet/weights", b"not a bundle")
    with pytest.raises(BundleError, match="s3://fleet/weights is not a primkey bundle"):
        cache.import_bundle("s3://fleet/weights")
    with pytest.raises(BundleError, match="exists and is not a bundle"):
        origin.export_bundle("s3://fleet/weights")
    assert s3.cat_file("fleet/weights") == b"not a bundle"
    assert not directory.exists()


def test_missing_s3_object_or_bucket_is_named(s3, origin):
    with pytest.raises(RemoteError, match=r"cannot read s3://fleet/absent: .*not exist"):
        origin.import_bundle("s3://fleet/absent")
    with pytest.raises(RemoteError, match=r"cannot write s3://absent/kernels: .*bucket"):
        origin.export_bundle("s3://absent/kernels")


def test_command_exits_when_s3_never_answers(origin, port):
    pytest.importorskip("s3fs")
    port.listen()
    script = """
        from primkey.primitives.cli import run_command
        for verb in ("export", "import"):
            print(run_command(["cache", verb, "s3://fleet/kernels", "--timeout", "1"]))
    """
    process = start_script(
        script, PRIMKEY_CACHE_DIR=origin.path, AWS_ENDPOINT_URL=get_socket_url(port)
    )
    out, err = wait_for_output(process, timeout_s=30)
    assert out.split() == ["2", "2"]
    assert err.splitlines() == [
        f"error: cannot {verb} s3://fleet/kernels: not finished after 1 s (see --timeout)"
        for verb in ("write", "read")
    ]


def test_absent_server_gives_an_error_without_the_urls_secrets(cache, port):
    url = get_socket_url(port).replace("://", "://me:hunter2@") + "/bundle?signature=hunter2"
    with pytest.raises(RemoteError, match=r"cannot read http://127.*Cannot connect") as raised:
        cache.import_bundle(url, sha256="0" * 64)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "transform_url",
    [str, str.upper, "simplecache::{}".format, lambda url: url.replace("http", "webhdfs")],
)
def test_plain_http_needs_a_checksum(cache, http_bundle, transform_url):
    with pytest.raises(BundleError, match="--sha256"):
        cache.import_bundle(transform_url(http_bundle[0]))


def test_plain_http_imports_exactly_the_bundle_named(cache, directory, http_bundle):
    url, sha256 = http_bundle
    with pytest.raises(BundleError, match="has SHA-256"):
        cache.import_bundle(url, sha256="0" * 64)
    assert not directory.exists()
    assert cache.import_bundle(url, sha256=sha256.upper()).added == 2


@pytest.mark.parametrize(
    ("typed", "sent"), [("?key=a%2Fb%3A%7E", "?key=a%2Fb%3A%7E"), ("?key=a b", "?key=a+b")]
)
def test_signed_address_reaches_the_server_as_it_was_signed(
    cache, http_bundle, capsys, typed, sent
):
    assert cache.import_bundle(http_bundle[0] + typed, sha256=http_bundle[1]).added == 2
    assert f"GET /bundle{sent} HTTP" in capsys.readouterr().err


def test_download_larger_than_the_cache_is_aborted(directory, http_bundle, monkeypatch):
    monkeypatch.setattr(transfer, "_DOWNLOAD_ALLOWANCE_BYTES", 0)
    with pytest.raises(RemoteError, match="exceeds the download limit of 100 bytes"):
        KernelCache(directory, max_bytes=100).import_bundle(http_bundle[0], sha256=http_bundle[1])


def test_unknown_protocol_is_named(cache):
    with pytest.raises(RemoteError, match="Protocol not known: carrier"):
        cache.import_bundle("carrier://pigeon")


def test_only_urls_need_fsspec(origin, cache, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    origin.export_bundle(f"file://{tmp_path}/bundle")
    assert cache.import_bundle(tmp_path / "bundle").added == 2
    with pytest.raises(RemoteError, match="`remote` extra"):
        cache.import_bundle("memory://bundle")
