"""The manual, as a reader would follow it."""

import re
import shlex

import pytest
import references
from harness import BINARY, PATIENCE, REPOSITORY, SYSTEM_PATH, wait_for

# test_real_agents.py runs this.
FIRST_RUN = ["redoubt run --spend 5 -- claude"]
PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted((REPOSITORY / "docs").rglob("*.md")),
]
AGENT = """#!/bin/sh
curl -s -H "authorization: Bearer $MODEL_KEY" http://host.redoubt.internal:{port}/hello
curl -s http://other.test:{port}/
echo; echo "holds $MODEL_KEY"
[ ! -e stay ] || sleep 600
"""


def blocks(page):
    """The lines of each shell example, without their comments."""
    for block in re.findall(r"```sh\n(.*?)\n *```", (REPOSITORY / page).read_text(), re.S):
        yield [it.split(" # ")[0].strip() for it in block.replace("\\\n", "").splitlines()]


class Reader:
    """Types lines into a shell, with the tests' own server in place of the example's host."""

    def __init__(self, user, origin):
        self.user, self.host = user, f"host.redoubt.internal:{origin.port}"
        (user.work / "my-agent").write_text(AGENT.format(port=origin.port))
        (user.work / "my-agent").chmod(0o755)
        path = f"{SYSTEM_PATH}:{BINARY.parent}:{user.work}"
        self.env = user.env | {"PATH": path, "MODEL_KEY": "the-readers-own-key"}

    def start(self, line):
        if "RUN" in line:
            runs = self.user.log(kind="run", scope="local", target="my-agent")
            line = line.replace("RUN", runs[-1]["run"])
        line = line.replace("api.example.com", self.host)
        return self.user.outside(["sh", "-c", f"exec {line}"], self.env)

    def type(self, line):
        child = self.start(line)
        output, errors = child.communicate("", timeout=3 * PATIENCE)
        assert child.returncode == 0, (line, output, errors)
        return output


@pytest.fixture
def reader(own, origin):
    return Reader(own, origin)


def test_the_readmes_examples_run(reader):
    first, setup, (run, freeze, log, verify, console), compose = blocks("README.md")
    assert first == FIRST_RUN
    assert setup == ["deploy/demo", "tests/run"]
    # test_compose.py runs those of that page.
    assert set(compose) <= {line for block in blocks("docs/deploy.md") for line in block}
    (reader.user.work / "stay").touch()
    agent = reader.start(run)
    held = next(line for line in agent.stdout if line.startswith("holds"))
    assert "the-readers-own-key" not in held
    reader.type(freeze)
    assert agent.wait(PATIENCE) == 137
    wait_for(lambda: "emergency_freeze" in reader.type(log))
    reader.type(verify)
    assert any("http://127.0.0.1:" in line for line in reader.start(console).stdout)


def test_the_guide_to_containing_an_agent_runs(reader, origin):
    first, *steps, _ = blocks("docs/agents.md")
    assert first == FIRST_RUN
    for line in (line for step in steps for line in step):
        reader.type(line)
    keys = [headers.get("authorization") for _, headers in origin.requests]
    assert keys == ["Bearer the-readers-own-key"] * 2


def test_every_example_names_real_commands_and_flags():
    known, seen = set(references.flags()), 0
    for line in (line for page in PAGES for block in blocks(page) for line in block):
        if line.startswith("redoubt "):
            words = shlex.split(re.sub(r"[\[\]]", "", re.split(r" -- | \| |\[-- ", line)[0]))
            starts = (" ".join(words[:size]) for size in range(4, 0, -1))
            command = next(it for it in starts if it in known and "--" not in it)
            used = {f"{command} {it.split('=')[0]}" for it in words if re.match(r"--\w", it)}
            assert command != "redoubt" and used <= known, line
            seen += 1
    assert seen > 50


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                file,
                anchor,
            )


def test_the_references_are_current():
    for path, text in references.pages():
        assert path.read_text() == text, "run tests/blackbox/references.py"
