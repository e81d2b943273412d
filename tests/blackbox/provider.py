"""A model provider that speaks both makers' APIs, and keeps its own bill."""

import hashlib
import json
import threading

from harness import PATIENCE
from sites import Site, SitePages

# In billionths of a dollar for each token, as PRICES says for a million.
INPUT, OUTPUT = 2000, 10_000
PRICES = '[prices.m]\ninput = "2.00 USD"\noutput = "10.00 USD"\n'


class ProviderPages(SitePages):
    """It writes as much as it may, and bills all of that whether or not anyone listens."""

    def page_v1(self):
        if self.command == "GET":
            return self.reply(b"{}", "application/json")
        server, self.asked = self.server, json.loads(self.body)
        if server.status != 200:
            return self.answer(server.status)
        keys = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        self.output = min([server.length, *(self.asked[it] for it in keys if it in self.asked)])
        self.input = server.input or len(self.body) // 4
        bill = self.input * INPUT + self.output * OUTPUT
        server.bills.append((hashlib.sha256(self.body).hexdigest(), bill))
        whole, events = getattr(self, "of_" + self.path.rpartition("/")[2], self.of_completions)()
        if not self.asked.get("stream"):
            return self.reply(json.dumps(whole).encode(), "application/json")
        self.start_stream()
        for position, event in enumerate(events):
            if position == 3:
                server.streams.append(self)
                assert server.flowing.wait(PATIENCE)
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.chunk(f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n")
        self.chunk("")

    def openai_usage(self, input, output):
        cached = {"cached_tokens": self.server.read, "cache_write_tokens": self.server.written}
        return {
            input: self.input + sum(cached.values()),
            output: self.output,
            f"{input}_details": cached,
        }

    def of_completions(self):
        usage = {"usage": self.openai_usage("prompt_tokens", "completion_tokens")}
        events = [{"choices": [{"index": 0, "delta": {"content": "hi"}}]}] * 5
        if self.asked.get("stream_options", {}).get("include_usage") and self.server.reports:
            events.append({"choices": []} | usage)
        return {"choices": [{"message": {"content": "hi"}}]} | usage, [*events, "[DONE]"]

    def of_responses(self):
        whole = {"output": [], "usage": self.openai_usage("input_tokens", "output_tokens")}
        events = [{"type": "response.output_text.delta", "delta": "hi"}] * 5
        return whole, [*events, {"type": "response.incomplete", "response": whole}]

    def of_messages(self):
        usage = {
            "input_tokens": self.input,
            "cache_read_input_tokens": self.server.read,
            "cache_creation_input_tokens": self.server.written,
        }
        start = {"role": "assistant", "content": [], "usage": usage | {"output_tokens": 1}}
        text = {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "text_delta", "text": "hi"},
        }
        counts = [
            {"type": "message_delta", "delta": {}, "usage": {"output_tokens": it}}
            for it in (self.output // 2, self.output)
        ]
        events = [{"type": "message_start", "message": start}, *[text] * 5, *counts]
        return start | {"usage": usage | {"output_tokens": self.output}}, [
            *events,
            {"type": "message_stop"},
        ]


class Provider(Site):
    """While `flowing` is clear, each stream stops after its third event."""

    def __init__(self, authority):
        super().__init__(authority)
        self.RequestHandlerClass, self.bills, self.streams = ProviderPages, [], []
        self.status, self.length, self.reports = 200, 50, True
        self.input = self.read = self.written = 0
        self.flowing = threading.Event()
        self.flowing.set()

    def bill(self):
        return sum(bill for _, bill in self.bills)

    def asked(self):
        return [json.loads(body) for method, body in self.bodies if method == "POST"]

    def profile(self, limits="", prices=PRICES):
        makers = [("origin.test", "openai"), ("other.test", "anthropic")]
        grants = "".join(f'{self.grant(host)}meter = "{maker}"\n' for host, maker in makers)
        urls = (
            f'env.OPENAI_BASE_URL = "{self.url("v1")}"\n'
            f'env.ANTHROPIC_BASE_URL = "{self.url("", "other.test")}"\n'
        )
        keys = 'env.OPENAI_API_KEY = "none"\nenv.ANTHROPIC_API_KEY = "none"\n'
        return f"{urls}{keys}{grants}{prices}[limits]\n{limits}\n"
