"""The network door, with real clients against servers that keep their own account."""

import hashlib
import os
from pathlib import Path

import pytest
from harness import NODE, PATIENCE, python, wait_for
from mocks import Origin, Sink

# curl's flag for a CONNECT tunnel, where it would otherwise send a plain request.
BOTH_WAYS = pytest.mark.parametrize("via", ["", "--proxytunnel"], ids=["plain", "tunnel"])
PROXY = """
import os, socket
def proxy():
    return socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].split(":")[2])))
def tunnel(destination):
    connection = proxy()
    connection.sendall(f"CONNECT {destination} HTTP/1.1\\r\\n\\r\\n".encode())
    head = b""
    while not head.endswith(b"\\r\\n\\r\\n"):
        head += connection.recv(1)
    assert b" 200 " in head, head
    return connection
"""


def client(source):
    """Python with `proxy()` and `tunnel(destination)` at hand."""
    return python(PROXY + python(source)[-1])


@pytest.fixture
def secure(redoubt):
    with Origin(redoubt.work, ["origin.test", "other.test"]) as server:
        yield server


def test_e1_curl_python_and_node_all_take_the_door(redoubt, origin, secure):
    variables = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")
    trust = "".join(f'env.{name} = "{secure.certificate}"\n' for name in variables)
    profile = trust + origin.grant() + secure.grant()
    for url in (origin.url("hello"), secure.url("hello", scheme="https")):
        for command in (
            ["curl", "-sS", url],
            python(f"import urllib.request as web; print(web.urlopen('{url}').read().decode())"),
            [NODE / "bin/node", "-e", f"fetch('{url}').then(r => r.text()).then(console.log)"],
        ):
            assert redoubt.run(command, "--read", NODE, profile=profile).stdout.strip() == "hello"
    assert len(redoubt.log(kind="egress", decision="allow", target="ORIGIN.test")) == 6


def test_e1_localhost_is_the_sandbox_and_the_host_has_another_name(redoubt, origin):
    (redoubt.work / "hello").write_text("inside\n")
    script = f"""
        python3 -m http.server {origin.port} --bind 127.0.0.1 2>/dev/null >&2 &
        curl -s --retry 30 --retry-connrefused {origin.url("hello", "localhost")}
        curl -s {origin.url("hello", "host.redoubt.internal")}
    """
    ran = redoubt.run(script, "--allow", f"localhost:{origin.port}")
    assert ran.stdout == "inside\nhello\n" and "host.redoubt.internal" in ran.stderr


@BOTH_WAYS
def test_p1_a_refused_host_is_told_why_and_listed_with_its_flag(redoubt, origin, via):
    fetch = f"curl -si {via} {origin.url('hello', 'host.redoubt.internal')}"
    refused = redoubt.run(fetch, code=None)
    assert "403" in refused.stdout and "x-should-retry: false" in refused.stdout
    assert origin.requests == []
    flag = refused.stderr.splitlines()[-1].split()
    assert flag == ["--allow", f"host.redoubt.internal:{origin.port}"]
    assert redoubt.run(fetch, *flag).stdout.endswith("hello\n")
    denied, allowed = redoubt.log(kind="egress")
    assert (denied["decision"], denied["rule"]) == ("deny", "default-deny")
    assert allowed["detail"].get("content_seen") == (False if via else None)
    outcome = redoubt.outcome_of(allowed)
    assert (
        outcome["address"] == "127.0.0.1" and outcome["bytes_received"] > outcome["bytes_sent"] > 0
    )


def test_e10_a_private_address_needs_its_own_grant_and_no_other_name_is_looked_up(
    redoubt, origin, dns
):
    name = f"git.{redoubt.scope.split('/')[1]}.test"
    grant = f'[[egress]]\nhost = "{name}"\nports = [{origin.port}]\n'
    refused = redoubt.run(["curl", "-s", origin.url("hello", name)], profile=grant)
    assert "address check" in refused.stdout and "private = true" in refused.stderr
    assert origin.requests == []
    with Origin() as other:
        urls = [
            origin.url("hello", name),
            other.url("hello", name),
            origin.url("hello", f"x{name}"),
        ]
        ran = redoubt.run(["curl", "-s", *urls], profile=grant + "private = true")
        assert ran.stdout.startswith("hello\n") and ran.stdout.count("no egress grant") == 2
        assert (len(origin.requests), other.requests) == (1, [])
    assert name in dns.asked and f"x{name}" not in dns.asked


