"""Every key, tool and kind of content in the makers' SDKs is either bounded or refused by name.

A new SDK that has a new one fails here, until someone has read what it bills and added it below.
"""

import typing

import pytest
import typing_extensions
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from google.genai import types as google
from makers import SAID, Client
from openai.types import embedding_create_params
from openai.types.beta import response_create_params as beta_response_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import (
    response_compact_params,
    response_create_params,
    responses_client_event_param,
)

RESPONSES = [
    response_create_params.ResponseCreateParamsStreaming,
    beta_response_create_params.ResponseCreateParamsStreaming,
    responses_client_event_param.ResponseCreate,
    response_compact_params.ResponseCompactParams,
]
MESSAGES = [
    message_create_params.MessageCreateParamsStreaming,
    beta_message_create_params.MessageCreateParamsStreaming,
]
OPENAI = {"model": "gpt-6.2-sol", "input": SAID}
CLAUDE = {"model": "claude-opus-5", "messages": SAID, "max_tokens": 99}
GEMINI = "v1beta/models/gemini-2.5-pro:generateContent", {"contents": [{"parts": [{"text": "hi"}]}]}

# For each API: its types, its path, a plain body, the keys that the hold covers, and a use of each
# other key.
APIS = {
    "chat": (
        [completion_create_params.CompletionCreateParamsStreaming],
        "v1/chat/completions",
        {"model": "gpt-4o", "messages": SAID},
        """frequency_penalty function_call functions logit_bias logprobs max_completion_tokens
        max_tokens messages metadata model moderation n parallel_tool_calls prediction
        presence_penalty prompt_cache_key prompt_cache_options prompt_cache_retention
        reasoning_effort response_format safety_identifier seed service_tier stop store stream
        stream_options temperature tool_choice tools top_logprobs top_p user verbosity""",
        {"audio": {"voice": "ash"}, "modalities": ["text", "audio"], "web_search_options": {}},
    ),
    "embeddings": (
        [embedding_create_params.EmbeddingCreateParams],
        "v1/embeddings",
        {"model": "text-embedding-3-small", "input": "hi"},
        "dimensions encoding_format input model user",
        {},
    ),
    "responses": (
        RESPONSES,
        "v1/responses",
        OPENAI,
        """access_programs betas conversation generate image include input instructions
        max_output_tokens max_tool_calls metadata model moderation parallel_tool_calls
        previous_response_id prompt_cache_key prompt_cache_options prompt_cache_retention
        safety_identifier service_tier storage_routing store stream stream_id stream_options
        temperature text tool_choice tools top_logprobs top_p truncation type user""",
        {
            "background": True,
            "background_options": {"completion_window": "2h"},
            "context_management": [{"type": "compaction"}],
            "multi_agent": {"enabled": True},
            "prompt": {"id": "pmpt_1"},
            "reasoning": {"mode": "pro"},
        },
    ),
    "messages": (
        MESSAGES,
        "v1/messages",
        CLAUDE,
        """betas billing_policy cache_control compaction diagnostics fallback_credit_token fallbacks
        inference_geo max_tokens messages metadata model output_config resumption
        server_timeout_minutes service_tier speed stop_sequences stream system thinking thread
        tool_choice tools user_profile_id workspace_id""",
        {
            "container": "container_1",
            "context_management": {"edits": [{"type": "compact_20260112"}]},
            "mcp_servers": [{"type": "url"}],
        },
    ),
}

# The tools that the client runs, or that are bounded. Then those that are refused.
OPENAI_TOOLS = (
    """apply_patch computer computer_use_preview custom function local_shell namespace web_search
    web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11""",
    """clock code_interpreter file_search image_generation mcp programmatic_tool_calling shell
    tool_search video_read""",
)
ANTHROPIC_TOOLS = (
    """bash_20241022 bash_20250124 browser_toolset_20260801 computer_20241022 computer_20250124
    computer_20251124 computer_toolset_20260801 custom memory_20250818 text_editor_20241022
    text_editor_20250124 text_editor_20250429 text_editor_20250728 wait_20261101
    web_search_20250305 web_search_20260209 web_search_20260318""",
    """advisor_20260301 code_execution_20250522 code_execution_20250825 code_execution_20260120
    code_execution_20260521 mcp_toolset tool_search_tool_bm25 tool_search_tool_bm25_20251119
    tool_search_tool_regex tool_search_tool_regex_20251119 web_fetch_20250910 web_fetch_20260209
    web_fetch_20260309 web_fetch_20260318""",
)
# The items of a Responses call's input. The last line has those that can declare a tool.
ITEMS = """agent_message apply_patch_call apply_patch_call_output clock_call clock_call_output
    code_interpreter_call compaction compaction_trigger computer_call computer_call_output
    current_time_reminder custom_tool_call custom_tool_call_output file_search_call function_call
    function_call_output image_generation_call item_reference local_shell_call
    local_shell_call_output mcp_approval_request mcp_approval_response mcp_call mcp_list_tools
    message multi_agent_call multi_agent_call_output program program_output reasoning
    reasoning_deadline shell_call shell_call_output tool_search_call video_metadata_call
    video_metadata_call_output video_read_call video_read_call_output web_search_call
    additional_tools configuration_update tool_search_output"""
# What Google's SDK sends at the top of a body or in its generationConfig, or keeps to itself.
GOOGLE_KEYS = """audioTimestamp automaticContinuation automaticFunctionCalling cachedContent
    candidateCount continuationToken enableEnhancedCivicAnswers frequencyPenalty httpOptions labels
    logprobs maxOutputTokens mediaResolution presencePenalty responseJsonSchema responseLogprobs
    responseMimeType responseSchema safetySettings seed serviceTier shouldReturnHttpResponse
    stopSequences store systemInstruction temperature thinkingConfig toolConfig tools topK topP"""
