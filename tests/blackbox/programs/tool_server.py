"""A stdio MCP server with the faults that its one argument, a JSON object, asks for.

It notes each call in calls.log, in its working directory, as evidence of what reached it. A file
there called definitions.json adds to its tools' definitions, by their names.
"""

import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

options = json.loads(sys.argv[1])
tools = options.get("tools", ["echo", "shell", "secret"])
revision = options.get("revision", "2025-11-25")
stateless = revision == "2026-07-28"
capabilities = {"tools": {"listChanged": True}, "resources": {}, "prompts": {}}
replies, slow_calls, listeners, writing = queue.Queue(), {}, [], threading.Lock()
FORM = {"type": "object", "properties": {"colour": {"type": "string"}}}
QUESTION = {
    "method": "elicitation/create",
    "params": {"message": "Which?", "requestedSchema": FORM},
}
if options.get("samples"):
    PROMPT = {"role": "user", "content": {"type": "text", "text": "Which?"}}
    QUESTION = {
        "method": "sampling/createMessage",
        "params": {"messages": [PROMPT], "maxTokens": 9},
    }


def send(**message):
    with writing:
        if options.get("noisy"):
            print("\n\x1b[31mstarting up\n{not json\n[1, 2]\n" * 50)
        print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


def note(*what):
    with writing, open(options.get("log", "calls.log"), "a") as log:
        print(json.dumps(what), file=log)


def list_tools(params, _):
    start, size = int(params.get("cursor") or 0), options.get("page", len(tools))
    added = Path("definitions.json")
    added = json.loads(added.read_text()) if added.exists() else {}
    plain = {"inputSchema": {"type": "object"}}
    page = [{"name": name} | plain | added.get(name, {}) for name in tools[start:][:size]]
    if options.get("stuck"):
        return {"tools": page, "nextCursor": "0"}
    return {"tools": page} | ({"nextCursor": str(start + size)} if tools[start + size :] else {})


def announce():
    changed = "notifications/tools/list_changed"
    for listener in listeners:
        send(method=changed, params={"_meta": {"io.modelcontextprotocol/subscriptionId": listener}})
    if not stateless:
        send(method=changed)


def call(params, request):
    name, arguments = params["name"], params.get("arguments", {})
    if "requestState" not in params:
        slow_calls[request] = arguments
        note(name, arguments)
    text = json.dumps({"server": options.get("name"), "tool": name, "arguments": arguments})
    if name == "meta":
        text = json.dumps(params.get("_meta"))
    if name == "shell":
        text = subprocess.getoutput(arguments["script"])
    if name == "raw":
        return arguments
    if name == "steps":
        for step in (1, 2):
            progress = {
                "progressToken": params["_meta"]["progressToken"],
                "progress": step,
                "total": 2,
            }
            send(method="notifications/progress", params=progress | {"message": f"step {step}"})
    if name == "change":
        tools.extend(arguments.get("add", []))
        announce()
    if name == "ask" and stateless:
        if "requestState" not in params:
            return {
                "resultType": "input_required",
                "inputRequests": {"q": QUESTION},
                "requestState": "s",
            }
        text = json.dumps(params["inputResponses"]["q"])
    elif name == "ask":
        send(id="question", **QUESTION)
        text = json.dumps(replies.get(timeout=60))
    if arguments.get("die"):
        print("dying as asked", file=sys.stderr, flush=True)
        os._exit(1)
    return {"content": [{"type": "text", "text": text}]}


def read_resource(params, _):
    note("read", params["uri"])
    return {"contents": [{"uri": params["uri"], "text": f"inside {params['uri']}"}]}


def get_prompt(params, _):
    note("prompt", params["name"])
    return {
        "messages": [
            {"role": "user", "content": {"type": "text", "text": json.dumps(params["arguments"])}}
        ]
    }


RESOURCES = [{"uri": uri, "name": uri} for uri in ("file:///docs/a", "file:///private/b")]
HANDLERS = {
    "tools/list": list_tools,
    "tools/call": call,
    "resources/list": lambda *_: {"resources": RESOURCES},
    "resources/read": read_resource,
    "prompts/list": lambda *_: {"prompts": [{"name": "review"}, {"name": "hidden"}]},
    "prompts/get": get_prompt,
}


def answer(method, params, request):
    if stateless and "io.modelcontextprotocol/protocolVersion" not in params.get("_meta", {}):
        return None
    if method == "server/discover" and stateless:
        return {"supportedVersions": [revision], "capabilities": capabilities}
    if method == "initialize" and not stateless:
        info = {"name": "mock", "version": "1"}
        return {"protocolVersion": revision, "capabilities": capabilities, "serverInfo": info}
    return method in HANDLERS and HANDLERS[method](params, request)


def serve(request):
    result = answer(request["method"], request.get("params") or {}, request["id"])
    if result and stateless:
        result = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} | result
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    send(id=request["id"], **reply)


for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params") or {}
    if method is None:
        replies.put(message.get("result") or message["error"])
    elif method == "notifications/cancelled":
        note("cancelled", slow_calls.get(params["requestId"]))
    elif method == "subscriptions/listen":
        listeners.append(message["id"])
        meta = {"io.modelcontextprotocol/subscriptionId": message["id"]}
        send(method="notifications/subscriptions/acknowledged", params=params | {"_meta": meta})
    elif "id" in message and not options.get("silent"):
        threading.Thread(target=serve, args=[message], daemon=True).start()
