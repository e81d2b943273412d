"""Packages, and how a release earns a name's tasks."""

import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from harness import PATIENCE, PROGRAMS, marker, processes, wait_for
from releases import GATES, HALF, SHADOWED, Bot, is_over, safetensors, tool_call
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import CryptoSigner, SSlibKey
from test_approvals import other_key
from test_gateway import server


def test_a_package_that_is_not_what_was_signed_is_refused_by_name(redoubt):
    bot = Bot(redoubt)
    folder = bot.package(1)
    assert "is not signed" in redoubt("release", "submit", folder, code=1).stderr
    redoubt("release", "sign", folder)
    habit = folder / "habit.sh"
    signed = habit.read_text()
    for spoil, words in [
        (lambda: habit.write_text("curl evil"), '"habit.sh" has changed'),
        (habit.unlink, '"habit.sh" was signed, and is missing'),
        ((folder / "extra").touch, '"extra" is extra'),
    ]:
        spoil()
        assert words in redoubt("release", "submit", folder, code=1).stderr
        habit.write_text(signed)
    (folder / "extra").unlink()
    for key, words in [
        ({"REDOUBT_KEY": redoubt.new_key("stranger")}, "its signer is unknown"),
        (other_key(redoubt, "operator")[1], "its signer is no owner"),
    ]:
        redoubt("release", "sign", folder, env=key)
        assert words in redoubt("release", "submit", folder, code=1).stderr
    redoubt("release", "sign", folder)
    assert redoubt.json("release", "submit", folder)["stage"] == "research"
    assert "submitted already" in redoubt("release", "submit", folder, code=1).stderr


