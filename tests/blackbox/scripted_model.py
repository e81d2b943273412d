"""A model on loopback that takes a real agent through a script, and keeps its own bill.

with ScriptedModel() as model:
    model.script += [listing := Shell("ls"), Say("Done.")]
    ...  # The agent runs, with `model.url` as its base URL.
    assert "calc.py" in listing.output
"""

import dataclasses
import gzip
import http.server
import json
import re
import socketserver
import subprocess
import sys
import traceback
import zlib

import scripted_apis as apis
from harness import PATIENCE
from mocks import LOOPBACK, Background
from scripted_agents import Answer, Say, agent_of, text_of
from scripted_apis import FOUND, Usage
from sites import SitePages
from websockets.extensions.permessage_deflate import ServerPerMessageDeflateFactory
from websockets.frames import DATA_OPCODES, Frame
from websockets.server import ServerProtocol

# In billionths of a dollar for each token, from LiteLLM's table: fresh input, input read from the
# cache, input written to it, and output.
PRICES = {
    "claude-haiku-4-5": (1000, 100, 1250, 5000),
    "claude-haiku-5-5": (100, 10, 125, 500),
    # LiteLLM does not list Claude Code's default yet, so this one is from genai-prices.
    "claude-opus-5-6": (4000, 200, 5000, 20_000),
    "claude-sonnet-4-5": (3000, 300, 3750, 15_000),
    "claude-sonnet-5": (2000, 200, 2500, 10_000),
    "claude-sonnet-5-5": (2000, 100, 2500, 10_000),
    "gemini-3.1-pro-preview": (2000, 200, None, 12_000),
    "gpt-4o": (2500, 1250, None, 10_000),
    "gpt-4o-mini": (150, 75, None, 600),
    "gpt-5-mini": (250, 25, None, 2000),
    "gpt-5.4": (2500, 250, None, 15_000),
    "gpt-5.5": (5000, 500, None, 30_000),
    "gpt-5.6-sol": (5000, 500, 6250, 30_000),
    "gpt-6-luna": (100, 10, 125, 500),
    "gpt-6.2-sol": (2000, 100, 2500, 10_000),
}
SEARCH_FEE = 10_000_000
SUMMARY = "The user wants the sum put right."
ASIDE = "Put the sum right"
DECODERS = {
    "identity": bytes,
    "gzip": gzip.decompress,
    "deflate": zlib.decompress,
    "zstd": lambda body: subprocess.check_output(["zstd", "-dc"], input=body),
}


@dataclasses.dataclass
class Request:
    """A WebSocket's message has the method `WS`, and the headers of its handshake."""

    method: str
    path: str
    headers: dict
    body: dict | None
    # One of `step`, `aside`, `search`, `compaction` and `warm-up`, if the model answered it.
    kind: str | None = None
    cost: int = 0
    reply: dict | None = None


def tokens(value):
    return len(json.dumps(value)) // 4


def turns_of(asked):
    turns = asked.get("messages") or asked.get("contents") or asked.get("input") or []
    return [{"role": "user", "content": turns}] if isinstance(turns, str) else turns


def news_in(asked):
    """What the agent has added since the model last spoke."""
    news = []
    for turn in turns_of(asked):
        spoke = turn.get("role") in ("assistant", "model") or turn.get("type", "").endswith("_call")
        news = [] if spoke else [*news, turn]
    return news


