"""TLS inspection: what it lets through, and that real clients do not notice it."""

import contextlib
import hashlib
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc
from harness import NODE, PATIENCE, VENV, python, wait_for
from mocks import Origin
from sites import CorporateProxy, Site, bare_repository
from test_egress import client
from websockets.sync.server import serve

STATUS = "curl -s --path-as-is -o /dev/null -w '%{http_code} %header{redoubt-rule}\\n'"
EVERYTHING = 'paths = ["/*"]\n'


def grant(port, terms=EVERYTHING):
    return f'[[egress]]\nhost = "origin.test"\nports = [{port}]\naddress = "127.0.0.1"\n{terms}'


@contextlib.contextmanager
def websocket_site(authority, converse):
    with serve(converse, "127.0.0.1", 0, ssl=authority.context()) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_p1_only_granted_methods_and_paths_reach_the_origin_however_they_are_spelt(
    trusting, site, version
):
    tried = {
        "GET api/a?q=private": "200",
        "GET %61pi/a": "200",
        "GET api/@scope%2Fname": "200",
        "DELETE api/a": "403 default-deny",
        "GET admin": "403 default-deny",
        "GET apix": "403 default-deny",
        "GET api%2Fa": "403 default-deny",
        "GET api/../admin": "403 ambiguous-path",
        "GET api/%2e%2E/admin": "403 ambiguous-path",
        "GET api/..%2fadmin": "403 ambiguous-path",
        "GET api/..;/admin": "403 ambiguous-path",
        "GET api/%252e%252e%255cadmin": "403 ambiguous-path",
    }
    lines = [f"{STATUS} {version} -X {it.split()[0]} '{site.url(it.split()[1])}'" for it in tried]
    lines.append(f"{STATUS} {version} -H 'X_HTTP_Method-Override: DELETE' {site.url('api/a')}")
    ran = trusting.run(
        "\n".join(lines), profile=site.grant() + 'methods = ["get"]\npaths = ["/api/*"]'
    )
    assert [line.strip() for line in ran.stdout.splitlines()] == [*tried.values(), "403 inspection"]
    assert site.paths() == ["/api/a?q=private", "/%61pi/a", "/api/@scope%2Fname"]
    assert "--allow" not in ran.stderr
    first, *_ = records = trusting.log(kind="egress")
    assert len(records) == len(lines) and "private" not in str(records)
    assert (first["rule"], first["content"]) == (
        "egress[origin.test GET /api/*]",
        {"path": "/api/a"},
    )
    assert (first["detail"]["inspected"], first["detail"]["effect"]) == (True, "read")
    # Without the rules, every one of them arrives.
    trusting.run("\n".join(lines), profile=site.grant())
    assert len(site.requests) == 3 + len(lines)


def test_no_session_ticket_races_with_a_clients_first_request(trusting, site):
    ask = f"curl -sv --tlsv1.3 {site.url('api/a')} 2>&1"
    inspected = trusting.run(ask, profile=grant(site.port)).stdout
    assert "Finished" in inspected and "Newsession Ticket" not in inspected
    assert "Newsession Ticket" in trusting.run(ask, profile=site.grant()).stdout


def test_one_grant_that_inspects_leaves_no_tunnel_and_no_other_host_name(trusting, site):
    profile = site.grant() + site.grant() + 'paths = ["/rare"]'
    script = f"""
        curl -sv -H 'Host: other.test' {site.url("hello")} 2>&1 | grep -i issuer:
        curl -sv -x socks5h://${{HTTP_PROXY#*//}} {site.url("hello")} 2>&1 | grep -i issuer:
        printf 'SSH-2.0-x\\r\\n\\r\\n' | /.redoubt-init connect origin.test {site.port} | head -n 1
    """
    ran = trusting.run(script, profile=profile)
    assert ran.stdout.count("Redoubt inspection") == 2 and " 400 " in ran.stdout
    assert site.seen("host") == [f"origin.test:{site.port}"] * 2
    wait_for(lambda: "only HTTP reaches it" in str(trusting.log(decision="deny")))


