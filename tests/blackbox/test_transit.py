"""TLS to Postgres and at the doors' ports, a pooler, and a Postgres with no superuser."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import pytest
from cluster import Cluster
from harness import PATIENCE, SYSTEM_PATH, free_port, postgres_programs, require_root, wait_for
from releases import Bot
from test_approvals import AT_ONCE, HELD
from test_gateway import Agent, server
from test_token import issue

DISGUISE = ["unshare", "--user", "--map-user=65534", "--map-group=65534"] * (os.geteuid() == 0)
STORING = ("ledger", "release", "quota")
# It stands for another host: it is no loopback address, and Linux leads it to this machine.
FAR = "0.0.0.0"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Postgres:
    """One that is not Redoubt's own, on loopback."""

    def __init__(self, folder):
        self.folder, self.data, self.port = folder, folder / "outside", free_port()
        self.run("initdb", "-D", self.data, "-U", "postgres", "--auth=trust", "--no-sync")

    def run(self, program, *words):
        command = [*DISGUISE, postgres_programs() / program, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True, env={}).stdout

    def sql(self, statement, database="postgres"):
        where = ["-h", self.data, "-p", str(self.port), "-U", "postgres", database]
        return self.run("psql", "-XAtc", statement, *where).strip()

    def certify(self, name):
        """Gives the authority that has signed for that name."""
        new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        new += ["-nodes", "-days", "1"]
        own = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", f"subjectAltName={name}"]
        own += ["-addext", "basicConstraints=CA:false"]
        for file, more in (("ca", []), ("server", own)):
            files = ["-subj", f"/CN={file}", "-keyout", f"{file}.key", "-out", f"{file}.crt"]
            subprocess.run([*new, *files, *more], cwd=self.data, check=True, capture_output=True)
        with (self.data / "postgresql.conf").open("a") as settings:
            settings.write("ssl = on\n")
        return self.data / "ca.crt"

    @contextlib.contextmanager
    def serving(self):
        words = ["-D", self.data, "-p", str(self.port), "-k", self.data, "-h", "127.0.0.1"]
        command = [*DISGUISE, postgres_programs() / "postgres", *words]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, env={}) as process:
            try:
                ready = [postgres_programs() / "pg_isready", "-qh", self.data, f"-p{self.port}"]
                wait_for(lambda: subprocess.run(ready, env={}).returncode == 0)
                yield self
            finally:
                process.send_signal(signal.SIGQUIT)

    def url(self, role="postgres", host="127.0.0.1", rest="postgres"):
        return f"postgres://{role}@{host}:{self.port}/{rest}"


def store_in(user, url):
    """`url` gives that of a role."""
    user.configure("\n".join(f'database.{it} = "{url(f"redoubt_{it}")}"' for it in STORING))


def work(user, origin):
    """Something that each service which has a database stores."""
    user("quota", "set", user.scope, "--requests", "100")
    user.set_secret("key", "a-secret-value", "--cleartext")
    grant = origin.grant() + '\nsecret = "key"\nsecret_env = "KEY"'
    fetch = f'curl -sf -H "authorization: Bearer $KEY" {origin.url("hello")}'
    assert user.run(f"for n in $(seq 20); do {fetch} & done; wait", profile=grant).stdout == (
        "hello\n" * 20
    )
    agent = Agent(user, AT_ONCE + HELD)
    agent.call("mock__echo")
    user("approvals", "approve", user.pending()["id"])
    assert '"tool": "echo"' in agent.call("mock__echo")
    assert Bot(user).roll_out(1).task().stdout == "1\n"
    user("audit", "erase", "--scope", user.scope, "--reason", "asked for")
    assert user.json("audit", "verify")["records"] > 40


def test_c11_a_postgres_on_another_host_is_reached_only_over_verified_tls(unstarted, folder):
    user, postgres = unstarted, Postgres(folder)

    def migrate(rest="", **options):
        return user("migrate", postgres.url(host=FAR, rest=f"postgres{rest}"), **options).stderr

    with postgres.serving():
        assert "verified TLS" in migrate(code=1)
        migrate("?sslmode=disable")
    for name, code in (("DNS:another.test", 1), (f"IP:{FAR}", 0)):
        root = postgres.certify(name)
        with postgres.serving():
            assert "sslrootcert" in migrate(code=1)
            migrate(f"?sslrootcert={root}", code=code)
            migrate(f"?sslmode=verify-full&sslrootcert={root}", code=code)


def test_c11_the_services_work_over_tls_to_a_postgres_whose_authority_is_in_extra_ca(
    unstarted, folder, origin
):
    user, postgres = unstarted, Postgres(folder)
    user.configure(f'extra_ca = "{postgres.certify(f"IP:{FAR}")}"')
    store_in(user, lambda role: postgres.url(role, FAR))
    with postgres.serving():
        user("migrate", postgres.url(host=FAR))
        user("up")
        work(user, origin)
        sessions = "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename ~ '^redoubt'"
        found = postgres.sql(f"SELECT count(DISTINCT usename), bool_and(ssl) FROM {sessions}")
        assert found == "3|t"


