"""Makes attempts that no profile grants, in floods. Each line of its input is a JSON object with
the arguments of `flood`, and is answered with the number of refusals that came back."""

import base64
import contextlib
import http.client
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

PROXY, GATEWAY = (urlsplit(os.environ[it]) for it in ("http_proxy", "REDOUBT_MCP_URL"))
TOKEN, ENDS = os.environ.get("REDOUBT_TOKEN", ""), time.monotonic() + 4 * 3600
TO_PROXY = {"proxy-authorization": "Basic " + base64.b64encode(f"x:{TOKEN}".encode()).decode()}
TO_GATEWAY = {
    "authorization": f"Bearer {TOKEN}",
    "content-type": "application/json",
    "accept": "application/json, text/event-stream",
}


def is_refused(link, kind, name, padding):
    if kind == "egress":
        link.request("GET", f"http://{name}.test/{padding}", headers=TO_PROXY)
    else:
        params = {"name": name, "arguments": {"padding": padding}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        link.request("POST", GATEWAY.path, json.dumps(call), TO_GATEWAY)
    return b"Redoubt refused this" in link.getresponse().read()


def flood(kinds, count, name="refused", names=1, padding="", pause=0, clients=4):
    """`count` attempts of each kind, `egress` or `tool`. Their targets are `name` and a number."""

    def work(kind, first):
        door, refused = PROXY if kind == "egress" else GATEWAY, 0
        with contextlib.closing(http.client.HTTPConnection(door.hostname, door.port, 60)) as link:
            for number in range(first, count, clients):
                if time.monotonic() > ENDS:
                    break
                try:
                    refused += is_refused(link, kind, f"{name}{number % names}", padding)
                except (OSError, http.client.HTTPException):
                    link.close()
                time.sleep(pause)
        return refused

    with ThreadPoolExecutor(clients * len(kinds)) as pool:
        shares = [pool.submit(work, kind, first) for kind in kinds for first in range(clients)]
    return sum(it.result() for it in shares)


print(os.environ.get("REDOUBT_RUN", "ready"), flush=True)
for line in sys.stdin:
    print(flood(**json.loads(line)), flush=True)