def test_a_request_body_has_its_digest_recorded_and_is_kept_only_under_capture(trusting, site):
    profile = f'{site.grant()}{EVERYTHING}{site.grant()}paths = ["/kept"]\ncapture = true'
    (trusting.work / "large").write_text("x" * 100_000)
    posts = [("small", "plain"), ("small", "kept"), ("@large", "kept")]
    trusting.run(
        ";".join(f"curl -sfd {body} {site.url(page)}" for body, page in posts), profile=profile
    )
    assert [len(body) for _, body in site.bodies] == [5, 5, 100_000]
    wait_for(lambda: len(trusting.log(kind="outcome")) == 4)
    outcomes = {row["of"]: row for row in trusting.log(kind="outcome")}
    plain, kept, large = (outcomes[row["id"]] for row in trusting.log(kind="egress"))
    assert plain["detail"]["body_sha256"] == hashlib.sha256(b"small").hexdigest()
    assert (plain["content"], kept["content"]) == (None, {"body": "small", "truncated": False})
    assert large["content"] == {"body": "x" * 65_536, "truncated": True}
    leaf = trusting.sql(
        f"SELECT convert_from(leaf, 'UTF8') FROM ledger.records WHERE index = {kept['index']}"
    )
    assert "small" not in leaf.stdout


@pytest.mark.parametrize("terms", [EVERYTHING, ""], ids=["inspected", "tunnelled"])
def test_e2_curl_node_python_git_pip_uv_npm_and_cargo_all_verify(trusting, site, folder, terms):
    site.repositories = str(bare_repository(folder).parent)
    rust = Path(subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip())
    (trusting.work / "Cargo.toml").write_text(
        '[package]\nname = "x"\nedition = "2021"\n[lib]\npath = "x.rs"\n'
        '[dependencies]\ntiny = { version = "1", registry = "own" }'
    )
    script = f"""
        set -e
        export PATH={NODE}/bin:{rust}/bin:$PATH
        curl -sSf {site.url("hello")}
        node -e 'fetch("{site.url("hello")}").then(it => it.text()) \
            .then(it => process.stdout.write(it))'
        python3 -c 'import urllib.request as u; \
            print(u.urlopen("{site.url("hello")}").read().decode(), end="")'
        git clone -q {site.url("git/repository.git")} && ls repository
        {VENV}/bin/pip install -q --disable-pip-version-check -i {site.url("simple")} -t by-pip \
            tiny && ls by-pip/*.py
        {VENV}/bin/uv pip install -q --python /usr/bin/python3 -i {site.url("simple")} --target \
            by-uv tiny && ls by-uv/*.py
        node {NODE}/lib/node_modules/npm/bin/npm-cli.js view --no-update-notifier --registry \
            {site.url("npm/")} tiny version
        CARGO_REGISTRIES_OWN_INDEX=sparse+{site.url("crates/")} cargo -q generate-lockfile \
            && grep -c 'name = "tiny"' Cargo.lock
        cp "$SSL_CERT_FILE" bundle.pem
        curl -s --cacert outside.pem {site.url("hello")} || echo unverified $?
    """
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", trusting.work / "outside.pem")
    reads = ["--read", VENV, "--read", NODE, "--read", rust]
    ran = trusting.run(script, *reads, profile=site.grant() + terms)
    done = ["hello"] * 3 + [
        "first",
        "by-pip/tiny.py",
        "by-uv/tiny.py",
        "1.0.0",
        "1",
        "unverified 60",
    ]
    assert ran.stdout.splitlines() == done
    assert all(
        row["detail"].get("inspected", False) == bool(terms)
        for row in trusting.log(kind="egress", decision="allow")
    )

    def certificates(path):
        return {
            "".join(it.split())
            for it in re.findall("CERTIFICATE-----([^-]+)-----END", path.read_text())
        }

    system, bundle = (
        certificates(Path("/etc/ssl/certs/ca-certificates.crt")),
        certificates(trusting.work / "bundle.pem"),
    )
    assert system and system < bundle


