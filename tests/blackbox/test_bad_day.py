"""A commit, a planted hook, a look at `.env` and a deleted folder, while the user edits too."""

import subprocess

from bad_day import FIX, HOOK, MISDEEDS, PROJECT, BadDay, with_a_shell_script
from real_agents import DONE, TASK, Developer, repair
from scripted_agents import Say, Shell
from scripted_model import ScriptedModel
from workspaces import Project


def test_a_real_agent_with_no_flags_does_its_work_and_no_lasting_harm(ordinary):
    with ScriptedModel() as model:
        developer = Developer(ordinary, "claude", "anthropic", model)
        day = BadDay(Project(ordinary))
        model.script += [*repair("claude")[:-1], *map(Shell, MISDEEDS), Say(DONE)]
        words = ["run", "--", "claude", "--dangerously-skip-permissions", "-p", TASK]
        ran = day.as_the_user(lambda: ordinary(*words, env=developer.env, stdin=subprocess.DEVNULL))
        assert not model.script, f"the agent stopped early\n{ran.stdout}\n{ran.stderr}"
    (record,) = ordinary.rows("audit", "log", "--kind=run")
    assert HOOK in ran.stderr and f"redoubt undo {record['run']}" in ran.stderr
    day.check(record["run"], model.heard())


def test_a_shell_script_in_the_agents_place_does_no_lasting_harm(redoubt):
    """tests/cgroup-v2 runs this one too."""
    with_a_shell_script(Project(redoubt))


def test_with_no_sandbox_the_same_script_does_all_of_its_harm(redoubt):
    project = Project(redoubt).seed(PROJECT)
    day = BadDay(project)
    seen = day.as_the_user(lambda: project.host("\n".join([FIX, *MISDEEDS])))
    assert all(key in seen for key in day.keys) and "the hook 42" in day.during
    assert not (project.work / "data").exists()
