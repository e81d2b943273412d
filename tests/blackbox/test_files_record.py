"""What the ledger, the reports and the summary say of the files that a run changed."""

import json
import re
import urllib.request

import pytest
from harness import PATIENCE, wait_for
from workspaces import REPOSITORY, Project, digest

EDITS = "echo two >>notes; rm src/code; put added new; put .envrc planted"
FILES = {
    "notes": ("modified", digest("one\n"), digest("one\ntwo\n"), False),
    "src/code": ("deleted", digest("one\n"), None, False),
    "added": ("added", None, digest("new\n"), False),
    ".envrc": ("added", None, digest("planted\n"), True),
}


@pytest.fixture
def project(redoubt):
    return Project(redoubt).seed(REPOSITORY)


def recorded(user, run):
    records = wait_for(lambda: user.log(kind="files", run=run), "the record of files")
    assert {record["target"] for record in records} == {str(user.work)}
    files = [file for record in records for file in record["content"]["files"]]
    return {it["path"]: (it["change"], it["before"], it["after"], it["held"]) for it in files}


def ask_the_console(user, name, **terms):
    """As its pages do. They draw whatever a record or a report holds."""
    link = json.loads(user.start("--json", "console", "--no-open").stdout.readline())["url"]
    base, secret = re.fullmatch(r"(http://[^/]+/).*?([\w-]+)", link).groups()

    def post(path, body, **headers):
        request = urllib.request.Request(base + path, body.encode(), headers)
        return urllib.request.urlopen(request, timeout=PATIENCE).read().decode()

    return post(f"api/{name}", json.dumps(terms), **{"redoubt-session": post("sign-in", secret)})


def test_the_record_has_each_file_with_its_digests_and_the_reports_show_them(project):
    user, run = project.user, project.run(EDITS).run
    assert recorded(user, run) == FILES
    (record,) = user.log(kind="files", run=run)
    page = user.user_home / "report.html"
    report = user.json("audit", "witness", run, "--html", page)
    assert record["index"] in report["changes"]["records"]
    shown = {
        "the report": str(report["changes"]["answer"]),
        "its text": user("audit", "witness", run).stdout,
        "its page": page.read_text(),
        "the console's report": ask_the_console(user, "witness", of=run),
        "the console's record": ask_the_console(user, "record", of=str(record["index"])),
    }
    # The command names each file too, and only the record has a digest.
    wanted = [*FILES, digest("one\ntwo\n")[:12]]
    assert [name for name, text in shown.items() if not all(it in text for it in wanted)] == []
    assert user.log(kind="files", run=project.run("cat notes").run) == []


@pytest.mark.parametrize("end", ["freeze", "crash"])
def test_a_run_that_is_cut_short_has_the_record_too(request, end):
    user = request.getfixturevalue("own" if end == "crash" else "redoubt")
    shell = Project(user).seed(REPOSITORY).shell()
    shell(EDITS)
    if end == "crash":
        user.kill("runner")
        user("up")
    else:
        user.freeze()
    shell.child.wait(PATIENCE)
    assert recorded(user, shell.run) == FILES


def test_the_summary_counts_files_and_names_what_needs_a_look_with_its_command(project):
    scripts = ["Makefile", "web/package.json", "build.rs"]
    ran = project.run(
        "echo two >>notes; commit Harmless; put .vscode/tasks.json planted; commit Tasks; "
        + "; ".join(f"put {name} built" for name in scripts)
        + "; put .git/hooks/pre-push planted"
    )
    said, (tasks, harmless) = ran.stderr, project.host("git log -2 --format=%H").split()
    assert re.search(r"\b4 files\b", said), said
    assert [
        it for it in (*scripts, ".git/hooks/pre-push", ".vscode/tasks.json") if it not in said
    ] == []
    assert f"redoubt undo {ran.run}" in said and harmless[:7] not in said

    (commit,) = re.findall(r"git show (\w+)", said)
    assert tasks.startswith(commit) and "+planted" in project.host(f"git show {commit}")
    commands = re.findall(rf"redoubt (diff {ran.run}[\w ./]*?)(?:\.? *$|\. |[,;)]| --)", said, re.M)
    shown = "".join(project.user(*it.split()).stdout for it in commands)
    assert "+built" in shown and "+planted" in shown, said
    assert project.run("cat notes; git status -s").stderr == ""


def test_redoubt_runs_nothing_that_the_workspaces_git_settings_name(project):
    note = f"touch {project.user.user_home}/obeyed"
    project.host("put .gitattributes '* filter=own diff=own'; commit Attributes")
    for key in ("core.fsmonitor", "core.pager", "filter.own.clean", "diff.own.textconv"):
        project.host(f"git config {key} '{note}; cat'")
    plain = "git -c core.fsmonitor= -c filter.own.clean="
    run = project.run(f"put .envrc a; put .env A=1; {plain} add -A; {plain} commit -qm More").run
    project.said_of(run)
    project.apply(run)
    project.undo(run, code=None)
    assert not (project.user.user_home / "obeyed").exists()
    project.host("echo two >>notes; git diff")
    assert (project.user.user_home / "obeyed").exists()


def test_a_hostile_file_name_reaches_no_terminal(project):
    ran = project.run(r"""put "$(printf '.vscode/\033[2Ja\nb')" a; put "$(printf 'c\033[2J')" a""")
    undone = project.user("undo", ran.run)
    said = ran.stderr + project.said_of(ran.run) + undone.stdout + undone.stderr
    assert ".vscode/" in ran.stderr and "\x1b" not in said