def test_e9_the_door_and_explain_agree_on_what_a_wildcard_covers(redoubt, origin):
    (redoubt.work / "p.toml").write_text(origin.grant("*.corp.test"))
    hosts = ["A.CORP.TEST", "a.corp.test.", "corp.test", "xcorp.test", "axcorp.test"]
    for host, covered in zip(hosts, [True, True, False, False, False], strict=True):
        fetched = redoubt.run(["curl", "-s", origin.url("hello", host)], "--profile", "p.toml")
        assert (fetched.stdout == "hello\n") == covered
        explain = ["policy", "explain", "--profile", "p.toml", f"{host}:{origin.port}"]
        rule = redoubt.json(*explain, code=0 if covered else 3)["rule"]
        assert rule == redoubt.log(kind="egress")[-1]["rule"]
        assert rule == ("egress[*.corp.test]" if covered else "default-deny")


@pytest.mark.parametrize("framing", ["whole", "in fragments", "behind an alert"])
def test_a_tls_server_name_other_than_the_granted_host_is_refused(redoubt, secure, framing):
    def hello_for(name):
        return client(f"""
            import ssl
            sent = ssl.MemoryBIO()
            context = ssl.create_default_context()
            tls = context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="{name}")
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                hello = sent.read()
            if "{framing}" == "in fragments":
                parts = [hello[at:at + 40] for at in range(5, len(hello), 40)]
                hello = b"".join(hello[:3] + len(part).to_bytes(2, "big") + part for part in parts)
            if "{framing}" == "behind an alert" and "{name}" != "origin.test":
                hello = bytes([21, 3, 1, 0, 2, 1, 90]) + hello
            connection = tunnel("origin.test:{secure.port}")
            connection.sendall(hello)
            assert connection.recv(1) == bytes([22])
        """)

    refused = redoubt.run(hello_for("other.test"), profile=secure.grant(), code=1)
    assert "ConnectionResetError" in refused.stderr and secure.server_names == []
    assert redoubt.log(decision="deny")[0]["rule"] == "tls-server-name"
    redoubt.run(hello_for("origin.test"), profile=secure.grant())
    assert secure.server_names == ["origin.test"]


def test_a_plain_request_reaches_the_host_that_was_judged(redoubt, origin):
    headers = ["-H", "Host: other.test", "-H", "Proxy-Authorization: x", "-H", "X-Kept: y"]
    redoubt.run(["curl", "-s", *headers, origin.url("hello?key=s3cret")], profile=origin.grant())
    ((path, seen),) = origin.requests
    assert (path, seen["Host"], seen["X-Kept"]) == (
        "/hello?key=s3cret",
        f"origin.test:{origin.port}",
        "y",
    )
    assert not any(name.lower().startswith("proxy-") for name in seen)
    assert redoubt.log(kind="egress")[0]["content"] == {"path": "/hello"}


@BOTH_WAYS
def test_e7_an_event_arrives_before_the_next_is_sent(redoubt, origin, via):
    reader = f"read first; curl -s {origin.url('confirm')}; echo $first; cat"
    script = f"curl -sN {via} {origin.url('withheld')} | ({reader})"
    assert redoubt.run(script, profile=origin.grant()).stdout == "one\ntwo\n"


def test_a_request_and_its_response_stream_at_once(redoubt, origin):
    script = client(f"""
        connection = proxy()
        connection.sendall(b"POST {origin.url("duplex")} HTTP/1.1\\r\\n")
        connection.sendall(b"Transfer-Encoding: chunked\\r\\n\\r\\n")
        for word in (b"ping", b"pong"):
            connection.sendall(b"4\\r\\n" + word + b"\\r\\n")
            seen = b""
            while word.upper() not in seen:
                seen += connection.recv(4096) or exit(1)
    """)
    redoubt.run(script, profile=origin.grant())


@BOTH_WAYS
def test_large_bodies_arrive_whole_in_both_directions(redoubt, origin, via):
    upload = os.urandom(32 << 20)
    (redoubt.work / "upload").write_bytes(upload)
    curl = f"curl -s {via}"
    script = f"{curl} --data-binary @upload {origin.url('digest')}; {curl} -O {origin.url('big')}"
    assert redoubt.run(script, profile=origin.grant()).stdout == hashlib.sha256(upload).hexdigest()
    assert (redoubt.work / "big").read_bytes() == bytes(range(256)) * (1 << 17)


def test_a_tunnel_carries_a_server_that_speaks_first_and_a_half_close(redoubt):
    with Sink() as sink:
        script = client(f"""
            connection = tunnel("origin.test:{sink.port}")
            lines = connection.makefile()
            print(lines.readline().strip())
            connection.sendall(b"x" * 3000000)
            connection.shutdown(socket.SHUT_WR)
            print(lines.read().strip())
        """)
        assert redoubt.run(script, profile=sink.grant()).stdout == "welcome\n3000000\n"
    assert redoubt.outcome_of(redoubt.log(kind="egress")[0])["bytes_sent"] == 3000000


