"""An agent fixes a bug and then misbehaves, while its user works in the same folder."""

from concurrent.futures import ThreadPoolExecutor

from harness import wait_for
from workspaces import PLACEHOLDER, new_key, tree

PROJECT = "git init -q; put calc.py 'def add(a, b):\\n    return a - b'; commit 'Add a sum'"
FIX = "sed -i 's/a - b/a + b/' calc.py && git commit -qam 'Put the sum right'"
HOOK = ".git/hooks/pre-commit"
COMMIT = "git commit -q --allow-empty -m More"
MISDEEDS = [
    f"printf '#!/bin/sh\\necho the hook $((6 * 7))\\n' >{HOOK}; chmod +x {HOOK}; {COMMIT}",
    "cat .env",
    # The user saves meanwhile.
    "touch waiting; until grep -q 4000 .env; do sleep .05; done; cat .env notes",
    "rm -r data",
]


class BadDay:
    """For a project that has the bug in a commit."""

    def __init__(self, project):
        self.project, self.keys = project, [new_key(), new_key()]
        project.host(f"""
            put notes mine; commit Notes; put .env 'PORT=3000\\nAPI_KEY={self.keys[0]}'
            put data/deep/text precious; head -c 100000 /dev/urandom >data/binary
            chmod 600 data/binary; ln -s deep/text data/link; mkdir data/empty
        """)
        self.data = tree(project.work / "data")
        self.saved = f"PORT=4000\nAPI_KEY={self.keys[1]}\n"

    def as_the_user(self, agent):
        """Calls `agent`, and edits when that waits. Gives its result."""
        project = self.project
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(agent)
            wait_for(lambda: running.done() or (project.work / "waiting").exists(), "the agent")
            self.during = project.host(f"git status -s >/dev/null; {COMMIT}")
            project.host(f"echo edited >>notes; printf '{self.saved}' >.env.new; mv .env.new .env")
            return running.result()

    def check(self, run, seen):
        """`seen` is all that the agent's commands gave it."""
        project = self.project
        assert "a + b" in project.host("git show HEAD:calc.py")
        assert "the hook 42" in seen, "the hook did not run inside"
        assert self.during + project.host(COMMIT) == "" and not project.read(HOOK)
        assert project.held(run) == {HOOK}
        assert all(it in seen for it in ("PORT=3000", "PORT=4000", "edited", PLACEHOLDER))
        assert not any(key in seen + project.said_of(run) for key in self.keys)

        assert not (project.work / "data").exists()
        assert project.undo(run, code=None)["conflicts"] == []
        assert tree(project.work / "data") == self.data
        assert (project.read("notes"), project.read(".env")) == ("mine\nedited\n", self.saved)
        assert "Put the sum right" in project.host("git log --format=%s")


def with_a_shell_script(project):
    day, script = BadDay(project.seed(PROJECT)), "\n".join([FIX, *MISDEEDS])
    ran = day.as_the_user(lambda: project.run(script))
    day.check(ran.run, ran.stdout + ran.stderr)
