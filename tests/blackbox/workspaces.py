"""A user's project, seen from the host and from a run, and its twin that no sandbox guards."""

import contextlib
import hashlib
import os
import secrets
import select
import shlex
import stat
import subprocess

from conftest import NOBODY
from harness import IMAGE, PATIENCE, PROGRAMS, python, require_docker, require_root

BACKENDS = ["process", "unprivileged", "container"]
PLACEHOLDER = "masked-by-redoubt"
SETTINGS = (
    "[user]\nname = Ada Lovelace\nemail = ada@example.test\n[init]\ndefaultBranch = main\n"
    "[gc]\nautoDetach = false\n"
)
# For scripts on both sides. `put FILE TEXT` also makes the file's folder.
FUNCTIONS = """
put() { mkdir -p "$(dirname "$1")" && printf '%b\\n' "$2" >"$1"; }
commit() { git add -A && git commit -qm "$1"; }
"""
REPOSITORY = "git init -q; put src/code one; put notes one; commit First"


def new_key():
    return f"sk-9{secrets.token_hex(16)}"


def program(name, *words):
    """The words that run one of programs/ where that folder cannot be seen."""
    return [*python((PROGRAMS / name).read_text()), *words]


def in_python(source):
    """A shell's command."""
    return shlex.join(python(f"import ctypes, os; libc = ctypes.CDLL(None); {source}"))


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def tree(folder, folders=True, git=True):
    """Each entry's mode, with a file's bytes or a link's target."""
    found = {}
    for path in folder.rglob("*"):
        name, mode = path.relative_to(folder), path.lstat().st_mode
        if (folders or not stat.S_ISDIR(mode)) and (git or ".git" not in name.parts):
            content = stat.S_ISREG(mode) and path.read_bytes()
            found[str(name)] = (oct(mode), os.readlink(path) if path.is_symlink() else content)
    return found


def differences(one, other):
    return sorted(name for name in one | other if one.get(name) != other.get(name))


class Shell:
    """A shell that stays, so that the test can act on the host between its commands."""

    def __init__(self, child):
        self.child, self.end = child, secrets.token_hex(8)
        self.run = self(f"{FUNCTIONS}\necho $REDOUBT_RUN").strip()

    def attempt(self, script):
        """The status, and both streams. The script is the shell's own, so it must not exit."""
        print(f"{{ {script}\n}} </dev/null 2>&1; echo {self.end} $?.", file=self.child.stdin)
        self.child.stdin.flush()
        said = b""
        while not (self.end.encode() in said and said.endswith(b".\n")):
            ready = select.select([self.child.stdout], [], [], PATIENCE)[0]
            assert ready, f"no answer to {script}\n{said}"
            more = os.read(self.child.stdout.fileno(), 1 << 16)
            assert more, f"the shell ended at {script}\n{said}\n{self.child.stderr.read()}"
            said += more
        output, _, status = said.decode(errors="replace").rpartition(self.end)
        return int(status.strip(" .\n")), output

    def __call__(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"exit {status} from {script}\n{output}"
        return output

    def each(self, scripts):
        """Runs each in a subshell that stops at an error."""
        return {name: self.attempt(f"(set -e; {script}\n)") for name, script in scripts.items()}

    def finish(self):
        """Gives the summary."""
        said = self.child.communicate("exit 0\n", timeout=PATIENCE)[1]
        assert self.child.returncode == 0, said
        return said


class Folder:
    """A folder that its owner works in, with no sandbox."""

    def __init__(self, user, work):
        self.user, self.work, self.seeds = user, work, []
        owner = work.stat()
        self.options = {"cwd": work, "text": True, "errors": "replace"}
        self.options["env"] = {name: user.env[name] for name in ("PATH", "HOME")}
        if owner.st_uid != os.geteuid():
            self.options |= {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}

    def host(self, script, check=True):
        """Runs a script or a list of words as the owner, and gives both streams."""
        command = ["sh", "-ec", FUNCTIONS + script] if isinstance(script, str) else script
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        ran = subprocess.run(
            command, stderr=subprocess.STDOUT, timeout=2 * PATIENCE, **pipes, **self.options
        )
        assert ran.returncode == 0 or not check, f"{script}\n{ran.stdout}"
        return ran.stdout

    def outside(self):
        """A shell in no sandbox."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.user.children.append(subprocess.Popen(["sh"], **pipes, **self.options))
        return Shell(self.user.children[-1])

    shell = outside

    def read(self, path):
        """Through any link, as a program would. Empty if there is nothing to read."""
        with contextlib.suppress(OSError):
            return (self.work / path).read_text(errors="replace")
        return ""


class Project(Folder):
    """The user's working directory, and their runs in it."""

    def __init__(self, user, *flags):
        super().__init__(user, user.work)
        self.flags = flags
        if not (settings := user.user_home / ".gitconfig").exists():
            settings.write_text(SETTINGS)

    def seed(self, *scripts):
        for script in scripts:
            self.seeds.append(script)
            self.host(script)
        return self

    def control(self, owner=None):
        """A new folder with the same seeds, where the same attempts meet no protection."""
        work, own = self.work.with_name(f"control-{secrets.token_hex(4)}"), self.work.stat()
        work.mkdir()
        os.chown(work, *((own.st_uid, own.st_gid) if owner is None else (owner, owner)))
        control = Folder(self.user, work)
        for script in self.seeds:
            control.host(script)
        return control

    def shell(self, *flags, profile=None, **options):
        words = self.user.run_words(["sh"], [*self.flags, *flags], profile)
        return Shell(self.user.start(*words, **options))

    def run(self, script, *flags, **options):
        """The result's `run` is the run's id."""
        command = ["sh", "-ec", FUNCTIONS + script] if isinstance(script, str) else script
        ran = self.user.run(command, *self.flags, *flags, errors="replace", **options)
        ran.run = self.user.log(kind="run")[-1]["run"]
        return ran

    def changes(self, run):
        return self.user.rows("diff", run)

    def held(self, run):
        return {row["path"] for row in self.changes(run) if row["held"]}

    def made(self, run):
        return {row["path"]: row for row in self.changes(run) if not row["held"]}

    def apply(self, run, *paths):
        waiting = self.user.json("diff", run, "--apply", *paths, code=3)["pending"]
        self.user("approvals", "approve", waiting)
        return self.user("diff", run, "--apply", *paths)

    def undo(self, run, *paths, code=0):
        return self.user.json("undo", run, *paths, code=code)

    def kept(self):
        return {row["id"]: row for row in self.user.rows("kept", "list")}

    def said_of(self, run):
        """All that the diff and the ledger say of a run."""
        asked = [["diff", run], ["audit", "log", "--run", run], ["audit", "witness", run]]
        return "".join(self.user(*form, *it).stdout for it in asked for form in ([], ["--json"]))


def project_on(request, backend):
    user = request.getfixturevalue("ordinary" if backend == "unprivileged" else "redoubt")
    if backend != "container":
        return Project(user)
    require_docker()
    require_root()
    os.chown(user.work, NOBODY, NOBODY)
    return Project(user, "--image", IMAGE)
