"""The other programs that do a door's job, each on loopback in front of the stage's origin."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from stage import TOOLS, Stage, background

FASTMCP = """
import sys
from fastmcp.server import create_proxy
create_proxy(sys.argv[1]).run(
    "http", show_banner=False, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning"
)
"""
SQUID = """
http_port 127.0.0.1:{port}
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
acl granted dstdomain -n origin.test
http_access allow granted
http_access deny all
access_log stdio:{folder}/access.log
cache_log {folder}/cache.log
cache deny all
pid_filename none
pinger_enable off
netdb_filename none
visible_hostname bench
shutdown_lifetime 0 seconds
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listening(child: subprocess.Popen[str], port: int) -> str:
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
        if child.poll() is not None:
            break
        time.sleep(0.1)
    sys.exit(f"{child.args!r} did not start")


@contextlib.contextmanager
def fastmcp(stage: Stage) -> Iterator[str]:
    """It loads the CA store for each call, so one of a single certificate is its best case."""
    port, store = free_port(), str(stage.home / "trust/authority.crt")
    env = {"SSL_CERT_FILE": store, "FASTMCP_CHECK_FOR_UPDATES": "off", "HOME": os.getcwd()}
    command = [str(TOOLS / "peers/bin/python"), "-c", FASTMCP]
    with background([*command, f"http://127.0.0.1:{stage.port}/mcp", str(port)], env=env) as child:
        yield f"http://{listening(child, port)}/mcp"


@contextlib.contextmanager
def squid() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="redoubt-bench-") as folder:
        # Started by root, it becomes another user.
        os.chmod(folder, 0o777)
        port, settings = free_port(), Path(folder, "squid.conf")
        settings.write_text(SQUID.format(port=port, folder=folder))
        Path(folder, "hosts").write_text("127.0.0.1 origin.test\n")
        command = ["/usr/sbin/squid", "-N", "-n", f"bench{port}", "-f", str(settings)]
        with background(command) as child:
            yield listening(child, port)
