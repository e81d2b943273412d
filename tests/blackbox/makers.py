"""A provider of every API that is metered, which uses all that a request lets it use."""

import contextlib
import json
import threading
import urllib.parse

from harness import PATIENCE
from sites import Site, SitePages
from test_approvals import Shell
from websockets.sync.server import serve

SAID = [{"role": "user", "content": "hi"}]
CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# The most that one search finds, in tokens, and the most searches that a model wants to make.
FOUND, SEARCHES = 50_000, 20


def tokens(body):
    return len(json.dumps(body)) // 4


def search_tool(asked):
    return next((it for it in asked.get("tools", []) if "web_search" in it.get("type", "")), None)


class Model:
    """Gives each reply whole and as events. `used` has the input, output and searches of each."""

    def __init__(self):
        self.length, self.searches, self.used, self.contexts = 50, 0, [], {}
        # Keys to add to a reply, and to its usage.
        self.says, self.counts = {}, {}

    def output(self, asked):
        config = asked.get("generationConfig") or asked.get("generation_config") or {}
        caps = [
            it[key] for it in (asked, config) for key in (*CAPS, "maxOutputTokens") if key in it
        ]
        return min([self.length, *caps])

    def use(self, input, output, searches=0):
        self.used.append((input, output, searches))
        return input, output

    def chat(self, asked):
        usage = self.use(tokens(asked), self.output(asked))
        usage = dict(zip(("prompt_tokens", "completion_tokens"), usage, strict=True)) | self.counts
        choices = [{"index": 0, "delta": {"content": "hi"}, "finish_reason": "stop"}]
        events = [{"choices": choices} | self.says]
        if asked.get("stream_options"):
            events.append({"choices": [], "usage": usage})
        else:
            events[0]["usage"] = usage
        return {"choices": choices, "usage": usage} | self.says, [*events, "[DONE]"]

    def responses(self, asked):
        own = tokens(asked) + self.contexts.get(asked.get("previous_response_id"), 0)
        searches = min(self.searches, asked.get("max_tool_calls", SEARCHES)) * bool(
            search_tool(asked)
        )
        input = own + sum(own + min(128_000, FOUND * (it + 1)) for it in range(searches))
        counts = (0, 0) if asked.get("generate") is False else (input, self.output(asked))
        input, output = self.use(*counts, searches)
        name = f"resp_{len(self.used)}"
        self.contexts[name] = own + output
        calls = [{"type": "web_search_call", "action": {"type": "search"}}] * searches
        usage = {"input_tokens": input, "output_tokens": output} | self.counts
        whole = {"id": name, "output": calls, "usage": usage} | self.says
        items = [{"type": "response.output_item.added", "item": it} for it in calls]
        created = {"type": "response.created", "response": {"id": name}}
        return whole, [created, *items, {"type": "response.completed", "response": whole}]

    def messages(self, asked):
        thread = asked.get("thread", {})
        own = tokens(asked) + self.contexts.get(thread.get("previous_message_id"), 0)
        tool, each = search_tool(asked), self.output(asked)
        searches = min(self.searches, tool.get("max_uses", SEARCHES)) if tool else 0
        # The cap is for each pass, and each pass reads all that came before it.
        passes = [own + it * (FOUND + each) for it in range(searches + 1)]
        input, output = self.use(sum(passes), each * len(passes), searches)
        name = f"msg_{len(self.used)}"
        self.contexts[name] = passes[-1] + each
        usage = {"input_tokens": input, "output_tokens": output} | self.counts
        usage["server_tool_use"] = {"web_search_requests": searches}
        start = {"id": name, "usage": {"input_tokens": own, "output_tokens": 1}}
        use = {"type": "content_block_start", "content_block": {"type": "server_tool_use"}}
        return {"id": name, "content": [], "usage": usage} | self.says, [
            {"type": "message_start", "message": start | self.says},
            *[use] * searches,
            {"type": "message_delta", "usage": usage},
            {"type": "message_stop"},
        ]

    def gemini(self, asked):
        input, output = self.use(tokens(asked), self.output(asked))
        usage = {"promptTokenCount": input, "totalTokenCount": input + output}
        usage |= {"candidatesTokenCount": output - output // 2, "thoughtsTokenCount": output // 2}
        piece = {"candidates": [{"content": {"role": "model", "parts": [{"text": "hi"}]}}]}
        whole = piece | {"usageMetadata": usage | self.counts}
        return whole, [piece | {"usageMetadata": {"promptTokenCount": input}}, whole]

    def cost(self, input, output, search=0.01):
        """In billionths of a dollar, at so many dollars for a million tokens and for a search."""
        prices = (input * 1000, output * 1000, search * 1e9)
        return [round(sum(a * b for a, b in zip(it, prices, strict=True))) for it in self.used]


class MakerPages(SitePages):
    def page_hello(self):
        server, path = self.server, urllib.parse.urlsplit(self.path).path
        ends = {
            "completions": server.chat,
            "responses": server.responses,
            "compact": server.responses,
            "messages": server.messages,
            "awPredict": server.messages,
            "enerateContent": server.gemini,
        }
        answer = next((it for end, it in ends.items() if path.endswith(end)), None)
        asked = {}
        with contextlib.suppress(ValueError):
            asked = json.loads(self.body)
        if "count" in path or "input_tokens" in path:
            return self.json({"input_tokens": tokens(asked), "totalTokens": tokens(asked)})
        if not answer or not {"messages", "input", "contents"} & set(asked):
            return self.json({"ordinary": True})
        if unknown := [it for it in server.unknown if it in asked]:
            error = {"detail": [{"type": "extra_forbidden", "loc": ["body", unknown[0]]}]}
            return self.answer(422, json.dumps(error).encode())
        whole, events = answer(asked)
        if not asked.get("stream") and "alt=sse" not in self.path:
            return self.json(events if ":streamG" in path else whole)
        self.start_stream()
        for event in server.edit(events):
            self.chunk(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n")
        self.chunk("")

    page_v1 = page_hello

    def json(self, value):
        self.reply(json.dumps(value).encode(), "application/json")


class Maker(Site, Model):
    """It answers 422 to the keys in `unknown`, and streams what `edit` makes of its events."""

    def __init__(self, authority=None):
        Site.__init__(self, authority)
        Model.__init__(self)
        self.RequestHandlerClass, self.unknown, self.edit = MakerPages, [], iter

    def asked(self):
        return [json.loads(body) for _, body in self.bodies]


class SocketMaker(Model):
    """The Responses API over a WebSocket. `on_message` sees each message before it is answered."""

    def __init__(self, authority):
        super().__init__()
        self.messages_seen, self.on_message, self.edit = [], lambda _: None, iter
        context = authority.context()
        # The tests' threaded client can lose its first request if a ticket comes while it writes.
        context.num_tickets = 0
        self.server = serve(self.converse, "127.0.0.1", 0, ssl=context, max_size=None)
        self.port = self.server.socket.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()

    def converse(self, socket):
        key = socket.request.headers.get("Authorization")
        while asked := json.loads(socket.recv(PATIENCE)):
            self.on_message(asked)
            self.messages_seen.append(asked)
            for event in self.edit(self.responses(asked)[1]):
                socket.send(json.dumps(event | {"echo": key}))

    grant = Site.grant


class Client:
    """A run that sends what the test hands it to `maker`, under each of the names in `hosts`."""

    def __init__(self, user, maker, limits='spend = "5 USD"', hosts=("origin.test",), terms=""):
        self.user, self.maker, self.host, self.sent = user, maker, hosts[0], 0
        grants = "".join(maker.grant(host) + terms for host in hosts)
        self.shell = Shell(user, f"{grants}[limits]\n{limits}\n")

    def post(self, path, body, host=None, flags=""):
        """The status, and the answer."""
        self.sent += 1
        file = self.user.work / f"{self.shell.run}.{self.sent}"
        file.write_bytes(body if isinstance(body, bytes) else json.dumps(body).encode())
        url = self.maker.url(path, host or self.host)
        said = self.shell(
            f"curl -sN -w ' %{{http_code}}' {flags} --data-binary @{file.name} '{url}'"
        )
        return int(said[-3:]), said[:-3]

    def calls(self):
        return calls(self.user, self.shell.run)

    def costs(self):
        return [it.get("cost_nano_usd") for it in self.calls()]


def calls(user, run=None):
    """The detail of each call to a model, together with its outcome's."""
    rows = [it for it in user.log(kind="egress", decision="allow") if "model" in it["detail"]]
    return [it["detail"] | user.outcome_of(it) for it in rows if run in (None, it["run"])]
