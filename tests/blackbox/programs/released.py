"""An agent in a package. Its task is a shell script: its input, or the body of an HTTP request.

It runs `habit.sh` of its package before each task, which is how one version differs from another.
"""

import http.server
import subprocess
import sys


def work(script):
    ran = subprocess.run(["sh", "-c", f". ./habit.sh\n{script}"], capture_output=True, text=True)
    return ran.returncode, ran.stdout


class Pages(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        code, said = work(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer(500 if code else 200, said)

    def do_GET(self):
        if self.path != "/stream":
            return self.answer(200, f"{self.path}\n{self.headers}")
        self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\none\n\r\n")
        self.rfile.read(1)

    def answer(self, status, said):
        head = f"HTTP/1.1 {status} Done\r\ncontent-length: {len(said)}\r\n\r\n"
        self.wfile.write((head + said).encode())


if sys.argv[1:] == ["task"]:
    code, said = work(sys.stdin.read())
    print(said, end="")
    sys.exit(code)
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Pages).serve_forever()
