"""The outside world, on loopback. Each server keeps its own account of what reached it."""

import contextlib
import hashlib
import http.server
import json
import queue
import select
import socket
import socketserver
import ssl
import struct
import subprocess
import threading

from harness import PATIENCE

LOOPBACK = ("127.0.0.1", 0)


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(connection.detach())


class Background:
    daemon_threads = True
    request_queue_size = 256

    def __enter__(self):
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Tests cut connections on purpose."""


class NameServer(Background, socketserver.UDPServer):
    """Says that every name is 127.0.0.1, but that none under `.invalid` has an address."""

    def __init__(self):
        super().__init__(LOOPBACK, None)
        self.asked = []

    def finish_request(self, request, client):
        query, sock = request
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        self.asked.append(".".join(labels).lower())
        wants_ipv4 = query[at + 1 : at + 3] == b"\0\1" and labels[-1].lower() != "invalid"
        answer = struct.pack("!HHHIH4B", 0xC00C, 1, 1, 0, 4, 127, 0, 0, 1) if wants_ipv4 else b""
        header = query[:2] + struct.pack("!5H", 0x8180, 1, wants_ipv4, 0, 0)
        sock.sendto(header + query[12 : at + 5] + answer, client)


class Pages(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        getattr(self, "page_" + self.path[1:].partition("?")[0].replace("/", "_"))()

    do_POST = do_GET

    def reply(self, body, kind="text/plain"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def start_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def stream_until_cut(self, event):
        """Sets `streaming` once it is under way, and `cut` when the connection breaks."""
        self.start_stream()
        with contextlib.suppress(OSError):
            for _ in range(PATIENCE * 40):
                self.chunk(event)
                self.server.streaming.set()
                if select.select([self.connection], [], [], 0.05)[0]:
                    break
            else:
                return
        self.server.cut.set()

    def page_hello(self):
        self.reply(b"hello\n")

    def page_big(self):
        self.reply(bytes(range(256)) * (1 << 17))

    def page_digest(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(hashlib.sha256(body).hexdigest().encode())

    def page_forever(self):
        self.stream_until_cut("tick\n")

    def page_confirm(self):
        self.server.confirmed.set()
        self.reply(b"")

    def page_withheld(self):
        """Sends its second event only once the client has confirmed the first."""
        self.start_stream()
        self.chunk("one\n")
        if self.server.confirmed.wait(2 * PATIENCE):
            self.chunk("two\n")
            self.chunk("")

    def page_paced(self):
        """Sends what the test puts in `events`, up to an empty one."""
        self.start_stream()
        while event := self.server.events.get(timeout=PATIENCE):
            self.chunk(event)
        self.chunk("")

    def page_duplex(self):
        """Answers each chunk of the request as it arrives."""
        self.start_stream()
        while size := int(self.rfile.readline(), 16):
            self.chunk(self.rfile.read(size + 2)[:-2].decode().upper())
        self.chunk("")
        self.close_connection = True

    def page_dropped(self):
        """Closes in good order, but before the end of its body."""
        self.start_stream()
        self.chunk("part\n")
        self.server.confirmed.wait(PATIENCE)
        self.close_connection = True

    def page_reset(self):
        """A body with no length, so that only the reset shows that it is not whole."""
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\npart\n")
        self.server.confirmed.wait(PATIENCE)
        reset(self.connection)
        self.close_connection = True

    def page_v1_chat_completions(self):
        """A scripted model: it makes the calls in `script`, one a turn, then talks without end."""
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.conversations.append(request)
        if self.server.turns:
            self.server.turns.acquire(timeout=2 * PATIENCE)

        def event(delta, finish=None):
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "script"}
            return f"data: {json.dumps(chunk | {'choices': choices})}\n\n"

        turn = sum(message["role"] == "tool" for message in request["messages"])
        if turn == len(self.server.script):
            return self.stream_until_cut(event({"content": "and on "}))
        name, arguments = self.server.script[turn]
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call{turn}", "type": "function", "function": function}
        events = event({"role": "assistant", "tool_calls": [call]}) + event({}, "tool_calls")
        self.reply(f"{events}data: [DONE]\n\n".encode(), "text/event-stream")


class Origin(Background, http.server.ThreadingHTTPServer):
    """With a folder, it serves TLS for `names` and leaves its certificate there."""

    def __init__(self, folder=None, names=()):
        super().__init__(LOOPBACK, Pages)
        self.requests, self.server_names, self.conversations, self.script = [], [], [], []
        self.streaming, self.cut, self.confirmed = (threading.Event() for _ in range(3))
        self.events = queue.Queue()
        # A semaphore, for a test that lets the model take its turns one by one.
        self.turns = None
        if folder:
            self.certificate, key = folder / "origin.crt", folder / "origin.key"
            alternatives = "subjectAltName=" + ",".join(f"DNS:{name}" for name in names)
            make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
            files = ["-addext", alternatives, "-keyout", key, "-out", self.certificate]
            subprocess.run(make + files, check=True, capture_output=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate, key)
            context.sni_callback = lambda _, name, __: self.server_names.append(name)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def server_bind(self):
        """Without the reverse name lookup that HTTPServer makes."""
        socketserver.TCPServer.server_bind(self)

    def grant(self, host="origin.test", table="egress"):
        return f'[[{table}]]\nhost = "{host}"\nports = [{self.port}]\naddress = "127.0.0.1"\n'

    def url(self, page, host="origin.test", scheme="http"):
        return f"{scheme}://{host}:{self.port}/{page}"


class Sink(Background, socketserver.ThreadingTCPServer):
    """Speaks first, and counts what it is sent."""

    def __init__(self, reset_after=None):
        super().__init__(LOOPBACK, None)
        self.received, self.closed, self.reset_after = 0, threading.Event(), reset_after

    def finish_request(self, connection, _):
        with contextlib.suppress(OSError):
            connection.sendall(b"welcome\n")
            before = self.received
            while data := connection.recv(1 << 16):
                self.received += len(data)
                if self.reset_after and self.received - before > self.reset_after:
                    return reset(connection)
            connection.sendall(b"%d\n" % self.received)
        self.closed.set()

    grant = Origin.grant


class Relay(Background, socketserver.ThreadingTCPServer):
    """From loopback to a Unix socket. While `flowing` is clear, it passes nothing."""

    def __init__(self, path):
        super().__init__(LOOPBACK, None)
        self.path, self.flowing = str(path), threading.Event()
        self.flowing.set()

    def finish_request(self, client, _):
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(self.path)
            other = {client: server, server: client}
            while ready := select.select(list(other), [], [], 2 * PATIENCE)[0]:
                data = ready[0].recv(1 << 16)
                if not data or not self.flowing.wait(2 * PATIENCE):
                    return
                other[ready[0]].sendall(data)
