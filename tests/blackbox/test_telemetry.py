"""Traces, metrics, logs, health and reflection, read with their own projects' libraries."""

import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import PATIENCE, free_port, wait_for
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from test_gateway import Agent, server

CLI_TRACE, AGENT_TRACE, PARENT = "c1" * 16, "a6" * 16, "0b" * 8


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _):
        for batch in request.resource_spans:
            service = next(
                it.value.string_value
                for it in batch.resource.attributes
                if it.key == "service.name"
            )
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                ids = {
                    "trace": span.trace_id.hex(),
                    "id": span.span_id.hex(),
                    "parent": span.parent_span_id.hex(),
                }
                attributes = {it.key: it.value.string_value for it in span.attributes}
                self.spans.append(attributes | ids | {"service": service, "name": span.name})
        return trace_service_pb2.ExportTraceServiceResponse()

    def find(self, **wanted):
        def found():
            return [span for span in self.spans if wanted.items() <= span.items()]

        return wait_for(found, f"a span with {wanted}")[0]


@pytest.fixture
def collector():
    listening, collector = grpc.server(ThreadPoolExecutor(2)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listening)
    collector.port = listening.add_insecure_port("127.0.0.1:0")
    listening.start()
    yield collector
    listening.stop(0).wait()


def test_one_trace_goes_from_the_cli_or_the_agent_through_gate_ledger_and_upstream(
    unstarted, collector, origin
):
    unstarted.configure(f'otlp = "http://127.0.0.1:{collector.port}"')
    env = {"TRACEPARENT": f"00-{CLI_TRACE}-{PARENT}-01"}
    unstarted.run(["curl", "-s", origin.url("hello")], profile=origin.grant(), env=env)
    agent = Agent(unstarted, server("mock", ["meta"], tools=["meta", "secret"]))
    # The agent says that its trace is not sampled, which must not hide the call.
    meta = {"traceparent": f"00-{AGENT_TRACE}-{PARENT}-00"}
    seen = json.loads(
        agent.ask("tools/call", name="mock__meta", arguments={"key": "private"}, _meta=meta)[
            "content"
        ][0]["text"]
    )
    agent.ask("tools/call", name="mock__secret", _meta=meta)

    run = collector.find(trace=CLI_TRACE, parent=PARENT, service="redoubt-runner")
    assert (run["name"], run["gen_ai.operation.name"]) == ("invoke_agent curl", "invoke_agent")
    request = collector.find(parent=run["id"], service="redoubt-egress", name="GET")
    call = collector.find(trace=AGENT_TRACE, parent=PARENT, name="tools/call mock__meta")
    assert (call["mcp.method.name"], call["gen_ai.tool.name"]) == ("tools/call", "mock__meta")
    sent = {name.lower(): value for name, value in origin.requests[0][1].items()}
    for crossing, upstream_saw in ((request, sent), (call, seen)):
        collector.find(parent=crossing["id"], trace=crossing["trace"], service="redoubt-ledger")
        upstream = collector.find(parent=crossing["id"], name="upstream")
        assert upstream_saw["traceparent"] == f"00-{crossing['trace']}-{upstream['id']}-01"
    assert collector.find(name="tools/call mock__secret")["error.type"] == "default-deny"
    assert AGENT_TRACE in unstarted.log(kind="tool")[0]["detail"]["traceparent"]
    assert "private" not in str(collector.spans)


def test_nothing_waits_for_a_collector_that_never_answers(unstarted, origin):
    with socket.create_server(("127.0.0.1", 0)) as collector:
        unstarted.configure(f'otlp = "http://127.0.0.1:{collector.getsockname()[1]}"')
        # More spans than the queue holds.
        flood = ["curl", "-s", "--parallel", "--parallel-max", "8", origin.url("hello?[1-1200]")]
        assert unstarted.run(flood, profile=origin.grant()).stdout == "hello\n" * 1200
        collector.settimeout(PATIENCE)
        with collector.accept()[0]:
            unstarted.detach(["sleep", "600"])
            assert unstarted.freeze()["runs"] == 1
            unstarted("down")


def test_metrics_logs_health_and_reflection(unstarted, origin):
    ports = {name: free_port() for name in ("egress", "freeze", "grpc")}
    unstarted.configure(f'log_format = "json"\naddresses.freeze = "127.0.0.1:{ports["grpc"]}"')
    for name in ("egress", "freeze"):
        unstarted.configure(f'serve.{name}.metrics = "127.0.0.1:{ports[name]}"')
    urls = [origin.url("hello"), origin.url("hello"), origin.url("hello", "other.test")]
    unstarted.run(["curl", "-s", *urls], profile=origin.grant())
    unstarted.freeze(code=4)

    def scrape(name):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = direct.open(f"http://127.0.0.1:{ports[name]}/metrics").read().decode()
        samples = (it for family in text_string_to_metric_families(text) for it in family.samples)
        return {(it.name, *it.labels.values()): it.value for it in samples}

    egress, freeze = scrape("egress"), scrape("freeze")
    assert [egress["redoubt_records_total", "egress", it] for it in ("allow", "deny")] == [2, 1]
    assert egress["redoubt_commit_seconds_count",] == 2 and egress["redoubt_leased",] == 1
    assert freeze["redoubt_freezes_standing",] == freeze["redoubt_freeze_seconds_count",] == 1
    lines = [json.loads(line) for line in (unstarted.home / "logs/egress.log").open()]
    assert lines and all({"timestamp", "level", "message"} <= set(line) for line in lines)

    authority = grpc.ssl_channel_credentials((unstarted.home / "trust/authority.crt").read_bytes())
    options = [
        ("grpc.ssl_target_name_override", "freeze.service.redoubt.internal"),
        ("grpc.enable_http_proxy", 0),
    ]
    with grpc.secure_channel(f"127.0.0.1:{ports['grpc']}", authority, options) as channel:
        health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        serving = health_pb2.HealthCheckResponse.SERVING
        assert (
            health.Check(ask, PATIENCE).status
            == next(health.Watch(ask, PATIENCE)).status
            == serving
        )
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert "redoubt.v1.Freeze" in reflection.get_services()
        assert reflection.FindFileContainingSymbol("redoubt.v1.Freeze").name.endswith(
            "freeze.proto"
        )
