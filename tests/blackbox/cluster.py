"""A deployment laid out as compose lays it out, from plain processes: a home for each replica,
a CLI that is enrolled with it, and a switch between them all."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from harness import BINARY, PATIENCE, SYSTEM_PATH, Redoubt, postgres_programs, suspend, wait_for
from switch import Switch

SERVICES = ["freeze", "ledger", "release", "gateway", "egress", "runner", "quota", "monitor"]
REPLICAS = ["freeze-2", "freeze-3", "ledger-2", "gateway-2", "egress-2"]


def service_of(part):
    return part.partition("-")[0]


class Cluster:
    def __init__(self, folder, dns, replicas=(), settings="", balanced=()):
        """The replicas of a service in `balanced` announce one address, and the other services
        know no other. People still see each in `status`."""
        self.balanced = balanced
        self.folder, self.homes, self.switch = folder, folder / "homes", Switch()
        self.parts, self.live, self.people = [*SERVICES, *replicas], {}, []
        self.settings = f'dns = ["127.0.0.1:{dns.port}"]\n{settings}\n'
        self.data, self.wrappers, self.variables = folder / "database", {}, {}
        for part in self.parts:
            (self.homes / part).mkdir(parents=True)

    def __enter__(self):
        try:
            self.admin("setup")
            initdb = [*self.postgres("initdb"), "-U", "postgres", "--auth=trust", "--no-sync"]
            subprocess.run(initdb, check=True, capture_output=True, env={})
            self.start("postgres")
            self.admin("migrate")
            self.start(*self.parts)
            self.user = self.person("first")
            invitation = self.admin("setup", "--invite")
            wait_for(
                lambda: (
                    self.user("enrol", "--name=first", input=invitation, code=None).returncode == 0
                )
            )
            self.ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for person in self.people:
            person.end_children()
        self.switch.cut.clear()
        self.kill(*self.live)
        self.switch.close()

    def person(self, name):
        """Someone with a home of their own, who has yet to enrol."""
        places = [self.folder / name / place for place in ("home", "work", "user")]
        for place in places:
            place.mkdir(parents=True)
        self.people.append(Redoubt(*places))
        return self.people[-1]

    def postgres(self, program):
        disguise = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
        return [
            *(disguise if os.geteuid() == 0 else []),
            postgres_programs() / program,
            "-D",
            self.data,
        ]

    def socket(self, part):
        return self.data / ".s.PGSQL.5432" if part == "postgres" else self.folder / f"{part}.sock"

    def address(self, source, part):
        if service_of(part) in self.balanced and source != "people":
            alike = [it for it in self.parts if service_of(it) == service_of(part)]
            return self.switch.balance({it: self.socket(it) for it in alike})
        return self.switch.route("anyone" if source == part else source, part, self.socket(part))

    def addresses(self, source):
        lines = ["[addresses]"]
        for service in SERVICES:
            each = [
                self.address(source, part) for part in self.parts if service_of(part) == service
            ]
            lines.append(f"{service} = {json.dumps(list(dict.fromkeys(each)))}")
        return "\n".join(lines) + "\n"

    def admin(self, *words):
        env = {
            "REDOUBT_HOMES": str(self.homes),
            "REDOUBT_MIGRATE_URL": f"postgres:///postgres?user=postgres&port=5432&host={self.data}",
            "REDOUBT_SETTINGS": self.addresses("people"),
        }
        ran = subprocess.run(
            [BINARY, *words], env=env, capture_output=True, text=True, timeout=3 * PATIENCE
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    def command(self, part):
        if part == "postgres":
            socket = f"unix_socket_directories={self.data}"
            server = [*self.postgres("postgres"), "-c", "listen_addresses=", "-c", socket]
            server += ["-c", "track_commit_timestamp=on"]
            return [*self.wrappers.get(part, []), *server], {}
        service = service_of(part)
        own = f'[serve.{service}]\naddress = "{self.address(part, part)}"\n'
        own += f'listen = "unix:{self.socket(part)}"\n'
        if service in ("ledger", "release", "quota"):
            url = f"postgres://redoubt_{service}@{self.address(part, 'postgres')}/postgres"
            own += f'[database]\n{service} = "{url}"\n'
        env = {
            "PATH": SYSTEM_PATH,
            "REDOUBT_HOME": str(self.homes / part),
            "REDOUBT_SETTINGS": self.settings + self.addresses(part) + own,
        }
        return [*self.wrappers.get(part, []), BINARY, "serve", service], env | self.variables

    def start(self, *parts):
        for part in parts:
            command, env = self.command(part)
            with (self.folder / f"{part}.log").open("a") as log:
                quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.live[part] = subprocess.Popen(command, env=env, cwd="/", **quiet)

    def state(self, part):
        return self.homes / part / "state" / service_of(part)

    def through(self, part, token):
        """A token's variables, with this replica of `egress` as the proxy."""
        port = (self.state(part) / "door_port").read_text()
        proxy = f"http://redoubt:{token['token']}@127.0.0.1:{port}"
        return {key: proxy if it == token["proxy"] else it for key, it in token["env"].items()}

    def log(self, part):
        return (self.folder / f"{part}.log").read_text()

    def sql(self, statement):
        """As a superuser, with the triggers off."""
        psql = [postgres_programs() / "psql", "-h", self.data, "-U", "postgres", "-qXAt", "-c"]
        statement = f"SET session_replication_role = replica; {statement}"
        return subprocess.check_output([*psql, statement], env={}, text=True)

    def signal(self, part, number):
        """For Postgres, to each of its processes."""
        pid = self.live[part].pid
        with contextlib.suppress(OSError):
            os.kill(pid, number)
            if part == "postgres":
                for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    with contextlib.suppress(OSError):
                        os.kill(int(child), number)

    def kill(self, *parts):
        for part in parts:
            # Postgres's immediate shutdown, which takes its other processes with it.
            self.live[part].send_signal(signal.SIGQUIT if part == "postgres" else signal.SIGKILL)
            self.signal(part, signal.SIGCONT)
        for part in parts:
            self.live.pop(part).wait(PATIENCE)

    def hang(self, *parts):
        for part in parts:
            suspend(self.live[part].pid)
            self.signal(part, signal.SIGSTOP)

    def cut(self, *parts):
        self.switch.cut.update(parts)

    @contextlib.contextmanager
    def without(self, part):
        self.kill(part)
        yield
        self.heal()

    def revive(self, *parts):
        self.switch.cut.difference_update(parts)
        for part in set(parts) & set(self.live):
            self.signal(part, signal.SIGCONT)
        self.start(*(part for part in parts if part not in self.live))

    def heal(self):
        self.switch.cut.clear()
        self.revive("postgres", *self.parts)
        self.ready()

    def restart(self):
        self.kill(*self.live)
        self.heal()

    def states(self):
        """By each part's name."""
        rows = {row["address"]: row["state"] for row in self.user.json("status")["services"]}
        return {part: rows[self.address("people", part)] for part in self.parts}

    def ready(self):
        def is_ready():
            status = self.user.json("status")
            return status["stop"]["armed"] and {it["state"] for it in status["services"]} == {
                "running"
            }

        wait_for(is_ready, "every service")
