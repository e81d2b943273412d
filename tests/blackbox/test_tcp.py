"""Granted TCP that is not HTTP: SOCKS5, port forwards and ssh."""

import asyncio
import contextlib
import subprocess
import threading

import asyncssh
from harness import PATIENCE, postgres_programs
from mocks import Relay, Sink
from sites import Site, bare_repository
from test_egress import client
from test_inspection import grant


@contextlib.contextmanager
def ssh_server(repository):
    """Lets anyone in, and serves git's two commands on this one repository."""

    class Open(asyncssh.SSHServer):
        def begin_auth(self, _):
            return False

    async def serve(process):
        command = "receive-pack" if "receive" in process.command else "upload-pack"
        git = await asyncio.create_subprocess_exec(
            "git", command, repository, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

        async def feed():
            while data := await process.stdin.read(1 << 16):
                git.stdin.write(data)
            git.stdin.close()

        feeding = asyncio.create_task(feed())
        while data := await git.stdout.read(1 << 16):
            process.stdout.write(data)
        feeding.cancel()
        process.exit(await git.wait())

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Open,
            server_host_keys=keys,
            process_factory=serve,
            encoding=None,
            gss_host=None,
        )

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server = asyncio.run_coroutine_threadsafe(listen(), loop).result(PATIENCE)
    yield server.get_port()
    loop.call_soon_threadsafe(server.close)


def test_git_over_ssh_works_unchanged_to_a_granted_host_alone(redoubt, folder):
    repository = bare_repository(folder)
    with ssh_server(repository) as port:
        script = f"""
            export GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=accept-new'
            git clone -q ssh://git@origin.test:{port}/repository && cd repository
            git commit -qm Second --allow-empty && git push -q
            git ls-remote ssh://git@other.test:{port}/repository
        """
        ran = redoubt.run(script, profile=grant(port, ""), code=128)
    assert (
        subprocess.check_output(["git", "-C", repository, "log", "--format=%s"], text=True)
        == "Second\nFirst\n"
    )
    assert f"no egress grant covers other.test:{port}" in ran.stderr
    assert [row["decision"] for row in redoubt.log(kind="egress")] == ["allow", "allow", "deny"]


def test_psql_reaches_a_real_postgres_through_a_forward(redoubt):
    with Relay(redoubt.home / "postgres/.s.PGSQL.5432") as database:
        psql = [
            postgres_programs() / "psql",
            "-h",
            "localhost",
            "-U",
            "postgres",
            "-XAtc",
            "SELECT 6 * 7",
        ]
        flags = ["--read", postgres_programs().parent]
        assert (
            redoubt.run(psql, *flags, profile=grant(database.port, "forward = 5432")).stdout
            == "42\n"
        )
        assert (
            "Connection refused"
            in redoubt.run(psql, *flags, profile=grant(database.port, ""), code=2).stderr
        )
    (crossing,) = redoubt.log(kind="egress")
    assert (crossing["target"], crossing["detail"]["method"]) == (
        f"origin.test:{database.port}",
        "FORWARD",
    )
    assert redoubt.outcome_of(crossing)["bytes_received"] > 0


def test_socks5_follows_the_grants_and_answers_bad_input_in_its_own_terms(redoubt, origin):
    socks = "curl -s -x socks5h://${HTTP_PROXY#*//}"
    script = f"{socks} {origin.url('hello')}; {socks} {origin.url('hello', 'other.test')}; echo $?"
    assert (
        redoubt.run(script, profile=origin.grant()).stdout == "hello\n97\n"
        and len(origin.requests) == 1
    )
    with Sink() as sink:
        name = b"\3\x0borigin.test" + sink.port.to_bytes(2)
        sent = {
            b"\5\1\2": "05ff",
            b"\4\1\0\x50\x7f\0\0\1\0": "005b0000",
            b"\5\1\0\5\2\0" + name: "05000507",
            b"\5\1\0\5\3\0" + name: "05000507",
            b"\5\1\0\5\1\0\x09": "05000508",
            b"\5\1\0\5\1\0\3\3a\nb\0\x50": "05000501",
            b"\5\1\0\5\1\0\3\xffshort": "05000501",
            b"\5\1\0\5\1\0\1\x7f\0\0\1" + name[-2:]: "05000502",
            b"\5\1\0\5\1\0" + name + b"early": "05000500",
        }
        source = client(f"""
            for request in {list(sent)}:
                connection = proxy()
                connection.sendall(request)
                connection.shutdown(socket.SHUT_WR)
                print(connection.makefile("rb").read()[:4].hex())
        """)
        assert redoubt.run(source, profile=sink.grant()).stdout.split() == list(sent.values())
        assert sink.received == len("early")
    assert [row["rule"] for row in redoubt.log(kind="egress")][2:-1] == ["malformed"] * 7 + [
        "default-deny"
    ]


def test_a_request_with_two_lengths_is_refused_at_both_doors(redoubt):
    lengths = [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 6",
        "Transfer-Encoding: chunked",
    ]
    with Site() as site:
        source = client(f"""
            def gateway():
                return socket.create_connection(("127.0.0.1", \
                    int(os.environ["REDOUBT_MCP_URL"].split(":")[2][:-4])))
            for door, target in [(proxy, "{site.url("a")}"), \
                (lambda: tunnel("origin.test:{site.port}"), "/b"), (gateway, "/c")]:
                for length in {lengths}:
                    connection = door()
                    head = f"POST {{target}} HTTP/1.1\\r\\nHost: localhost\\r\\n{{length}}"
                    connection.sendall(head.encode() + b"\\r\\n\\r\\n0\\r\\n\\r\\n")
                    print(connection.makefile().readline().split()[1])
        """)
        ran = redoubt.run(source, profile=site.grant() + 'methods = ["POST"]')
        assert ran.stdout.split() == ["400", "400", "400", "200"] * 2 + ["400", "400", "400", "404"]
        assert site.paths() == ["/a", "/b"]
