"""A model's answer in each maker's shape. Each function gives it whole, and as a stream."""

import dataclasses
import json
import secrets

FOUND = {"url": "https://origin.test/addition", "title": "Addition is written with a plus sign"}


@dataclasses.dataclass
class Usage:
    """The three kinds of input do not overlap."""

    fresh: int = 0
    read: int = 0
    written: int = 0
    output: int = 0
    searches: int = 0

    @property
    def input(self):
        return self.fresh + self.read + self.written


def new_id(kind):
    return f"{kind}_{secrets.token_hex(12)}"


def messages(asked, answer, used):
    blocks = []
    if answer.searched:
        call, query = new_id("srvtoolu"), {"query": answer.searched}
        found = [FOUND | {"type": "web_search_result", "encrypted_content": "c2VhbGVk"}]
        blocks += [
            {"type": "server_tool_use", "id": call, "name": "web_search", "input": query},
            {"type": "web_search_tool_result", "tool_use_id": call, "content": found},
        ]
    if answer.text:
        blocks.append({"type": "text", "text": answer.text})
    if answer.tool:
        call = {"id": new_id("toolu"), "name": answer.tool, "input": answer.input}
        blocks.append({"type": "tool_use"} | call)
    counts = {
        "input_tokens": used.fresh,
        "cache_read_input_tokens": used.read,
        "cache_creation_input_tokens": used.written,
    }
    lifetimes = {"ephemeral_5m_input_tokens": used.written, "ephemeral_1h_input_tokens": 0}
    first = counts | {"cache_creation": lifetimes, "service_tier": "standard", "output_tokens": 1}
    last = counts | {"output_tokens": used.output}
    if used.searches:
        last["server_tool_use"] = {"web_search_requests": used.searches, "web_fetch_requests": 0}
    end = {"stop_reason": "tool_use" if answer.tool else "end_turn", "stop_sequence": None}
    head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": asked["model"]}
    events = [{"type": "message_start", "message": head | {"content": [], "usage": first}}]
    for index, block in enumerate(blocks):
        empty, deltas = {}, []
        if "text" in block:
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
        if "input" in block:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            empty, deltas = {"input": {}}, [delta]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": it} for it in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": end, "usage": last}, {"type": "message_stop"}]
    return head | end | {"content": blocks, "usage": first | last}, events


def openai_usage(used, input, output):
    return {
        input: used.input,
        f"{input}_details": {"cached_tokens": used.read, "cache_write_tokens": used.written},
        output: used.output,
        f"{output}_details": {"reasoning_tokens": used.output // 4},
        "total_tokens": used.input + used.output,
    }


def completions(asked, answer, used):
    message = {"role": "assistant", "content": answer.text or None}
    if answer.tool:
        function = {"name": answer.tool, "arguments": json.dumps(answer.input)}
        call = {"index": 0, "id": new_id("call"), "type": "function", "function": function}
        message["tool_calls"] = [call]
    end = {"index": 0, "finish_reason": "tool_calls" if answer.tool else "stop"}
    head = {"id": new_id("chatcmpl"), "created": 1, "model": asked["model"]}
    usage = {"usage": openai_usage(used, "prompt_tokens", "completion_tokens")}
    chunks = [{"choices": [{"index": 0, "delta": message}]}, {"choices": [end | {"delta": {}}]}]
    if asked.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": []} | usage)
    whole = head | {"object": "chat.completion", "choices": [end | {"message": message}]} | usage
    return whole, [*(head | {"object": "chat.completion.chunk"} | it for it in chunks), "[DONE]"]


def responses(asked, answer, used):
    items = []
    if answer.compacted:
        items.append({"type": "compaction", "id": new_id("cmp"), "encrypted_content": "c2VhbGVk"})
    if answer.searched:
        action = {"type": "search", "query": answer.searched}
        search = {"id": new_id("ws"), "status": "completed", "action": action}
        items.append({"type": "web_search_call"} | search)
    if answer.text:
        content = [{"type": "output_text", "text": answer.text, "annotations": []}]
        said = {"id": new_id("msg"), "role": "assistant", "status": "completed", "content": content}
        items.append({"type": "message"} | said)
    call = {"call_id": new_id("call"), "name": answer.tool, "status": "completed"}
    if isinstance(answer.input, str):
        items.append(
            call | {"type": "custom_tool_call", "id": new_id("ctc"), "input": answer.input}
        )
    elif answer.tool:
        arguments = json.dumps(answer.input)
        items.append(call | {"type": "function_call", "id": new_id("fc"), "arguments": arguments})
    head = {"id": new_id("resp"), "object": "response", "created_at": 1, "model": asked["model"]}
    usage = openai_usage(used, "input_tokens", "output_tokens")
    whole = head | {"status": "completed", "service_tier": "default"}
    whole |= {"output": items, "usage": usage}
    begun = head | {"status": "in_progress", "output": [], "usage": None}
    events = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(items):
        at, is_text = {"output_index": index}, item["type"] == "message"
        empty = item | {"content": []} if is_text else item
        events.append({"type": "response.output_item.added", "item": empty} | at)
        if is_text:
            delta = {"item_id": item["id"], "content_index": 0, "delta": answer.text}
            events.append({"type": "response.output_text.delta"} | delta | at)
        events.append({"type": "response.output_item.done", "item": item} | at)
    events.append({"type": "response.completed", "response": whole})
    return whole, [event | {"sequence_number": at} for at, event in enumerate(events)]


def gemini(asked, answer, used):
    """Its count of the output leaves out the thoughts, which are billed as output too."""
    call = {"functionCall": {"name": answer.tool, "args": answer.input}}
    content = {"role": "model", "parts": [call if answer.tool else {"text": answer.text}]}
    thoughts = used.output // 4
    whole = {
        "candidates": [{"index": 0, "content": content, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": used.input,
            "cachedContentTokenCount": used.read,
            "candidatesTokenCount": used.output - thoughts,
            "thoughtsTokenCount": thoughts,
            "totalTokenCount": used.input + used.output,
        },
        "modelVersion": asked["model"],
        "responseId": new_id("response"),
    }
    return whole, [whole]
