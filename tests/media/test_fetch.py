"""Which addresses a URL may reach, and how much it may take. Only our own servers are called."""

import contextlib
import http.server
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from foveal import InputError
from foveal.media import fetch as module
from foveal.media.fetch import fetch, is_public
from foveal.media.limits import IMAGE_STALL

PRIVATE = [
    "0.0.0.0",
    "10.1.2.3",
    "100.64.0.1",
    "127.0.0.1",
    "127.9.9.9",
    "169.254.169.254",
    "168.63.129.16",
    "172.16.0.1",
    "192.0.0.192",
    "192.168.1.1",
    "198.18.0.1",
    "224.0.0.1",
    "240.0.0.1",
    "255.255.255.255",
    "::",
    "::1",
    "::7f00:1",
    "::ffff:127.0.0.1",
    "64:ff9b::a00:1",
    "64:ff9b:1::1",
    "2001::1",
    "2001:db8::1",
    "2002:7f00:1::",
    "fd00:ec2::254",
    "fe80::1%eth0",
    "fec0::1",
    "ff0e::1",
]
PUBLIC = ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]


@pytest.mark.parametrize("address", PRIVATE + PUBLIC)
def test_the_address_rule(address):
    assert is_public(address) == (address in PUBLIC)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        replies = {
            "to": f"302 Found\r\nLocation: {rest}\r\n\r\n",
            "endless": "302 Found\r\nLocation: /file\r\n\r\n",
            "loop": "302 Found\r\nLocation: /loop\r\n\r\n",
            "file": "200 OK\r\nContent-Length: 2\r\n\r\nok",
            "cut": "200 OK\r\nContent-Length: 3\r\n\r\nok",
            "claim": "200 OK\r\nContent-Length: 999\r\n\r\n",
            "flood": "200 OK\r\n\r\n" + "a" * 999,
            "drip": "200 OK\r\nEndless: ",
        }
        self.wfile.write(f"HTTP/1.0 {replies.get(kind, '404 Not Found')}".encode())
        with contextlib.suppress(OSError):
            while kind in ("drip", "endless") and not threading.Event().wait(0.01):
                self.wfile.write(b"a")

    def do_CONNECT(self):
        self.path = "/drip"
        self.do_GET()


@contextlib.contextmanager
def serving(tls=None):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def site():
    with serving() as server:
        yield server


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1"])
def test_no_spelling_of_a_private_address_is_connected_to(site, host):
    with pytest.raises(InputError, match="no public address"):
        fetch(f"http://{host}:{site.server_port}/file", IMAGE_STALL, (), public_only=True)
    assert site.paths == []


def test_listed_hosts_are_exactly_those_reachable_at_every_redirect(site):
    elsewhere = f"http://localhost:{site.server_port}/file"
    assert (
        fetch(f"{site.url}/to/{elsewhere}", IMAGE_STALL, ["127.0.0.1", "LocalHost."], True) == b"ok"
    )
    site.paths.clear()
    with pytest.raises(InputError, match="localhost is not in allowed_media_domains"):
        fetch(f"{site.url}/to/{elsewhere}", IMAGE_STALL, ["127.0.0.1"], False)
    assert site.paths == [f"/to/{elsewhere}"]


def test_a_name_that_turns_private_after_a_redirect_is_caught(site, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(module, "is_public", lambda address: next(verdicts))
    with pytest.raises(InputError, match="no public address"):
        fetch(f"{site.url}/to//file", IMAGE_STALL, (), True)
    assert site.paths == ["/to//file"]


def test_the_address_that_was_checked_is_the_one_connected_to(site, monkeypatch):
    asked, resolve = [], socket.getaddrinfo
    monkeypatch.setattr(module, "is_public", lambda address: address == "127.0.0.1")
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: asked.append(host) or resolve(host, *a, **k)
    )
    assert fetch(f"http://localhost:{site.server_port}/file", IMAGE_STALL, (), True) == b"ok"
    assert asked == ["localhost", "127.0.0.1"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("absent", "404"),
        ("loop", "loop"),
        ("to/file:///a.png", "not allowed"),
        ("to/ftp://127.0.0.1/a.png", "unknown url type"),
        ("cut", "cut off after 2 of 3"),
        ("claim", "larger than"),
        ("flood", "larger than"),
    ],
)
def test_a_bad_reply_is_named(site, monkeypatch, path, words):
    monkeypatch.setenv("FOVEAL_MAX_FILE_BYTES", "100")
    with pytest.raises(InputError, match=words):
        fetch(f"{site.url}/{path}", IMAGE_STALL, ["127.0.0.1"], True)


def test_a_redirect_s_body_is_not_read(site, monkeypatch):
    monkeypatch.setattr(module, "STALLS_IN_ALL", 1)
    assert fetch(f"{site.url}/endless", IMAGE_STALL, ["127.0.0.1"], True) == b"ok"


def test_a_reply_that_drips_for_ever_is_ended(site, monkeypatch):
    monkeypatch.setattr(module, "STALLS_IN_ALL", 0.02)
    with pytest.raises(InputError, match=r"took over 0\.1 s"):
        fetch(f"{site.url}/drip", IMAGE_STALL, ["127.0.0.1"], True)


def test_a_proxy_that_drips_for_ever_is_ended(site, monkeypatch):
    monkeypatch.setattr(module, "STALLS_IN_ALL", 0.1)
    monkeypatch.setenv("https_proxy", site.url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(InputError, match=r"took over 0\.5 s"):
        fetch(f"https://127.0.0.1:{site.server_port}/file", IMAGE_STALL, (), False)
    assert site.paths == ["/drip"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_https_has_the_same_guards_and_checks_the_name(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out cert "
        "-addext subjectAltName=DNS:localhost"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    with serving(context) as site:
        named, hosts = f"https://localhost:{site.server_port}", ["localhost", "127.0.0.1"]
        assert fetch(f"{named}/file", IMAGE_STALL, hosts, True) == b"ok"
        with pytest.raises(InputError, match="mismatch"):
            fetch(f"https://127.0.0.1:{site.server_port}/file", IMAGE_STALL, hosts, True)
        with pytest.raises(InputError, match="no public address"):
            fetch(f"{named}/file", IMAGE_STALL, (), True)
        monkeypatch.setattr(module, "STALLS_IN_ALL", 0.1)
        with pytest.raises(InputError, match="took over"):
            fetch(f"{named}/drip", IMAGE_STALL, hosts, True)
