"""One name's releases, as a team would make and use them."""

import http.client
import json
import secrets
import shutil
import struct
import urllib.parse

from harness import PATIENCE, PROGRAMS, wait_for

# About a dozen tasks a side decide a step.
GATES = """
gates = [{ metric = "failure", tolerance = 0.6 }, { metric = "denial", tolerance = 0.6 }]
"""
HALF = "steps = [{ weight = 50 }]" + GATES
SHADOWED = "steps = [{ shadow = true, weight = 100 }, { weight = 50 }]" + GATES


def tool_call(name, **arguments):
    """A line of shell that makes one."""
    params = {"name": name, "arguments": arguments}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = "-H 'content-type: application/json' -H 'accept: application/json, text/event-stream'"
    return f"curl -s {headers} -d '{body}' $REDOUBT_MCP_URL"


def safetensors(*numbers):
    tensor = {"dtype": "U8", "shape": [len(numbers)], "data_offsets": [0, len(numbers)]}
    header = json.dumps({"w": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(numbers)


class Bot:
    def __init__(self, user, profile=""):
        self.user, self.profile, self.name = user, profile, f"bot-{secrets.token_hex(4)}"

    def package(self, version, habit="", profile=None, head=""):
        folder = self.user.user_home / f"{self.name}-{version}"
        folder.mkdir()
        shutil.copy(PROGRAMS / "released.py", folder)
        (folder / "habit.sh").write_text(f"VERSION={version}\n{habit}")
        (folder / "w.safetensors").write_bytes(safetensors(0))
        terms = self.profile if profile is None else profile
        (folder / "profile.toml").write_text(
            f'scope = "{self.user.scope}"\ningress.port = 8000\n{head}\n{terms}'
        )
        (folder / "release.toml").write_text(
            f'name = "{self.name}"\nversion = "{version}"\nprofile = "profile.toml"\n'
            'command = ["python3", "-S", "released.py"]\nmodels."w.safetensors" = "safetensors"\n'
        )
        return folder

    def submit(self, version, *terms, env=None, **more):
        folder = self.package(version, *terms, **more)
        self.user("release", "sign", folder, env=env)
        return self.user.json("release", "submit", folder)

    def at(self, version):
        return f"{self.name}@{version}"

    def promote(self, version, plan=HALF, **options):
        plan = self.user.profile(plan)
        return self.user("release", "promote", self.at(version), "--plan", plan, **options)

    def roll_out(self, version, habit="", plan=HALF):
        """A name's first release is stable at once."""
        self.submit(version, habit)
        self.promote(version, plan)
        return self

    def status(self):
        return self.user.json("release", "status", self.name)

    def row(self, version):
        return next(it for it in self.status()["releases"] if it["version"] == str(version))

    def task(self, script="echo $VERSION", *flags, **options):
        words = flags if "--release" in flags else ("--alias", self.name, *flags)
        return self.user("run", *words, "--", "task", input=script, **options)

    def open(self, **options):
        opened = self.user.json("release", "open", self.name, **options)
        self.url, self.key = urllib.parse.urlsplit(opened["url"]), opened["key"]
        return self

    def send(self, script="echo $VERSION", method="POST", path="", **headers):
        headers = {"authorization": f"Bearer {self.key}"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        connection = http.client.HTTPConnection(self.url.netloc, timeout=2 * PATIENCE)
        connection.request(method, self.url.path + path, script, headers)
        return connection.getresponse()

    def ask(self, *script, **options):
        answer = self.send(*script, **options)
        return answer.status, answer.read().decode().strip()

    def traffic_until(self, is_done, *script):
        """Gives every answer."""
        answers = []

        def is_over():
            answers.extend(self.ask(*script) for _ in range(8))
            return is_done(self.status())

        wait_for(is_over, "the rollout to move")
        return answers


def is_over(status):
    return status["rollout"] is None