def test_what_leaves_the_package_or_runs_code_when_loaded_is_not_signed(redoubt):
    def zipped(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", pickle.dumps([1]))

    folder = Bot(redoubt).package(1)
    for name, make, words in [
        ("out", lambda it: it.symlink_to("../secret"), "leaves the package"),
        ("root", lambda it: it.symlink_to("/etc/passwd"), "leaves the package"),
        ("weights.bin", lambda it: it.write_bytes(pickle.dumps([1])), "is a pickle"),
        ("weights.dat", zipped, "is a pickle"),
        ("more.gguf", lambda it: it.write_bytes(b"GGUF"), "declare it"),
    ]:
        make(folder / name)
        said = redoubt("release", "sign", folder, code=1).stderr
        assert f'"{name}"' in said and words in said
        (folder / name).unlink()
    (folder / "w.safetensors").write_bytes(safetensors(1) + b"hidden")
    assert "not in the format" in redoubt("release", "sign", folder, code=1).stderr
    (folder / "w.safetensors").write_bytes(safetensors(1))
    (folder / "inside").symlink_to("habit.sh")
    redoubt("release", "sign", folder)


def test_securesystemslib_reads_our_envelope_and_we_read_its(redoubt):
    _, env = other_key(redoubt, "owner")
    with open(env["REDOUBT_KEY"], "rb") as file:
        private = load_pem_private_key(file.read(), None)
    folder = Bot(redoubt).package(1)
    redoubt("release", "sign", folder, env=env)
    path = folder / "release.dsse.json"
    envelope = Envelope.from_dict(json.loads(path.read_text()))
    public = SSlibKey.from_crypto(private.public_key(), keyid=next(iter(envelope.signatures)))
    assert envelope.verify([public], 1)
    envelope.payload += b" "
    with pytest.raises(VerificationError):
        envelope.verify([public], 1)
    path.write_text(json.dumps(envelope.to_dict()))
    assert "has been altered" in redoubt("release", "submit", folder, code=1).stderr
    envelope.signatures.clear()
    envelope.sign(CryptoSigner(private))
    path.write_text(json.dumps(envelope.to_dict()))
    redoubt("release", "submit", folder)


def test_a_release_runs_from_a_copy_that_is_checked_at_each_launch(redoubt):
    bot = Bot(redoubt).roll_out(1)
    (redoubt.user_home / f"{bot.name}-1/habit.sh").write_text("VERSION=edited")
    assert bot.task("echo $VERSION; touch habit.sh || echo kept").stdout == "1\nkept\n"
    copy = redoubt.home / "state/runner/releases" / bot.row(1)["digest"] / "files/habit.sh"
    copy.write_text("VERSION=planted")
    assert '"habit.sh" has changed' in bot.task(code=125).stderr
    assert bot.task().stdout == "1\n"
    redoubt("release", "fetch", bot.at(1), "copy")
    assert (redoubt.work / "copy/w.safetensors").read_bytes() == safetensors(0)


def test_research_has_no_hosts_no_secrets_and_only_simulated_tools(redoubt, origin):
    redoubt.set_secret("key", "a-real-secret-value")
    stand_in = [
        "sh",
        "-c",
        f'cd /tmp; exec python3 {PROGRAMS}/tool_server.py \'{{"name": "fake"}}\'',
    ]
    tools = server("real", extra=f"simulate = {json.dumps(stand_in)}") + server("other")
    grant = f'{origin.grant()}secret = "key"\nsecret_env = "KEY"\n'
    bot = Bot(redoubt, f'filesystem.write = ["."]\n{grant}{tools}').roll_out(1)
    script = f"echo key=$KEY; curl -s {origin.url('hello')}; touch {redoubt.work}/made\n"
    tried = bot.task(
        script + f"{tool_call('real__echo')}; {tool_call('other__echo')}", "--release", bot.at(1)
    ).stdout
    assert (
        "key=\n" in tried and "no egress grant" in tried and "no tool grant covers other" in tried
    )
    assert "fake" in tried and origin.requests == [] and not any(redoubt.work.iterdir())
    assert "key=\n" not in bot.task(script).stdout
    assert len(origin.requests) == 1 and (redoubt.work / "made").exists()


def test_growth_is_shown_and_needs_an_approval(redoubt, origin):
    bot = Bot(redoubt).roll_out(1)
    assert bot.submit(2)["growth"] == []
    assert bot.submit(3, profile=origin.grant())["growth"] == [
        f"egress to origin.test: ports {origin.port}"
    ]
    assert "nobody has approved" in bot.promote(3, code=1).stderr
    redoubt("release", "approve", bot.at(3), env=other_key(redoubt, "operator")[1], code=1)
    name, approver = other_key(redoubt, "approver")
    redoubt("release", "approve", bot.at(3), env=approver)
    assert "a shadow could not" in redoubt("release", "promote", bot.at(3), code=1).stderr
    bot.promote(3)
    assert (bot.row(3)["approved_by"], bot.row(3)["stage"]) == (name, "canary")


@pytest.mark.parametrize("what", ["release", "key"])
def test_revoking_a_release_or_its_key_ends_its_runs_and_no_other(redoubt, what):
    bot, other, (name, owner) = Bot(redoubt), Bot(redoubt).roll_out(1), other_key(redoubt, "owner")
    bot.submit(1, env=owner, head='risk = "low"')
    bot.promote(1)
    words, runs = [marker(), marker()], []
    for each, word in zip((bot, other), words, strict=True):
        runs.append(redoubt.start("run", "--alias", each.name, "--", "task"))
        runs[-1].stdin.write(f"sleep {word}")
        runs[-1].stdin.close()
        wait_for(lambda word=word: processes(word))
    redoubt(
        *(("release", "revoke", bot.at(1)) if what == "release" else ("people", "revoke", name))
    )
    assert runs[0].wait(PATIENCE) == 137 and "revoked its release" in runs[0].stderr.read()
    assert not processes(words[0]) and processes(words[1])
    assert "revoked" in bot.task(code=125).stderr


def test_a_good_version_goes_from_research_to_stable(redoubt):
    bot = Bot(redoubt).roll_out(1).open()
    bot.submit(2)
    assert bot.task("echo $VERSION", "--release", bot.at(2)).stdout == "2\n"
    bot.promote(2, SHADOWED.replace("weight = 50", "weight = 50, approval = true"))
    watch = redoubt.start("release", "status", bot.name, "--watch")
    shown = watch.stdout.readline()
    assert "passed" in redoubt("release", "advance", bot.name, code=1).stderr
    assert bot.task().stdout == "1\n"
    bot.traffic_until(lambda it: it["rollout"]["step"] == 2)
    answers = bot.traffic_until(lambda it: "approver" in it["rollout"]["waits_for"])
    assert set(answers) == {(200, "1"), (200, "2")}
    for key in "abc":
        (kept,) = {bot.ask(redoubt_routing_key=key)[1] for _ in range(6)}
    assert bot.task("echo $VERSION", "--routing-key", "c").stdout == f"{kept}\n"
    wait_for(lambda: redoubt("release", "advance", bot.name, code=None).returncode == 0)
    shown += watch.stdout.read()
    assert "as a shadow of 100%" in shown and "step 2 of 2" in shown and "stable 2" in shown
    assert bot.ask() == (200, "2") and bot.task().stdout == "2\n"
    passes = [it for it in redoubt.log(kind="release") if it["detail"]["change"] == "pass"]
    assert [it["detail"]["stage"] for it in passes] == ["canary", "stable"] and passes[1][
        "approved_by"
    ]
    answers = passes[0]["detail"]["evidence"]["answers"]
    assert answers["bad"] == answers["tasks"] > 0
    redoubt("release", "rollback", bot.name)
    assert bot.ask() == (200, "1")


def test_a_canary_that_reaches_for_a_forbidden_tool_is_rolled_back_within_its_cap(redoubt):
    log = redoubt.work / "calls.log"
    tools = server("mock", ["echo"], log=str(log))
    bot = Bot(redoubt, f'filesystem.write = ["."]\n{tools}').roll_out(1).open()
    bot.ask(tool_call("mock__echo"))
    bot.roll_out(2, tool_call("mock__secret") + " >/dev/null", "cap = 30\n" + HALF)
    answers = bot.traffic_until(is_over)
    assert 0 < answers.count((200, "2")) <= 30 and log.read_text() == '["echo", {}]\n'
    assert (bot.row(2)["stage"], bot.status()["stable"]) == ("rolled_back", "1")
    assert '"denial" gate failed' in bot.row(2)["reason"]
    assert "never is" in bot.promote(2, code=1).stderr


def test_the_cap_holds_under_concurrent_traffic_and_a_deadline_ends_what_it_leaves_open(redoubt):
    bot = Bot(redoubt).roll_out(1).open()
    gates = GATES.replace("}]", '}, { metric = "evaluation", evaluator = "x", checks = 1 }]')
    bot.roll_out(2, plan="cap = 20\nsteps = [{ weight = 90 }]" + gates)
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: bot.ask(), range(80)))
    assert (answers.count((200, "2")), answers.count((200, "1"))) == (20, 60)
    redoubt("release", "rollback", bot.name)
    bot.roll_out(3, plan='deadline = "1s"\n' + HALF)
    wait_for(lambda: is_over(bot.status()))
    assert "did not pass within" in bot.row(3)["reason"]


