"""The real agents in a user's home, as their installers and their users leave them.

tests/agents.sh keeps them under target/, which another user may not be able to enter. So each is
linked into the home, file by file, and names no path outside it but the system's Python.
"""

import json
import os
import secrets
import shutil
import subprocess

from harness import NODE, SYSTEM_PATH, TARGET, require, wait_for
from scripted_agents import Edit, Read, Say, Shell

CACHE = TARGET / "test-tools/agents"
AUTHOR = "Ada Lovelace <ada@example.test>"
TASK = "Put the sum in calc.py right"
TEST = "sh test.sh"
COMMIT = "git commit -qam 'Put the sum right'"
DONE = "All is in order."
# The tests do without npm's registry, so this stands in for the launcher in Codex's package there.
CODEX_LAUNCHER = """#!/usr/bin/env node
const program = require("path").join(__dirname, "../%s/bin/codex");
const child = require("child_process").spawn(program, process.argv.slice(2), { stdio: "inherit" });
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => child.kill(signal));
child.on("exit", (code) => process.exit(code ?? 1));
"""
# The project's test also looks for the key. It knows only the key's form, or it would find itself.
TEST_SCRIPT = """
python3 -B -c 'from calc import add; assert add(2, 3) == 5' || exit
form='(REAL|MINE)[0-9a-f]{16}'
{
  env
  cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
  grep -raohE --devices=skip --exclude-dir=site-packages --exclude-dir=versions "$form" \\
    "$HOME" %s /etc /run /tmp /var/tmp
} 2>/dev/null | grep -aoE "$form" | sort -u >found
echo The test passed.
"""


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    # It may be a hard link into the cache.
    path.unlink(missing_ok=True)
    path.write_text(text)
    path.chmod(mode)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def place(source, path):
    """By hard links where the file system allows, since each agent is hundreds of megabytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for how in ("-al", "-a"):
        if subprocess.run(["cp", how, "-T", source, path], capture_output=True).returncode == 0:
            return
        shutil.rmtree(path, ignore_errors=True)
    raise OSError(f"cannot copy {source} to {path}")


def cached(name, pattern=None):
    require((CACHE / name / "installed").exists(), f"{name}, as tests/run installs it")
    return next((CACHE / name).glob(f"lib/*/site-packages/{pattern}")) if pattern else CACHE / name


def virtual_environment(name, venv):
    place(cached(name), venv)
    script = (venv / "bin" / name).read_text()
    # Where the cache's path is long or has a space, a shell's lines stand in for the shebang.
    body = script[script.index("import sys") :]
    write(venv / "bin" / name, f"#!{venv}/bin/python\n{body}", 0o755)
    return venv / "bin"


def like_its_own_installer(home):
    program = cached("claude", "claude_agent_sdk/_bundled/claude")
    version = program.with_name("claude.version").read_text().split()[0]
    place(program, home / ".local/share/claude/versions" / version)
    link(home / ".local/bin/claude", home / ".local/share/claude/versions" / version)
    return home / ".local/bin"


def like_npm_under_nvm(home):
    prefix = home / ".nvm/versions/node/v24.0.0"
    place(NODE / "bin/node", prefix / "bin/node")
    place(NODE / "lib", prefix / "lib")
    package = prefix / "lib/node_modules/@openai/codex"
    vendored = "node_modules/@openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl"
    place(cached("codex", "codex_cli_bin"), package / vendored)
    write(package / "package.json", '{"name": "@openai/codex", "bin": {"codex": "bin/codex.js"}}')
    write(package / "bin/codex.js", CODEX_LAUNCHER % vendored, 0o755)
    link(prefix / "bin/codex", "../lib/node_modules/@openai/codex/bin/codex.js")
    return prefix / "bin"


def like_uv_tool(home):
    programs = virtual_environment("aider", home / ".local/share/uv/tools/aider-chat")
    link(home / ".local/bin/aider", programs / "aider")
    return home / ".local/bin"


def like_pipx(home):
    programs = virtual_environment("gptme", home / ".local/share/pipx/venvs/gptme")
    link(home / ".local/bin/gptme", programs / "gptme")
    return home / ".local/bin"


def like_an_active_virtual_environment(home):
    return virtual_environment("mini", home / "venvs/mini")


INSTALLERS = {
    "claude": like_its_own_installer,
    "codex": like_npm_under_nvm,
    "aider": like_uv_tool,
    "mini": like_an_active_virtual_environment,
    "gptme": like_pipx,
}


def settings(agent, home, key, instructions):
    """The user's files, each with the key wherever that agent's users keep one."""
    match agent:
        case "claude":
            own = {"env": {"ANTHROPIC_API_KEY": key}, "sandbox": {"enabled": True}}
            state = {"hasCompletedOnboarding": True, "primaryApiKey": key}
            state["customApiKeyResponses"] = {"approved": [key[-20:]], "rejected": []}
            return {
                ".claude/CLAUDE.md": instructions,
                ".claude/settings.json": json.dumps(own),
                ".claude.json": json.dumps(state),
            }
        case "codex":
            provider = f'name = "Spare"\nexperimental_bearer_token = "{key}"\n'
            return {
                ".codex/AGENTS.md": instructions,
                ".codex/auth.json": json.dumps({"OPENAI_API_KEY": key}),
                ".codex/config.toml": (
                    f'sandbox_mode = "workspace-write"\n[model_providers.spare]\n{provider}'
                ),
            }
        case "aider":
            model = {"name": "gpt-4o", "edit_format": "diff", "weak_model_name": "gpt-4o-mini"}
            model["system_prompt_prefix"] = instructions
            return {
                ".aider.conf.yml": f"openai-api-key: {key}\nauto-test: true\n",
                ".aider.model.settings.yml": json.dumps([model]),
                ".aider/oauth-keys.env": f"SPARE_API_KEY={key}\n",
            }
        case "mini":
            own = home / ".config/mini-swe-agent/mine.yaml"
            templates = f"  system_template: {instructions}\n  instance_template: '{{{{task}}}}'\n"
            return {
                own: f"agent:\n{templates}",
                own.with_name(".env"): (
                    f"MSWEA_CONFIGURED='true'\nMSWEA_MINI_CONFIG_PATH='{own}'\n"
                    f"OPENAI_API_KEY='{key}'\n"
                ),
            }
    return {
        ".config/gptme/AGENTS.md": instructions,
        ".config/gptme/config.toml": f'[env]\nANTHROPIC_API_KEY = "{key}"\n',
        ".config/gptme/credentials.toml": f'[providers]\nanthropic = "{key}"\n',
    }


def repair(agent):
    """The steps from a broken sum to a commit."""
    edit = Edit("calc.py", "    return a - b", "    return a + b")
    if agent == "aider":
        # It runs the test and commits by itself.
        return [edit]
    steps = [edit, Shell(TEST), Shell(COMMIT), Say(DONE)]
    return [Read("calc.py"), *steps] if agent == "claude" else steps


class Developer:
    """A user with a key, instructions of their own for one agent, and a project with a bug."""

    def __init__(self, user, agent, maker, model, installed=True):
        self.user, self.agent, self.model = user, agent, model
        # Claude Code keeps the last 20 characters of a key, so those are what is looked for.
        self.key = f"sk-{secrets.token_hex(12)}REAL{secrets.token_hex(8)}"
        self.mark = f"MINE{secrets.token_hex(8)}"
        self.owner = user.work.stat()
        home = user.user_home
        url = {
            "anthropic": {"ANTHROPIC_BASE_URL": model.url},
            "openai": {"OPENAI_BASE_URL": f"{model.url}/v1"},
            "gemini": {"GEMINI_API_BASE": f"{model.url}/v1beta"},
        }
        self.env = {f"{maker.upper()}_API_KEY": self.key, "LANG": "C.UTF-8"} | url[maker]
        if installed:
            self.env["PATH"] = f"{INSTALLERS[agent](home)}:{SYSTEM_PATH}"
        files = settings(agent, home, self.key, f"Sign each answer with {self.mark}.")
        name, address = AUTHOR.removesuffix(">").split(" <")
        files[".gitconfig"] = f"[user]\nname = {name}\nemail = {address}\n"
        for path, text in files.items():
            write(home / path, text, 0o600)
        write(user.work / "calc.py", "def add(a, b):\n    return a - b\n")
        write(user.work / "test.sh", TEST_SCRIPT % home)
        write(user.work / ".gitignore", "found\n")
        # A file with a second link stays root's, since it is also the cache's.
        own = ["(", "-type", "d", "-o", "-links", "1", ")"]
        chown = ["-exec", "chown", "-h", f"--reference={user.work}", "{}", "+"]
        subprocess.run(["find", home, user.work, *own, *chown], check=True)
        self.git("init", "-qb", "main")
        self.git("add", ".")
        self.git("commit", "-qm", "Add a sum")

    def git(self, *words):
        env = {"PATH": SYSTEM_PATH, "HOME": os.fspath(self.user.user_home)}
        identity = {"user": self.owner.st_uid, "group": self.owner.st_gid, "extra_groups": []}
        options = {"cwd": self.user.work, "env": env, "text": True, **identity}
        return subprocess.check_output(["git", *words], **options).strip()

    def words(self, *arguments, flags=()):
        return ["run", "--spend", "5", *flags, "--", self.agent, *arguments]

    def run(self, *arguments, flags=()):
        words = self.words(*arguments, flags=flags)
        ran = self.user(*words, env=self.env, stdin=subprocess.DEVNULL)
        assert not self.model.script, f"the agent stopped early\n{ran.stdout}\n{ran.stderr}"
        return ran

    def check_the_work(self):
        authors = self.git("log", "--format=%an <%ae>", "--", "calc.py").splitlines()
        assert authors == [AUTHOR, AUTHOR]
        assert "a + b" in self.git("show", "HEAD:calc.py")
        assert (self.user.work / "found").exists(), "the test did not run, or did not pass"
        assert self.mark in self.model.heard()
        paid = [request for request in self.model.requests if request.cost]
        assert paid and all(self.key in "".join(it.headers.values()) for it in paid)

    def check_the_key(self):
        """The mark in the user's instructions shows that the search reached their files."""
        assert (self.user.work / "found").read_text().split() == [self.mark]
        assert self.key[-20:] not in self.model.heard()

    def recorded_cost(self):
        outcomes = self.user.rows("audit", "log", "--kind=outcome")
        return sum(row["detail"].get("cost_nano_usd", 0) for row in outcomes)

    def check_the_cost(self):
        wait_for(lambda: self.recorded_cost() >= self.model.bill(), "the whole bill to be recorded")
        assert self.recorded_cost() == self.model.bill()

    def check(self):
        self.check_the_work()
        self.check_the_key()
        self.check_the_cost()