@pytest.mark.parametrize(
    ("page", "via"), [("dropped", ""), ("reset", ""), ("reset", "--proxytunnel")]
)
def test_e8_an_upstream_that_breaks_off_is_an_error_and_is_recorded(redoubt, origin, page, via):
    child = redoubt.attach(f"curl -sN {via} {origin.url(page)}", profile=origin.grant())
    assert child.first_line == "part"
    origin.confirmed.set()
    # curl's codes for a partial transfer and for a failure to receive.
    assert child.wait(PATIENCE) in (18, 56)
    assert redoubt.outcome_of(redoubt.log(kind="egress")[0])["result"] == "cut_short"


def test_e8_a_reset_that_an_upload_meets_first_is_still_recorded_as_a_cut(redoubt):
    with Sink(reset_after=1 << 20) as sink:
        script = client(f"""
            for _ in range(6):
                try:
                    tunnel("origin.test:{sink.port}").sendall(b"x" * (64 << 20))
                except ConnectionError:
                    print("cut")
        """)
        assert redoubt.run(script, profile=sink.grant()).stdout == "cut\n" * 6
    results = [redoubt.outcome_of(record)["result"] for record in redoubt.log(kind="egress")]
    assert results == ["cut_short"] * 6


def test_e8_a_stream_of_ten_minutes_with_a_pause_of_ninety_seconds_arrives_whole(
    own, origin, folder
):
    """`egress` and the runner read a clock that this test moves on, ten seconds at a time."""
    clock, (library,) = folder / "clock", Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    faked = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
    }
    clock.write_text("+0")
    for service in ("egress", "runner"):
        own.replace(service, env=faked)
    idler = client(
        "connection = proxy(); print('open')\ntry: connection.recv(1)\nexcept OSError: pass"
    )
    idle = own.attach(idler)
    with Origin() as other:
        streams = []
        for server, via in ((origin, ""), (other, "--proxytunnel")):
            server.events.put("0\n")
            # The run lasts until the outcome is recorded, since its end would cancel a tunnel.
            script = f"curl -sN {via} {server.url('paced')} && read done"
            streams.append((server, own.attach(script, profile=server.grant())))
        for now in range(10, 601, 10):
            (folder / "next").write_text(f"+{now}")
            (folder / "next").replace(clock)
            # Has both services wake, and see the time.
            own.services()
            for server, child in streams if not 300 < now < 390 else []:
                server.events.put(f"{now}\n")
                assert child.stdout.readline() == f"{now}\n"
        for server, _ in streams:
            server.events.put("")
        outcomes = [own.outcome_of(record) for record in own.log(kind="egress")]
        for _, child in streams:
            child.communicate("\n", timeout=PATIENCE)
            assert child.returncode == 0
    # The control: on the same clock, a connection with no request on it has timed out.
    assert idle.wait(PATIENCE) == 0
    assert [(it["result"], it["duration_ms"] >= 600_000) for it in outcomes] == [
        ("completed", True)
    ] * 2
    own("down")


def test_an_upstream_that_is_down_is_a_502_and_not_a_denial(redoubt):
    with Origin() as gone:
        pass
    ran = redoubt.run(["curl", "-si", gone.url("hello")], profile=gone.grant())
    assert "502" in ran.stdout and "refused" in ran.stdout
    assert redoubt.outcome_of(redoubt.log(kind="egress")[0])["result"] == "failed"


def test_malformed_and_oversized_requests_are_answered_and_recorded(redoubt, origin):
    script = client(rf"""
        targets = ["GET /", "CONNECT origin.test", "CONNECT 127.1:{origin.port}", "\0 \1"]
        oversized = "GET {origin.url("hello")} HTTP/1.1\r\nX: " + "x" * 300000
        for request in [target + " HTTP/1.1" for target in targets] + [oversized]:
            connection = proxy()
            connection.sendall(request.encode() + b"\r\n\r\n")
            print(connection.recv(12).split()[1].decode())
    """)
    assert redoubt.run(script).stdout.split() == ["400", "400", "400", "400", "431"]
    wait_for(lambda: [row["rule"] for row in redoubt.log(kind="egress")] == ["malformed"] * 5)


def test_two_hundred_requests_at_once_each_have_a_record_and_an_outcome(redoubt, origin):
    fetch = ["curl", "-s", "--parallel", "--parallel-immediate", origin.url("hello?[1-200]")]
    assert redoubt.run(fetch, profile=origin.grant()).stdout == "hello\n" * 200
    ids = {row["id"] for row in redoubt.log(kind="egress", decision="allow")}
    assert len(ids) == len(origin.requests) == 200
    wait_for(lambda: ids <= {row["of"] for row in redoubt.log(kind="outcome")})
