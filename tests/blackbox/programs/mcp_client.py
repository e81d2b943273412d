"""Sends each line of its input to the gateway, and prints each answer as a line.

A line is a JSON object of `body`, which is text or a JSON-RPC request, and `headers`.
"""

import json
import os
import sys
import urllib.error
import urllib.request

TYPES = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

print(os.environ["REDOUBT_RUN"], flush=True)
for line in sys.stdin:
    order = json.loads(line)
    body = order["body"] if isinstance(order["body"], str) else json.dumps(order["body"])
    url, headers = os.environ["REDOUBT_MCP_URL"], TYPES | order["headers"]
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers))
    except urllib.error.HTTPError as error:
        response = error
    answer = {"status": response.status, "body": response.read().decode()}
    print(json.dumps(answer | {"session": response.headers["Mcp-Session-Id"]}), flush=True)
