"""Origins with certificates from the tests' own authority, and a corporate proxy."""

import base64
import gzip
import io
import json
import os
import secrets
import select
import socket
import socketserver
import ssl
import subprocess
import urllib.parse
import zipfile

from harness import PATIENCE
from mocks import LOOPBACK, Background, Origin, Pages

NAMES = ["origin.test", "other.test", "model.test", "tools.test", "far.invalid"]


def new_key():
    """Like a real one, and with characters that each encoding treats differently."""
    return f"sk-{secrets.token_hex(12)}+/{secrets.token_hex(4)}"


def spellings(key):
    """With each way in which Base64 can fall across it."""
    shifted = [base64.b64encode(b"x" * n + key.encode()).decode()[4:-4] for n in range(3)]
    return [key, urllib.parse.quote(key, safe=""), *shifted]


class Authority:
    def __init__(self, folder):
        self.root, self.certificate, self.key = (
            folder / it for it in ("ca.crt", "tls.crt", "tls.key")
        )
        new = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-days",
            "30",
        ]
        root = ["-subj", "/CN=Tests", "-addext", "keyUsage=critical,keyCertSign"]
        names = ",".join(f"DNS:{name}" for name in NAMES)
        leaf = ["-subj", "/CN=site", "-CA", self.root, "-CAkey", folder / "ca.key"]
        leaf += [
            "-addext",
            f"subjectAltName={names},IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
        for words, key, out in [
            (root, folder / "ca.key", self.root),
            (leaf, self.key, self.certificate),
        ]:
            subprocess.run(
                [*new, *words, "-keyout", key, "-out", out], check=True, capture_output=True
            )

    def context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        return context


def wheel():
    info, archive = "tiny-1.0.dist-info", io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("tiny.py", "")
        files.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        files.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        files.writestr(f"{info}/RECORD", "")
    return archive.getvalue()


class SitePages(Pages):
    """A page is named by its first segment. Any other path gets `hello`."""

    def do_GET(self):
        self.body = self.read_body()
        self.server.requests.append((self.path, {k.lower(): v for k, v in self.headers.items()}))
        self.server.bodies.append((self.command, self.body))
        first = urllib.parse.urlsplit(self.path).path[1:].partition("/")[0]
        getattr(self, f"page_{first}", self.page_hello)()

    do_POST = do_PUT = do_DELETE = do_HEAD = do_GET

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def reply(self, body, kind="text/plain"):
        self.answer(200, body, Content_Type=kind)

    def page_echo(self):
        """Gives the credential back in a header, and in each spelling, a byte at a time."""
        shown = self.headers["Authorization"]
        key = shown.split()[-1]
        self.send_response(200, f"OK {key}")
        self.send_header("X-Seen", shown)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        whole = [base64.b64encode(b"x" * n + key.encode()).decode() for n in range(3)]
        for character in [
            *" ".join([*spellings(key)[:2], *whole, json.dumps(key).replace("/", "\\/")]),
            "",
        ]:
            self.chunk(character)

    def page_gzipped(self):
        self.answer(
            200, gzip.compress(self.headers["Authorization"].encode()), Content_Encoding="gzip"
        )

    def page_huge(self):
        self.send_response(200)
        self.send_header("Content-Length", str(1 << 30))
        self.end_headers()
        block = bytes(1 << 20)
        for _ in range(1024):
            self.wfile.write(block)

    def page_flaky(self):
        self.answer(500 if len(self.server.requests) == 1 else 204)

    def page_v1(self):
        """Enough of an answer for either maker's client."""
        message = {"role": "assistant", "content": "hi"}
        anthropic = {"role": "assistant", "content": [{"type": "text", "text": "hi"}]}
        self.reply(
            json.dumps({"choices": [{"message": message}]} | anthropic).encode(), "application/json"
        )

    def page_simple(self):
        self.reply(
            b'<a href="/wheel/tiny-1.0-py3-none-any.whl">tiny-1.0-py3-none-any.whl</a>', "text/html"
        )

    def page_wheel(self):
        self.reply(wheel(), "application/zip")

    def page_npm(self):
        own = {"name": "tiny", "version": "1.0.0"}
        listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": own}}
        self.reply(json.dumps(listing).encode(), "application/json")

    def page_crates(self):
        crate = {"name": "tiny", "vers": "1.0.0", "deps": [], "cksum": "0" * 64, "features": {}}
        config = {"dl": self.server.url("unused")}
        self.reply(json.dumps(config if self.path.endswith(".json") else crate).encode())

    def page_git(self):
        """git's own HTTP backend, behind Basic authentication if the site has a password."""
        expected = base64.b64encode(f"git:{self.server.password}".encode()).decode()
        if self.server.password and self.headers["Authorization"] != f"Basic {expected}":
            return self.answer(401, WWW_Authenticate='Basic realm="git"')
        path, _, query = self.path.removeprefix("/git").partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": self.server.repositories,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "git",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        output = subprocess.run(
            ["git", "http-backend"], input=self.body, env=env, capture_output=True
        ).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        self.reply(
            body, dict(line.split(": ", 1) for line in head.decode().splitlines())["Content-Type"]
        )


class Site(Origin):
    def __init__(self, authority=None):
        super().__init__()
        self.RequestHandlerClass, self.bodies, self.password = SitePages, [], None
        self.scheme = "https" if authority else "http"
        if authority:
            self.socket = authority.context().wrap_socket(
                self.socket, True, do_handshake_on_connect=False
            )

    def url(self, page, host="origin.test"):
        return super().url(page, host, self.scheme)

    def paths(self):
        return [path for path, _ in self.requests]

    def seen(self, header):
        return [headers.get(header) for _, headers in self.requests]


def bare_repository(folder):
    """With one commit, of a file called `first`."""
    script = """
        git init -q --bare -b main repository.git && git init -q -b main seed && cd seed \
            && touch first
        git add . && git -c user.name=Test -c user.email=test@example.test commit -qm First
        git push -q ../repository.git main
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    return folder / "repository.git"


class CorporateProxy(Background, socketserver.ThreadingTCPServer):
    """Whatever it is asked for, it connects to that port on loopback."""

    def __init__(self):
        super().__init__(LOOPBACK, None)
        self.heads = []

    def finish_request(self, client, _):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
            head += byte
        self.heads.append(head.decode())
        method, target, _ = head.decode().split(" ", 2)
        port = urllib.parse.urlsplit(f"//{target}" if method == "CONNECT" else target).port
        with socket.create_connection(("127.0.0.1", port)) as server:
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.sendall(head)
            other = {client: server, server: client}
            while (ready := select.select(list(other), [], [], PATIENCE)[0]) and (
                data := ready[0].recv(1 << 16)
            ):
                other[ready[0]].sendall(data)
