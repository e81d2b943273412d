"""A stdio MCP server with the faults that its one argument, a JSON object, asks for.

It notes each call in calls.log, in its working directory, as evidence of what reached it.
"""

import json
import subprocess
import sys

options = json.loads(sys.argv[1])
tools = options.get("tools", ["echo", "shell", "secret"])
revision = options.get("revision", "2025-11-25")
stateless = revision == "2026-07-28"


def list_tools(params):
    start, size = int(params.get("cursor") or 0), options.get("page", len(tools))
    page = [{"name": name, "inputSchema": {"type": "object"}} for name in tools[start:][:size]]
    if options.get("stuck"):
        return {"tools": page, "nextCursor": "0"}
    return {"tools": page} | ({"nextCursor": str(start + size)} if tools[start + size :] else {})


def call(params):
    name, arguments = params["name"], params.get("arguments", {})
    with open("calls.log", "a") as log:
        print(json.dumps([name, arguments]), file=log)
    text = json.dumps({"server": options.get("name"), "tool": name, "arguments": arguments})
    if name == "meta":
        text = json.dumps(params.get("_meta"))
    if name == "shell":
        text = subprocess.getoutput(arguments["script"])
    if arguments.get("die"):
        sys.exit("dying as asked")
    return {"content": [{"type": "text", "text": text}]}


def answer(method, params):
    if stateless and "io.modelcontextprotocol/protocolVersion" not in params.get("_meta", {}):
        return None
    if method == "server/discover" and stateless:
        return {"supportedVersions": [revision], "capabilities": {"tools": {}}}
    if method == "initialize" and not stateless:
        info = {"name": "mock", "version": "1"}
        return {"protocolVersion": revision, "capabilities": {"tools": {}}, "serverInfo": info}
    handler = {"tools/list": list_tools, "tools/call": call}.get(method)
    return handler and handler(params)


for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request or options.get("silent"):
        continue
    result = answer(request["method"], request.get("params") or {})
    if result and stateless:
        result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    if options.get("noisy"):
        print("\n\x1b[31mstarting up\n{not json\n[1, 2]\n" * 50)
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