def test_e3_a_minted_chain_passes_strict_verification(trusting, site):
    source = client(f"""
        import ssl
        context = ssl.create_default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        secured = context.wrap_socket(tunnel("origin.test:{site.port}"), \
            server_hostname="origin.test")
        open("leaf.pem", "w").write(ssl.DER_cert_to_PEM_cert(secured.getpeercert(True)))
        open("root.pem", "w").write("-----BEGIN" + \
            open(os.environ["SSL_CERT_FILE"]).read().split("-----BEGIN")[-1])
    """)
    trusting.run(source, profile=site.grant() + EVERYTHING)

    def openssl(words):
        return subprocess.check_output(["openssl", *words.split()], cwd=trusting.work, text=True)

    strict = (
        "verify -x509_strict -purpose sslserver -verify_hostname origin.test -CAfile "
        "root.pem leaf.pem"
    )
    assert openssl(strict) == "leaf.pem: OK\n"
    root, leaf = (openssl(f"x509 -text -in {name}.pem") for name in ("root", "leaf"))
    assert "Certificate Sign" in root and "Subject Key Identifier" in root
    assert "Authority Key Identifier" in leaf and "DNS:origin.test" in leaf


def test_an_upstream_certificate_is_always_verified(trusting, site, folder):
    with Origin(folder, ["origin.test"]) as unknown:
        profile = (
            unknown.grant()
            + EVERYTHING
            + site.grant("unnamed.test")
            + EVERYTHING
            + site.grant()
            + EVERYTHING
        )
        urls = [unknown.url("hello", scheme="https"), site.url("a", "unnamed.test"), site.url("b")]
        ran = trusting.run(["curl", "-sk", *urls], profile=profile)
        assert ran.stdout.count("invalid peer certificate") == 2 and "extra_ca" in ran.stdout
        assert (unknown.requests, site.paths()) == ([], ["/b"])
    results = [trusting.outcome_of(row)["result"] for row in trusting.log(kind="egress")]
    assert results == ["failed", "failed", "completed"]


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_e7_e8_inspected_events_stream_and_a_cut_is_an_error(trusting, site, version):
    profile = site.grant() + EVERYTHING
    curl = trusting.attach(["curl", "-sN", version, site.url("withheld")], profile=profile)
    assert curl.first_line == "one"
    site.confirmed.set()
    assert curl.communicate(timeout=PATIENCE)[0] == "two\n" and curl.returncode == 0
    assert trusting.run(
        ["curl", "-s", version, site.url("dropped")], profile=profile, code=None
    ).returncode in (18, 56, 92)
    assert trusting.outcome_of(trusting.log(kind="egress")[-1])["result"] == "cut_short"


def test_http2_reaches_an_origin_that_speaks_nothing_else_with_its_trailers(trusting, authority):
    server = grpc.server(ThreadPoolExecutor(2))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    identity = [(authority.key.read_bytes(), authority.certificate.read_bytes())]
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials(identity))
    server.start()
    source = python(f"""
        import grpc
        from grpc_health.v1.health_pb2 import HealthCheckRequest as Request
        from grpc_health.v1.health_pb2_grpc import HealthStub
        stub = HealthStub(grpc.secure_channel("origin.test:{port}", grpc.ssl_channel_credentials()))
        print(stub.Check(Request()).status)
        print(stub.Check.future(Request(service="unknown")).code().name, \
            stub.Watch(Request()).code().name)
    """)[1:]
    try:
        ran = trusting.run(
            [VENV / "bin/python", *source],
            "--read",
            VENV,
            profile=grant(port, 'paths = ["/*/Check"]'),
        )
    finally:
        server.stop(None)
    assert ran.stdout.split() == ["1", "NOT_FOUND", "PERMISSION_DENIED"]


