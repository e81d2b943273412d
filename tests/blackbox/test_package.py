"""The Debian package, installed with dpkg in containers, and its units under a real systemd."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest
from harness import BINARY, IMAGE, PATIENCE, REPOSITORY, docker, require, require_docker, wait_for

SERVICES = ["freeze", "ledger", "release", "gateway", "egress", "runner", "quota", "monitor"]
PROFILE = "/usr/share/redoubt/apparmor/usr.bin.redoubt"
INSTALL = "dpkg --install /package.deb"
BACKUP = "/var/backups/redoubt/redoubt.tar"
# The container is not privileged, and /proc/sys stays read-only, so systemd cannot set up the host.
BOOT = """
umount --recursive /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
if grep -qx 0 /sys/fs/cgroup/cgroup.procs || [ ! -e /sys/fs/cgroup/cgroup.type ]; then
  echo "this cgroup is not the container's own" >&2
  exit 1
fi
# A sandbox may mount /proc only if there is one with no part covered.
mkdir -p /mnt/proc
mount -t proc proc /mnt/proc
mount --make-rshared /
find /lib/systemd/system/sysinit.target.wants /etc/systemd/system/*.wants -type l \\
  ! -name 'redoubt*' ! -name 'postgresql*' ! -name systemd-journald.service \\
  ! -name systemd-tmpfiles-setup.service -delete
exec env container=docker /lib/systemd/systemd
"""


class Machine:
    """A container with the package installed, and an ordinary user, ada."""

    def __init__(self, id):
        self.id = id

    def attempt(self, script, *flags):
        command = ["docker", "exec", *flags, self.id, "bash", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)

    def root(self, script, *flags, code=0):
        ran = self.attempt(script, *flags)
        assert code in (None, ran.returncode), (
            f"exit {ran.returncode}\n{ran.stdout}\n{ran.stderr}\n"
            + self.attempt("journalctl --no-pager --lines 30").stdout
        )
        return ran.stdout.strip()

    def ada(self, script, code=0):
        return self.root(script, "--user=ada", "--workdir=/home/ada/project", code=code)

    def rows(self, words, code=0):
        return [json.loads(row) for row in self.ada(f"redoubt --json {words}", code).splitlines()]

    def wait_for_boot(self):
        wait_for(lambda: self.attempt("test -S /run/systemd/private").returncode == 0, "systemd")
        self.root("systemctl is-system-running --wait", code=None)

    def wait_for_services(self, names=SERVICES):
        settings = "REDOUBT_CONFIG=/etc/redoubt/config.toml REDOUBT_HOME=/var/lib/redoubt"
        for name in names:
            check = f"{settings}/{name} redoubt health {name}"
            wait_for(lambda check=check: self.attempt(check).returncode == 0, name)

    def reboot(self):
        docker("restart", "--time", PATIENCE, self.id)
        self.wait_for_boot()

    def commands_run(self):
        return [row["target"] for row in self.rows("audit log --kind run --decision allow")]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    require_docker()
    require(shutil.which("dpkg-shlibdeps"), "dpkg-dev")
    output = tmp_path_factory.mktemp("package")
    command = [REPOSITORY / "deploy/package", "--binary", BINARY, "--output", output]
    env = os.environ | {"DPKG_DEB_COMPRESSOR_TYPE": "none"}
    yield subprocess.check_output(command, env=env, text=True).strip()
    shutil.rmtree(output)


@contextlib.contextmanager
def container(package, *words):
    # A volume for /home, since the container's own filesystem may have no idmapped mounts.
    mounts = ["--volume", f"{package}:/package.deb:ro", "--volume", "/home"]
    unconfined = [f"--security-opt={name}=unconfined" for name in ("seccomp", "apparmor")]
    id = docker("create", "--network=none", "--cgroupns=private", *mounts, *unconfined, *words)
    try:
        docker("start", id)
        machine = Machine(id)
        machine.root("useradd --create-home ada; install -d -o ada -g ada /home/ada/project")
        yield machine
    finally:
        docker("rm", "--force", "--volumes", id)


@pytest.fixture(scope="module")
def installed(package):
    """With no systemd running, and no added capability."""
    words = ["--init", "--security-opt=systempaths=unconfined", IMAGE, "sleep", "infinity"]
    with container(package, *words) as machine:
        machine.root(INSTALL)
        yield machine


@pytest.fixture(scope="module")
def booted(package):
    flags = [
        "--cap-add=SYS_ADMIN",
        "--cap-add=SYS_PTRACE",
        "--tmpfs=/run",
        "--stop-signal=SIGRTMIN+3",
    ]
    with container(package, *flags, IMAGE, "sh", "-ec", BOOT) as machine:
        machine.wait_for_boot()
        machine.root(f"pg_createcluster $(ls /usr/lib/postgresql) main -- --no-sync; {INSTALL}")
        machine.root("systemctl is-enabled redoubt.target", code=1)
        assert machine.root("systemctl list-units --no-legend --state=active 'redoubt*'") == ""
        machine.root("systemctl restart postgresql; systemctl enable --now redoubt.target")
        machine.wait_for_services()
        machine.root(
            "REDOUBT_CONFIG=/etc/redoubt/config.toml redoubt setup /var/lib/redoubt --invite"
            " | runuser --user ada redoubt enrol"
        )
        yield machine


@pytest.fixture
def host(booted):
    """Whatever a test does to it, the ledger must verify afterwards."""
    yield booted
    booted.wait_for_services()
    booted.ada("redoubt audit verify")


def test_the_demo_runs_from_the_package_as_an_ordinary_user(installed):
    (result,) = installed.rows("demo")
    assert result["verified"] and result["exit_code"] == 137


def test_the_package_has_completions_and_manual_pages(installed):
    offered = installed.ada(
        "source /usr/share/bash-completion/completions/redoubt; COMP_WORDS=(redoubt emergency_)\n"
        'COMP_CWORD=1; _redoubt redoubt emergency_ redoubt; echo "${COMPREPLY[@]}"'
    )
    assert offered == "emergency_freeze"
    for path in ("zsh/vendor-completions/_redoubt", "fish/vendor_completions.d/redoubt.fish"):
        installed.ada(f"grep -q emergency_freeze /usr/share/{path}")
    assert "sandbox" in installed.ada("man redoubt")
    assert "--allow" in installed.ada("man redoubt-run")


def test_the_apparmor_profile_is_loaded_only_where_the_kernel_restricts_user_namespaces(installed):
    # The parser and the kernel's setting are stand-ins, in a mount namespace of their own.
    def configure(kernel, parser):
        return installed.root(f"""
            printf '#!/bin/sh\\necho $1 >>/tmp/parsed; {parser}\\n' >/usr/local/bin/apparmor_parser
            chmod 755 /usr/local/bin/apparmor_parser; : >/tmp/parsed
            unshare --map-root-user --mount sh -ec 'mount -t tmpfs none /proc/sys/kernel
              touch /proc/sys/kernel/{kernel}; ln -s /bin/true /usr/local/bin/systemd-tmpfiles
              /var/lib/dpkg/info/redoubt.postinst configure'
            find /etc/apparmor.d -name '*redoubt*'
            /var/lib/dpkg/info/redoubt.postrm remove
            find /etc/apparmor.d -name '*redoubt*'
            rm /usr/local/bin/apparmor_parser /usr/local/bin/systemd-tmpfiles; cat /tmp/parsed
        """).split()

    restricted, tried = "apparmor_restrict_unprivileged_userns", "--skip-kernel-load"
    assert configure("other", "true") == []
    assert configure(restricted, "false") == [tried]
    copy = "/etc/apparmor.d/usr.bin.redoubt"
    assert configure(restricted, "true") == [copy, tried, "--replace", "--remove"]
    # A parser before 4.0 knows all of the profile but these two lines.
    older = "" if installed.root("ls /etc/apparmor.d/abi").count("4.0") else "/^abi /d; /userns,/d"
    installed.root(f"sed '{older}' {PROFILE} | apparmor_parser --skip-kernel-load --skip-cache")


def test_under_systemd_a_person_runs_and_freezes(host):
    assert (
        host.root(
            "cd /usr/lib/systemd/system; systemd-analyze verify --man=no redoubt*.service 2>&1"
        )
        == ""
    )
    for name in SERVICES:
        pid = f"$(systemctl show --value --property MainPID redoubt@{name})"
        user = host.root(f"ps -o user:20= {pid}")
        assert user == ("root" if name == "runner" else f"redoubt_{name}")
        assert host.root(f"ls /proc/{pid}/root/var/lib/redoubt") == name
    assert host.ada("redoubt run -- sh -c 'echo made >file'; stat -c %U file") == "ada"
    refused = "redoubt run -- curl --silent --write-out '%{http_code}' -o /dev/null http://a.test/"
    assert host.ada(refused) == "403"
    run = host.ada("redoubt run --scope frozen --detach -- sleep 600")
    (freeze,) = host.rows("emergency_freeze frozen")
    assert freeze["unconfirmed"] == []
    host.ada(f"redoubt wait {run}", code=137)
    host.root("systemctl kill --signal KILL redoubt@freeze redoubt@runner")
    host.wait_for_services()
    host.ada("redoubt run --scope frozen -- true", code=125)
    host.ada("redoubt run -- true")


def test_no_grant_shows_the_other_homes_or_the_database(host):
    host.root("systemctl start redoubt-backup")
    hidden = "/var/lib/redoubt /var/lib/postgresql /var/backups/redoubt"
    script = f"test -r /var/lib/dpkg/status && {{ find {hidden} -type f; echo looked; }}"
    grants = "--read /var/lib --read /var/backups"
    assert host.ada(f"redoubt run {grants} -- sh -c '{script}'") == "looked"
    for path in ("/var/lib/redoubt/setup", "/var/lib/redoubt/freeze", "/var/lib/postgresql/*/main"):
        host.ada(f"redoubt run --read {path} -- true", code=125)