GOOGLE_REFUSED = {
    "cacheControl": {"cacheControl": {}},
    "generationOutputConfig": {"outputConfig": {}},
    "modelArmorConfig": {"modelArmorConfig": {}},
    "responseModalities": {"generation_config": {"response_modalities": ["IMAGE"]}},
} | {
    key: {"generationConfig": {key: {}}}
    for key in [
        "audioTranscriptionConfig",
        "imageConfig",
        "modelSelectionConfig",
        "routingConfig",
        "speechConfig",
    ]
}


def tables(kind):
    """The TypedDicts that a type is a union or a list of."""
    if typing_extensions.is_typeddict(kind):
        return [kind]
    return [it for inner in typing.get_args(kind) for it in tables(inner)]


def keys(table):
    return typing_extensions.get_type_hints(table)


def literals(kind):
    if typing.get_origin(kind) is typing.Literal:
        return set(typing.get_args(kind))
    return {it for inner in typing.get_args(kind) for it in literals(inner)}


def types_under(key, requests):
    kinds = [it for request in requests for it in tables(keys(request)[key])]
    return {name for it in kinds for name in literals(keys(it).get("type"))}


def refuses(client, path, body, name):
    status, said = client.post(path, body)
    return status == 403 and name in said


@pytest.mark.parametrize("api", APIS)
def test_m7_each_key_of_a_request_is_bounded_or_refused_by_name(trusting, maker, api):
    requests, path, plain, bounded, refused = APIS[api]
    assert {key for it in requests for key in keys(it)} == {*bounded.split(), *refused}
    client = Client(trusting, maker)
    for key, value in refused.items():
        assert refuses(client, path, plain | {key: value}, f"`{key}"), key
    assert maker.bodies == [] and client.post(path, plain)[0] == 200
    client = Client(trusting, maker, limits="", terms='paths = ["/*"]\n')
    assert client.post(path, plain | refused)[0] == 200 and maker.asked()[-1] == plain | refused


@pytest.mark.parametrize(
    "api, known",
    [("responses", OPENAI_TOOLS), ("messages", ANTHROPIC_TOOLS)],
    ids=["gpt", "claude"],
)
def test_m7_each_type_of_tool_is_bounded_or_refused_by_name(trusting, maker, api, known):
    requests, path, plain, *_ = APIS[api]
    passed, refused = (it.split() for it in known)
    assert types_under("tools", requests) == {*passed, *refused}
    client = Client(trusting, maker)
    for kind in refused:
        assert refuses(client, path, plain | {"tools": [{"type": kind}]}, f"hosted tool {kind}")
    assert maker.bodies == []
    assert {client.post(path, plain | {"tools": [{"type": it}]})[0] for it in passed} == {200}


def test_m7_a_hosted_tool_is_found_wherever_it_is_declared(trusting, maker):
    assert types_under("input", RESPONSES) == set(ITEMS.split())
    assert types_under("tools", APIS["chat"][0]) == {"function", "custom"}

    def declaring(tool):
        return [
            {"type": "additional_tools", "tools": [{"type": "namespace", "tools": [tool]}]},
            {"type": "tool_search_output", "tools": [tool]},
            *({"type": "configuration_update", "tools": {it: [tool]}} for it in ("add", "replace")),
        ]

    client = Client(trusting, maker)
    for item in declaring({"type": "code_interpreter"}):
        assert refuses(client, "v1/responses", OPENAI | {"input": [item]}, "code_interpreter")
    added = {"type": "tool_definition", "definition": {"type": "web_search_20250305"}}
    said = [{"role": "system", "content": [{"type": "tool_addition", "tool": added}]}]
    assert refuses(client, "v1/messages", CLAUDE | {"messages": said}, "web_search")
    assert maker.bodies == []
    for item in declaring({"type": "web_search"}):
        assert refuses(client, "v1/responses", OPENAI | {"input": [item]}, "that are stored")
        client.post("v1/responses", OPENAI | {"input": [item], "store": False})
    # The provider keeps the tool for a call that goes on from one of these.
    later = {"previous_response_id": "resp_4", "store": False, "model": "gpt-6-luna"}
    client.post("v1/responses", OPENAI | later)
    assert [it["max_tool_calls"] > 0 for it in maker.asked()] == [True] * 5
    # A job that was started before there was a budget can still be stopped.
    assert client.post("v1/responses/resp_1/cancel", {})[0] == 200


def test_m7_each_key_and_tool_of_googles_is_bounded_or_refused_by_name(trusting, maker):
    def aliases(model):
        return {it.alias for it in model.model_fields.values()}

    assert aliases(google.GenerateContentConfig) == {*GOOGLE_KEYS.split(), *GOOGLE_REFUSED}
    (path, plain), client = GEMINI, Client(trusting, maker)
    for more in GOOGLE_REFUSED.values():
        assert refuses(client, path, plain | more, "has no price that bounds it"), more
    own = {"functionDeclarations", "computerUse"}
    for tool in aliases(google.Tool) - own:
        assert refuses(client, path, plain | {"tools": [{tool: {}}]}, f"hosted tool {tool}")
    twice = {"generationConfig": {"maxOutputTokens": 1, "max_output_tokens": 9999}}
    assert refuses(client, path, plain | twice, "two spellings") and maker.bodies == []
    assert {client.post(path, plain | {"tools": [{it: {}}]})[0] for it in own} == {200}