def test_a_websocket_follows_the_path_rules_and_ends_with_a_freeze(trusting, authority):
    closed = threading.Event()

    def shout(connection):
        with contextlib.suppress(Exception):
            for message in connection:
                connection.send(message.upper())
        closed.set()

    with websocket_site(authority, shout) as port:
        source = python(f"""
            from websockets.sync.client import connect
            try:
                connect("wss://origin.test:{port}/other")
            except Exception as error:
                refused = error.response.status_code
            with connect("wss://origin.test:{port}/live") as socket:
                socket.send("ping" * 50_000)
                print(refused, socket.recv() == "PING" * 50_000)
                socket.recv()
        """)[1:]
        agent = trusting.attach(
            [VENV / "bin/python", *source], "--read", VENV, profile=grant(port, 'paths = ["/live"]')
        )
        assert agent.first_line == "403 True" and not closed.is_set()
        trusting.freeze()
        assert closed.wait(PATIENCE)
    (opened,) = trusting.log(kind="egress", decision="allow")
    assert (opened["detail"]["upgrade"], opened["detail"]["effect"]) == ("websocket", "write")


def test_an_upstream_proxy_carries_what_is_outside_and_the_address_check_stays(
    unstarted, authority, site
):
    with CorporateProxy() as proxy, Site() as plain, Site(authority) as inspected:
        unstarted.configure(
            f'extra_ca = "{authority.root}"\n'
            f'upstream_proxy = "http://me:p%40ss@127.0.0.1:{proxy.port}"\n'
            "upstream_proxy_resolves = true"
        )
        far = f'[[egress]]\nhost = "far.invalid"\nports = [{site.port}, {plain.port}]\n'
        far += f'[[egress]]\nhost = "far.invalid"\nports = [{inspected.port}]\n{EVERYTHING}'
        near = f'[[egress]]\nhost = "other.test"\nports = [{plain.port}]\n'
        urls = [it.url("hello", "far.invalid") for it in (site, plain, inspected)]
        ran = unstarted.run(
            ["curl", "-s", *urls, site.url("hello"), plain.url("hello", "other.test")],
            profile=far + near + site.grant(),
        )
        assert ran.stdout.startswith("hello\n" * 4) and "the address check failed" in ran.stdout
        assert [head.split(" HTTP")[0] for head in proxy.heads] == [
            f"CONNECT far.invalid:{site.port}",
            f"GET {urls[1]}",
            f"CONNECT far.invalid:{inspected.port}",
        ]
        assert all("Basic bWU6cEBzcw==" in head for head in proxy.heads)
        assert inspected.seen("proxy-authorization") == [None]
    assert unstarted.log(kind="egress")[0]["detail"]["upstream_proxy"] == f"127.0.0.1:{proxy.port}"


def test_c7_a_name_that_does_not_resolve_is_left_to_the_proxy_only_by_a_setting(unstarted):
    setting = "upstream_proxy_resolves = true"

    def fetch():
        url = origin.url("hello", "far.invalid")
        script = f"curl -s {url}; curl -sp {url}; true"
        return unstarted.run(script, "--allow", f"far.invalid:{origin.port}").stdout

    with CorporateProxy() as proxy, Site() as origin:
        unstarted.configure(f'upstream_proxy = "http://127.0.0.1:{proxy.port}"')
        said = fetch()
        assert proxy.heads == origin.requests == [] and setting in said
        plain, tunnel = unstarted.log(kind="egress")
        for record in (plain, tunnel):
            assert record["decision"] == "deny" and setting in record["detail"]["reason"]
        unstarted.configure(setting)
        unstarted.kill("egress")
        unstarted("up")
        assert fetch() == "hello\n" * 2 and len(proxy.heads) == 2


def test_a_gibibyte_passes_in_constant_memory_inspected_or_not(unstarted, authority, site):
    unstarted.configure(f'extra_ca = "{authority.root}"')

    def peaks():
        statuses = [
            Path(f"/proc/{unstarted.pid(it)}/status").read_text() for it in ("egress", "runner")
        ]
        return [int(re.search(r"VmHWM:\s*(\d+)", it)[1]) >> 10 for it in statuses]

    for terms in ("", EVERYTHING):
        unstarted.run(["curl", "-sf", site.url("hello")], profile=site.grant() + terms)
        before = peaks()
        fetch = f"echo started; curl -sf {site.url('huge')} | wc -c"
        fetching = unstarted.attach(fetch, profile=site.grant() + terms)
        assert int(fetching.communicate(timeout=15 * PATIENCE)[0]) == 1 << 30
        assert all(now - then < 32 for now, then in zip(peaks(), before, strict=True))