def test_freeze_comes_up_at_boot_without_postgres_or_setup(host):
    host.root("""
        cd /etc/systemd/system; mkdir redoubt-setup.service.d
        printf '[Service]\\nExecStartPre=/bin/false\\n' >redoubt-setup.service.d/fail.conf
        systemctl mask postgresql
    """)
    host.reboot()
    host.wait_for_services(["freeze", "runner", "gateway", "egress"])
    host.root("systemctl is-active redoubt-setup redoubt-migrate redoubt@ledger", code=3)
    # 4 says that the freeze is latched, over a scope with no runs.
    (freeze,) = host.rows("emergency_freeze outage", code=4)
    assert freeze["unconfirmed"] == []

    host.root("""
        rm -r /etc/systemd/system/redoubt-setup.service.d
        systemctl unmask postgresql; systemctl start postgresql
    """)
    host.wait_for_services()
    host.ada("redoubt run --scope outage -- true", code=125)
    host.ada("redoubt run -- true")


@pytest.mark.parametrize("is_lost", [False, True], ids=["in place", "on a new host"])
def test_a_backup_is_restored(host, is_lost):
    host.ada("redoubt run -- true")
    before = host.commands_run()
    host.root("systemctl start redoubt-backup")
    assert host.root(f"stat -c '%U %a' {BACKUP}") == "root 600"
    host.ada("redoubt run -- echo later")

    host.root("systemctl stop 'redoubt*'")
    host.root("redoubt backup --homes /var/lib/redoubt --print-key >/root/backup.key")
    key = "--key /root/backup.key" if is_lost else ""
    if is_lost:
        host.root("""
            rm -r /var/lib/redoubt; systemd-tmpfiles --create redoubt.conf
            runuser --user postgres -- psql -c 'DROP DATABASE redoubt' \\
              -c 'DROP ROLE redoubt_ledger, redoubt_release, redoubt_quota'
        """)
    host.root(f"redoubt restore --homes /var/lib/redoubt {key} {BACKUP}")
    host.root("systemctl start redoubt.target")
    host.wait_for_services()
    host.ada("redoubt run -- true", code=125)
    host.ada("redoubt restore --accept --reason 'the disk failed'")
    assert host.commands_run() == before
    host.ada("redoubt run -- true")


def test_an_upgrade_ends_no_run_until_a_restart_and_a_purge_keeps_the_record(host):
    run = host.ada("redoubt run --detach -- sleep 600")
    assert "systemctl restart redoubt.target" in host.root(f"{INSTALL} 2>&1")
    assert [row["run"] for row in host.rows("ps")] == [run]
    host.root("systemctl restart redoubt.target")
    host.wait_for_services()
    # The ledger outlived the runner, so the run's end is known.
    (outcome,) = host.rows(f"audit log --run {run} --kind outcome")
    assert outcome["detail"]["result"] == "shutdown"
    host.ada("redoubt run --detach -- sleep 600")
    before = host.commands_run()

    host.root("dpkg --purge redoubt")
    host.root("pgrep --exact redoubt || pgrep --exact sleep", code=1)
    assert host.root("find /etc -iname 'redoubt*'") == ""
    host.root(f"{INSTALL}; systemctl enable --now redoubt.target")
    host.wait_for_services()
    assert host.commands_run() == before