@pytest.mark.parametrize("ignored", ["", "options,extra_float_digits"], ids=["strict", "lenient"])
def test_c11_everything_works_through_pgbouncer_in_transaction_mode(
    unstarted, folder, origin, ignored
):
    user, postgres, port = unstarted, Postgres(folder), free_port()
    roles = ["postgres", *(f"redoubt_{it}" for it in STORING)]
    (folder / "users").write_text("".join(f'"{it}" ""\n' for it in roles))
    (folder / "pooler.ini").write_text(
        f"[databases]\npostgres = host={postgres.data} port={postgres.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        f"auth_type = trust\nauth_file = {folder}/users\nignore_startup_parameters = {ignored}\n"
    )

    def url(role):
        return f"postgres://{role}@127.0.0.1:{port}/postgres"

    store_in(user, url)
    with postgres.serving():
        # Redoubt must ask for a commit that is on disk, in each transaction.
        postgres.sql("ALTER DATABASE postgres SET synchronous_commit = off")
        pooler = [*DISGUISE, "/usr/sbin/pgbouncer", "-q", folder / "pooler.ini"]
        user.children.append(subprocess.Popen(pooler))
        wait_for(lambda: listens(port))
        for _ in range(2):
            user("migrate", url("postgres"))
        for table in ("ledger.records", "release.runs", "quota.accounts"):
            durable = "current_setting('synchronous_commit') = 'on'"
            postgres.sql(f"ALTER TABLE {table} ADD CHECK ({durable})")
        user("up")
        work(user, origin)
        assert "--database" in user("backup", folder / "backup", code=1).stderr
        assert user.json("backup", folder / "backup", "--database", url("postgres"))["records"] > 40


def test_c21_a_backup_is_restored_by_a_role_that_is_no_superuser(folder, dns):
    with Cluster(folder, dns) as cluster:
        cluster.user.run(["echo", "before"])
        cluster.admin("backup", folder / "backup")
        cluster.kill(*cluster.parts)
        cluster.admin("restore", folder / "backup")
        postgres = Postgres(folder)
        with postgres.serving():
            postgres.sql("CREATE ROLE admin LOGIN CREATEROLE")
            postgres.sql("CREATE DATABASE managed OWNER admin")
            url = postgres.url("admin", rest="managed")
            cluster.admin("migrate", url)
            runs = "SELECT target FROM ledger.records WHERE kind = 'run'"
            assert postgres.sql(runs, "managed") == "echo"
            with pytest.raises(subprocess.CalledProcessError):
                postgres.sql("DELETE FROM ledger.records", "managed")


# In a network namespace of its own, where an address that is not loopback's leads to itself.
APART = """
    ip link set lo up; ip address add 192.0.2.1/32 dev lo
    trap '"$0" down' EXIT
    "$0" up >&2; echo; read -r _
"""


@pytest.fixture
def far(unstarted, authority, request):
    """A deployment whose doors are known by an address that is not loopback's."""
    require_root()
    user, pem = unstarted, unstarted.home / "door.pem"
    pem.write_text(authority.key.read_text() + authority.certificate.read_text())
    for port, service in enumerate(("egress", "gateway", "release"), 7501):
        user.configure(f'serve.{service}.door = "192.0.2.1:{port}"')
    for setting in getattr(request, "param", []):
        user.configure("serve.gateway." + setting.format(pem=pem))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = ["unshare", "--net", "sh", "-ec", APART, user.binary]
    with subprocess.Popen(command, env=user.env | {"PATH": f"{SYSTEM_PATH}:/sbin"}, **pipes) as it:
        assert it.stdout.readline()

        def curl(*words, env=None):
            inside = ["nsenter", f"--net=/proc/{it.pid}/ns/net", "curl", "-sS", *map(str, words)]
            return "".join(user.outside(inside, env).communicate(timeout=PATIENCE))

        user.curl = curl
        yield user


def list_tools(token):
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    call = ["-H", f"authorization: Bearer {token['token']}", "--json", request]
    call += ["-H", "accept: application/json, text/event-stream"]
    return call, token["env"]["REDOUBT_MCP_URL"]


@pytest.mark.parametrize("far", [["plain_door = true"]], indirect=True)
def test_plain_door_opens_that_door_alone_to_plain_http(far):
    call, url = list_tools(token := issue(far, server("mock")))
    assert url.startswith("http://") and "mock__echo" in far.curl(*call, url)
    plain = token["proxy"].replace("https:", "http:")
    assert "takes only TLS" in far.curl("-x", plain, "http://origin.test/")


@pytest.mark.parametrize(
    "far", [['door_certificate = "{pem}"', 'public_door = "tools.test:7502"']], indirect=True
)
def test_a_door_shows_the_certificate_that_it_is_given(far, authority):
    call, url = list_tools(issue(far, server("mock")))
    call += ["--resolve", "tools.test:7502:192.0.2.1"]
    assert url.startswith("https://tools.test:7502")
    assert "mock__echo" in far.curl(*call, "--cacert", authority.root, url)
    assert "certificate" in far.curl(*call, "--cacert", far.home / "trust/authority.crt", url)
    assert "takes only TLS" in far.curl(*call, url.replace("https:", "http:"))


def test_c11_a_token_from_another_host_is_taken_only_over_tls(far):
    token, root = issue(far, server("mock")), far.home / "trust/authority.crt"
    call, url = list_tools(token)
    assert "takes only TLS" in far.curl(*call, url.replace("https:", "http:"))
    assert "mock__echo" in far.curl(*call, url, env=token["env"])
    assert "certificate" in far.curl(*call, url)

    assert token["proxy"].startswith("https://")
    plain = token["proxy"].replace("https:", "http:")
    assert "takes only TLS" in far.curl("-x", plain, "http://origin.test/")
    secure = ["--proxy-cacert", root, "http://origin.test/"]
    wait_for(lambda: "no egress grant" in far.curl(*secure, env=token["env"]))


def test_c11_the_router_takes_its_key_from_another_host_only_over_tls(far):
    bot = Bot(far).roll_out(1).open()
    url, call = bot.url.geturl(), ["-H", f"authorization: Bearer {bot.key}", "-d", "echo $VERSION"]
    assert "takes only TLS" in far.curl(*call, url.replace("https:", "http:"))
    wait_for(lambda: far.curl("--cacert", far.home / "trust/authority.crt", *call, url) == "1\n")