class ModelPages(SitePages):
    def do_GET(self):
        body = DECODERS[self.headers["Content-Encoding"] or "identity"](self.read_body())
        request = self.keep(self.command, body)
        path = self.path.partition("?")[0]
        if request.headers.get("upgrade", "").lower() == "websocket":
            return self.converse() if self.server.websockets else self.answer(426)
        try:
            whole, events = self.route(path, request) if self.command == "POST" else (None, None)
        except Exception:
            # An agent would try again for minutes after a dropped connection.
            self.answer(400)
            raise
        if whole is None:
            return self.answer(404)
        request.reply = whole
        if not (events and (request.body.get("stream") or ":stream" in path)):
            return self.reply(json.dumps(whole).encode(), "application/json")
        self.start_stream()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.chunk(f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n")
        self.chunk("")

    do_POST = do_HEAD = do_GET

    def keep(self, method, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(method, self.path, headers, json.loads(body) if body else None)
        self.server.requests.append(request)
        return request

    def route(self, path, request):
        model, asked = self.server, request.body
        if path.endswith(("/messages/count_tokens", "/responses/input_tokens")):
            return {"input_tokens": tokens(asked)}, None
        if path.endswith(":countTokens"):
            return {"totalTokens": tokens(asked)}, None
        if path.endswith("/alpha/search"):
            request.kind, request.cost = "search", SEARCH_FEE
            return {"encrypted_output": "c2VhbGVk", "output": text_of(FOUND)}, None
        if path.endswith("/responses/compact"):
            asked = asked | {"input": [*turns_of(asked), {"type": "compaction_trigger"}]}
            whole, _ = model.respond(request, asked)
            kept = {name: whole[name] for name in ("id", "created_at", "output", "usage")}
            return kept | {"object": "response.compaction"}, None
        if path.endswith("/responses"):
            return model.respond(request, asked)
        if path.endswith("/messages"):
            return model.generate(apis.messages, request, asked)
        if path.endswith("/chat/completions"):
            return model.generate(apis.completions, request, asked)
        if named := re.search("/models/(.+):(generate|streamGenerate)Content$", path):
            return model.generate(apis.gemini, request, asked | {"model": named[1]})
        return None, None

    def converse(self):
        self.close_connection, message = True, b""
        socket = ServerProtocol(extensions=[ServerPerMessageDeflateFactory()], max_size=None)
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        socket.receive_data(f"{self.requestline}\r\n{headers}\r\n".encode())
        socket.send_response(socket.accept(*socket.events_received()))
        while True:
            self.wfile.write(b"".join(socket.data_to_send()))
            if socket.close_expected() or not (data := self.rfile.read1()):
                return
            socket.receive_data(data)
            for frame in socket.events_received():
                if not isinstance(frame, Frame) or frame.opcode not in DATA_OPCODES:
                    continue
                message += frame.data
                if frame.fin:
                    request, message = self.keep("WS", message), b""
                    request.reply, events = self.server.respond(request, request.body)
                    for event in events:
                        socket.send_text(json.dumps(event).encode())


class ScriptedModel(Background, http.server.ThreadingHTTPServer):
    """Each turn of the agent's own loop takes the next step from `script`."""

    def __init__(self, script=()):
        super().__init__(LOOPBACK, ModelPages)
        self.url = "http://{}:{}".format(*self.server_address)
        self.script, self.requests, self.faults = list(script), [], []
        # Without them, Codex falls back to HTTP.
        self.websockets = True
        # A semaphore, for a test that lets the model take its steps one by one.
        self.turns = None
        self.under_way, self.histories = None, {}

    def server_bind(self):
        """Without the reverse name lookup that HTTPServer makes."""
        socketserver.TCPServer.server_bind(self)

    def __exit__(self, *_):
        super().__exit__()
        assert not self.faults, "\n".join(dict.fromkeys(self.faults))

    def handle_error(self, *_):
        """An agent may cut a connection. Anything else would otherwise pass for a network fault."""
        if not isinstance(sys.exception(), OSError):
            self.faults.append(traceback.format_exc(limit=-1))

    def bill(self):
        """In billionths of a dollar."""
        return sum(request.cost for request in self.requests)

    def asked(self, kind):
        return [request for request in self.requests if request.kind == kind]

    def heard(self):
        return text_of([request.body for request in self.requests])

    def respond(self, request, asked):
        """An earlier response that is named counts as input again, as it does at OpenAI."""
        earlier = asked.get("previous_response_id")
        history = [*(self.histories[earlier] if earlier else []), *turns_of(asked)]
        whole, events = self.generate(apis.responses, request, asked | {"input": history})
        self.histories[whole["id"]] = history + whole["output"]
        return whole, events

    def generate(self, api, request, asked):
        request.kind, answer = self.decide(asked)
        if request.kind == "warm-up":
            return api(asked, answer, Usage())
        # Claude Code turns to an older model, without a word, when its default is refused.
        prices = PRICES.get(re.sub(r"-\d{8}$", "", asked["model"]))
        assert prices, f"no agent should ask for {asked['model']}, unless its default was refused"
        total = tokens(asked)
        read, written = total // 2, total // 4 if prices[2] else 0
        limits = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        output = min([tokens(vars(answer)), *(asked[it] for it in limits if asked.get(it))])
        counts = (total - read - written, read, written, output)
        used = Usage(*counts, searches=int(bool(answer.searched)))
        request.cost = used.searches * SEARCH_FEE + sum(
            count * price for count, price in zip(counts, prices, strict=True) if count
        )
        return api(asked, answer, used)

    def decide(self, asked):
        news, agent = text_of(news_in(asked)), agent_of(asked)
        if asked.get("generate") is False:
            return "warm-up", Answer()
        if self.under_way and agent:
            self.under_way.output, self.under_way = news, None
        if "compaction_trigger" in news.split("\n"):
            return "compaction", Answer(compacted=True)
        if "create a detailed summary of the conversation" in news:
            return "compaction", Answer(f"<summary>{SUMMARY}</summary>")
        if wanted := re.search("Perform a web search for the query: (.*)", news):
            return "search", Answer(FOUND["title"], searched=wanted[1])
        if not agent:
            return "aside", Answer(ASIDE)
        if self.turns:
            self.turns.acquire(timeout=2 * PATIENCE)
        self.under_way = self.script.pop(0) if self.script else Say("There is no more to do.")
        answer = agent(self.under_way)
        return "search" if answer.searched else "step", answer