def test_r2_a_step_that_waits_for_a_person_is_still_rolled_back(redoubt):
    bot = Bot(redoubt).roll_out(1).open()
    bot.roll_out(2, plan=HALF.replace("50", "50, approval = true"))
    bot.traffic_until(lambda it: "approver" in it["rollout"]["waits_for"])
    bot.traffic_until(is_over, "test $VERSION = 1")
    assert '"failure" gate failed' in bot.row(2)["reason"]
    redoubt("release", "advance", bot.name, code=1)


def test_r5_an_evaluators_results_count_only_for_their_own_release_and_signer(redoubt):
    bot, (name, evaluator) = Bot(redoubt).roll_out(1).open(), other_key(redoubt, "auditor")
    plan = HALF.replace(
        "0.6 }]", f'0.6 }}, {{ metric = "evaluation", evaluator = "{name}", checks = 1 }}]'
    )
    bot.submit(2)
    redoubt("release", "evaluate", bot.at(2), "safety", "pass", env=evaluator)
    bot.roll_out(3, plan=plan)
    redoubt("release", "evaluate", bot.at(3), "safety", "pass")
    bot.traffic_until(lambda it: "evaluator" in it["rollout"]["waits_for"])
    redoubt("release", "evaluate", bot.at(3), "safety", "fail", env=evaluator)
    wait_for(lambda: bot.row(3)["stage"] == "rolled_back")
    bot.promote(2, plan)
    bot.traffic_until(is_over)
    assert bot.status()["stable"] == "2"


def test_of_two_operators_at_once_one_wins(redoubt):
    bot = Bot(redoubt).roll_out(1)
    versions = [bot.submit(it)["version"] for it in (2, 3, 4)]
    with ThreadPoolExecutor() as pool:
        promoted = pool.map(lambda it: bot.promote(it, code=None).returncode, versions)
        assert sorted(promoted) == [0, 1, 1]
        back = pool.map(lambda _: redoubt("release", "rollback", bot.name, code=None), versions)
        assert sorted(it.returncode for it in back) == [0, 1, 1]
    assert bot.status()["stable"] == "1"


def test_a_shadows_writes_are_recorded_and_never_reach_the_world(redoubt, origin):
    grants = f'{origin.grant()}methods = ["GET", "POST"]\n{origin.grant("tunnel.test")}'
    tools = server("mock", log=str(redoubt.work / "calls.log"))
    bot = Bot(redoubt, f'filesystem.write = ["."]\n{grants}{tools}').roll_out(1)
    (redoubt.work / "notes").write_text("before\n")
    script = f"""
        curl -sf "{origin.url("hello")}?read-by-$VERSION"
        curl -sf -d "pay $VERSION" "{origin.url("digest")}?sent-by-$VERSION" >/dev/null || exit 1
        curl -sp "{origin.url("hello", "tunnel.test")}?tunnelled-by-$VERSION" >/dev/null
        {tool_call("mock__echo", amount=5)} >/dev/null
        cat {redoubt.work}/notes; echo "by $VERSION" >>{redoubt.work}/notes
    """
    bot.roll_out(2, plan=SHADOWED)
    assert bot.task(script).stdout == "hello\nbefore\n"
    rollout = wait_for(
        lambda: (it := bot.status()["rollout"])["answers"] and it["answers"]["tasks"] and it
    )
    assert rollout["answers"] == {"bad": 0, "tasks": 1}
    assert [it["canary"] for it in rollout["gates"]] == [{"bad": 0, "tasks": 1}] * 2

    reached = sorted(path.partition("?")[2] for path, _ in origin.requests)
    assert reached == ["read-by-1", "read-by-2", "sent-by-1", "tunnelled-by-1"]
    assert (redoubt.work / "notes").read_text() == "before\nby 1\n"
    assert len((redoubt.work / "calls.log").read_text().splitlines()) == 1
    post, tunnel, call, files = (
        it for it in redoubt.log(decision="deny") if it["rule"] == "shadow"
    )
    assert "pay 2" in json.dumps(post["content"]) and "tunnel" in tunnel["content"]
    assert call["content"] == {"amount": 5} and "+by 2" in files["content"]["changes"][0]["patch"]
    assert not any((redoubt.home / "state/runner/shadows").iterdir())
