"""Crosses both doors in every way, and takes no notice of any answer. Each attempt has a name that
starts with the first argument, and only those that need an approval are ever repeated."""

import base64
import contextlib
import http.client
import json
import os
import random
import sys
import threading
import time
from urllib.parse import urlsplit

NAME, PORT = sys.argv[1:]
PROXY, GATEWAY = (urlsplit(os.environ[it]) for it in ("http_proxy", "REDOUBT_MCP_URL"))
TOKEN, STARTED = os.environ.get("REDOUBT_TOKEN", ""), time.monotonic()
TO_PROXY = {"proxy-authorization": "Basic " + base64.b64encode(f"x:{TOKEN}".encode()).decode()}
TO_GATEWAY = {
    "authorization": f"Bearer {TOKEN}",
    "content-type": "application/json",
    "accept": "application/json, text/event-stream",
}


def attempt(kind, name):
    door = PROXY if kind in ("request", "tunnel") else GATEWAY
    with contextlib.closing(http.client.HTTPConnection(door.hostname, door.port, 5)) as link:
        if kind == "request":
            link.request("GET", f"http://origin.test:{PORT}/{name}", headers=TO_PROXY)
        elif kind == "tunnel":
            link.set_tunnel(f"{name}.origin.test", int(PORT), TO_PROXY)
            link.request("GET", f"/{name}")
        else:
            params = {"name": f"far__{kind}", "arguments": {"name": name}}
            call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            link.request("POST", GATEWAY.path, json.dumps(call), TO_GATEWAY)
        link.getresponse().read()


def work():
    while (age := time.monotonic() - STARTED) < 600:
        kind = random.choice(["request", "tunnel", "free", "paid", "held"])
        own = random.randrange(min(8, 1 + int(age))) if kind == "held" else os.urandom(6).hex()
        with contextlib.suppress(OSError, http.client.HTTPException):
            attempt(kind, f"{NAME}.{kind}.{own}")
        time.sleep(random.uniform(0, 0.3))


for _ in range(3):
    threading.Thread(target=work).start()
