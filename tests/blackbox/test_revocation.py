"""What rests on a person's key ends when that is revoked."""

import json
import secrets
import subprocess

import pytest
from cluster import Cluster
from harness import PATIENCE, marker, processes, wait_for
from test_review import apply
from test_token import curl

LOW = 'risk = "low"'


class Person:
    """Has a key of their own in `user`'s scope, and shares all else with `user`."""

    def __init__(self, user, is_listed=True, roles="operator,owner"):
        self.user, self.name, self.sleepers = user, f"person-{secrets.token_hex(4)}", {}
        if is_listed:
            self.env = {"REDOUBT_KEY": user.new_key(self.name, roles.split(","), [user.scope])}
        else:
            self.add(roles)

    def start(self, *flags, **options):
        sleeper = marker()
        run = self.user.detach(["sleep", sleeper], *flags, env=self.env, **options)
        self.sleepers[run] = sleeper
        wait_for(lambda: processes(sleeper))
        return run

    def signed(self, text=""):
        path = self.user.profile(f'scope = "{self.user.scope}"\n{text}')
        self.user("policy", "sign", path, env=self.env)
        return "--profile", path.with_suffix(".signed.json")

    def issue(self, origin, signer=None):
        profile = (signer or self).signed(origin.grant())
        return self.user.json("token", "issue", *profile, env=self.env)

    def assert_ended(self, *runs):
        for run in runs:
            wait_for(lambda it=run: not processes(self.sleepers[it]), f"{run} to end")
            ending = self.user.json("wait", run, code=137)
            assert ending["cause"] == "revoked", ending

    def mark_revoked(self):
        path, name = self.user.home / "trust/people.toml", f'name = "{self.name}"\n'
        path.with_name("next").write_text(path.read_text().replace(name, name + "revoked = true\n"))
        path.with_name("next").replace(path)

    def add(self, roles="operator,owner"):
        self.env = {"REDOUBT_KEY": self.user.new_key(f"{self.name}-added")}
        public = ["openssl", "pkey", "-in", self.env["REDOUBT_KEY"], "-pubout"]
        (path := self.user.user_home / "added.pub").write_bytes(subprocess.check_output(public))
        terms = [f"--role={roles}", "--scope", self.user.scope]
        self.user("people", "add", self.name, path, *terms)


def works(user, token, origin):
    return curl(user, token, origin.url("hello")).communicate(timeout=PATIENCE)[0] == "hello\n"


def test_c10_revoking_a_person_ends_and_lists_their_runs_and_those_that_they_signed_for(redoubt):
    leaver, stayer = Person(redoubt), Person(redoubt)
    paused, others_paused = (
        it.start(profile=LOW, scope=f"{redoubt.scope}/paused") for it in (leaver, stayer)
    )
    redoubt("thaw", redoubt.freeze(f"{redoubt.scope}/paused")["id"])
    launched = [leaver.start(), leaver.start(profile=LOW), leaver.start(*stayer.signed())]
    signed, others = stayer.start(*leaver.signed()), stayer.start()
    redoubt.run(["true"], env=leaver.env)
    assert redoubt.state_of(paused) == "paused"

    revoked = redoubt.json("people", "revoke", leaver.name)
    leaver.assert_ended(paused, *launched)
    stayer.assert_ended(signed)
    assert sorted(revoked["ended"]) == sorted([paused, *launched, signed])
    redoubt("resume", others_paused)
    assert [redoubt.state_of(it) for it in (others, others_paused)] == ["running"] * 2
    said = redoubt("people", "revoke", stayer.name).stdout
    assert others in said and others_paused in said and signed not in said


def test_c10_revoking_a_person_ends_and_lists_their_tokens(redoubt, origin):
    leaver, stayer = Person(redoubt), Person(redoubt)
    before_rotation = leaver.issue(origin)
    redoubt("people", "rotate", env=leaver.env)
    streaming, unshown = leaver.issue(origin), leaver.issue(origin)
    signed, others = stayer.issue(origin, signer=leaver), stayer.issue(origin)
    stream = curl(redoubt, streaming, origin.url("forever"))
    assert stream.stdout.readline() == "tick\n"

    revoked = redoubt.json("people", "revoke", leaver.name)
    tokens = [streaming, unshown, before_rotation, signed]
    wait_for(lambda: not works(redoubt, streaming, origin), "the token to end")
    assert [works(redoubt, it, origin) for it in (*tokens, others)] == [False] * 4 + [True]
    assert stream.wait(PATIENCE) != 0
    assert sorted(revoked["ended"]) == sorted(it["run"] for it in tokens), revoked


def test_c10_a_rotation_or_the_loss_of_an_emergency_key_ends_nothing_but_a_revocation_does(
    redoubt, origin
):
    person = Person(redoubt, is_listed=False)
    redoubt.new_key(person.name, scopes=[redoubt.scope])
    run, token = person.start(), person.issue(origin)
    (emergency,) = (
        row["id"]
        for row in redoubt.rows("people", "list")
        if row["name"] == person.name and row["roles"] == ["emergency"]
    )
    redoubt("people", "rotate", env=person.env)
    lost = redoubt.json("people", "revoke", emergency)
    assert redoubt.state_of(run) == "running" and works(redoubt, token, origin)

    revoked = redoubt.json("people", "revoke", person.name)
    person.assert_ended(run)
    assert (lost["ended"], sorted(revoked["ended"])) == ([], sorted([run, token["run"]]))


@pytest.mark.parametrize("by", ["order", "file"])
def test_c10_a_name_that_is_added_again_starts_anew_and_its_old_tokens_stay_dead(own, origin, by):
    person = Person(own)
    shown, unshown = person.issue(origin), person.issue(origin)
    assert works(own, shown, origin)
    own("people", "revoke", person.name) if by == "order" else person.mark_revoked()
    wait_for(lambda: not works(own, shown, origin), "the token to end")
    person.add()
    fetch = ["curl", "-s", origin.url("hello")]
    wait_for(
        lambda: (
            own.run(fetch, profile=origin.grant(), env=person.env, code=None).stdout == "hello\n"
        )
    )
    tokens = [shown, unshown, person.issue(origin)]
    assert [works(own, it, origin) for it in tokens] == [False, False, True]
    own("down")
    own("up")
    assert [works(own, it, origin) for it in tokens] == [False, False, True]
    assert own.json("people", "revoke", person.name)["ended"] == [tokens[-1]["run"]]
    assert not works(own, tokens[-1], origin)


def test_c10_a_revocation_ends_runs_and_tokens_with_postgres_down(own, origin):
    leaver, stayer = Person(own), Person(own)
    run, others = leaver.start(), stayer.start()
    streaming, unshown = leaver.issue(origin), leaver.issue(origin)
    stream = curl(own, streaming, origin.url("forever"))
    assert stream.stdout.readline() == "tick\n"
    own.kill("postgres")

    revoked = own.json("people", "revoke", leaver.name)
    leaver.assert_ended(run)
    assert stream.wait(PATIENCE) != 0 and own.state_of(others) == "running"
    assert sorted(revoked["ended"]) == sorted([run, streaming["run"]])
    # Only `release` knows of the other token, so the list must not pass for whole.
    assert "release" in json.dumps(revoked["silent"])
    own("up")
    assert works(own, stayer.issue(origin), origin)
    assert not works(own, streaming, origin) and not works(own, unshown, origin)


def test_c10_marking_a_key_as_revoked_in_the_trust_file_ends_its_runs_and_tokens(own, origin):
    leaver, stayer = Person(own), Person(own)
    launched, signed, others = (
        leaver.start(profile=LOW),
        stayer.start(*leaver.signed()),
        stayer.start(),
    )
    streaming, unshown = leaver.issue(origin), leaver.issue(origin)
    stream = curl(own, streaming, origin.url("forever"))
    assert stream.stdout.readline() == "tick\n"
    leaver.mark_revoked()
    leaver.assert_ended(launched)
    stayer.assert_ended(signed)
    assert stream.wait(PATIENCE) != 0 and not works(own, unshown, origin)
    assert own.state_of(others) == "running" and works(own, stayer.issue(origin), origin)


@pytest.mark.parametrize("by", ["order", "file"])
def test_c10_another_operator_can_apply_what_a_revoked_persons_run_left(own, by):
    leaver = Person(own)
    script = "echo draft >notes.txt; echo $REDOUBT_RUN; sleep 600"
    agent = own.attach(script, "--review", env=leaver.env)
    own("people", "revoke", leaver.name) if by == "order" else leaver.mark_revoked()
    wait_for(lambda: agent.poll() is not None, "the run to end")
    assert agent.returncode == 137 and "revoked the key" in agent.stderr.read()
    own("diff", agent.first_line, "--apply", env=leaver.env, code=1)
    assert not (own.work / "notes.txt").exists()
    apply(own, agent.first_line)
    assert (own.work / "notes.txt").read_text() == "draft\n"


@pytest.mark.parametrize("command", [["audit", "log"], ["logs"]], ids=["ledger", "output"])
def test_c10_what_a_person_is_following_ends_with_their_key(redoubt, origin, command):
    leaver = Person(redoubt, roles="operator,auditor")
    step = f"echo $it; curl -s -o /dev/null http://$it.test:{origin.port}"
    script = f"for it in early late; do until [ -e $it ]; do sleep .05; done; {step}; done"
    run = redoubt.detach(script)
    words = [*command, "--follow", *([run] if command == ["logs"] else ["--run", run])]
    leavers, stayers = (redoubt.start(*words, env=it) for it in (leaver.env, {}))
    (redoubt.work / "early").touch()
    assert any("early" in line for line in leavers.stdout)
    redoubt("people", "revoke", leaver.name)
    (redoubt.work / "late").touch()
    assert any("late" in line for line in stayers.stdout)
    wait_for(lambda: leavers.poll() is not None, "the revoked person's command to end")
    assert "late" not in leavers.stdout.read() and "is revoked" in leavers.stderr.read()


def test_c10_a_service_that_cannot_hear_of_a_revocation_serves_only_an_owner_of_everything(
    folder, dns
):
    with Cluster(folder, dns) as cluster:
        user = cluster.user
        leaver = Person(user, is_listed=False, roles="operator,owner,auditor")
        stayer, run = Person(user, is_listed=False), user.detach("echo private; sleep 600")
        secret = ["secret", "set", "key", "--scope", user.scope, "--host", "origin.test"]
        reads = [["audit", "log"], ["logs", run], ["secret", "list"]]

        def attempt(words, env):
            return user(*words, env=env, input="a-new-value\n", code=None)

        for words in (*reads, secret):
            wait_for(lambda it=words: attempt(it, leaver.env).returncode == 0)
        cluster.cut("freeze")
        wait_for(lambda: user.state_of(run) != "running", "the leases to run out")
        for words in (*reads, secret):
            wait_for(lambda it=words: "cannot reach freeze" in attempt(it, leaver.env).stderr)
        assert [attempt(words, {}).returncode for words in reads] == [0] * len(reads)
        assert "cannot reach freeze" in attempt(secret, {}).stderr
        assert "nothing is revoked" in attempt(["people", "revoke", leaver.name], {}).stderr
        user("stop", run, env=stayer.env)
        user("wait", run, env=stayer.env, code=137)
        wait_for(lambda: "lease" in [it["rule"] for it in user.log(scope="/", kind="rpc")])
        cluster.heal()
        assert "private" in attempt(["logs", run], leaver.env).stdout


def test_a_rotation_ends_what_the_old_key_follows_and_spares_a_wait(redoubt):
    person = Person(redoubt)
    run = redoubt.detach("echo early; until [ -e end ]; do sleep .05; done; echo late; exit 7")
    waiting = redoubt.start("wait", run, env=person.env)
    following = redoubt.start("logs", "--follow", run, env=person.env)
    assert following.stdout.readline() == "early\n"
    redoubt("people", "rotate", env=person.env)
    (redoubt.work / "end").touch()
    output, error = following.communicate(timeout=PATIENCE)
    assert output == "" and "give the command again" in error
    assert waiting.wait(PATIENCE) == 7


def test_a_revoked_person_is_named_in_refusals_and_is_told_how_to_enrol_again(own, folder):
    invitation, theirs = own("people", "invite").stdout, {"REDOUBT_HOME": str(folder / "theirs")}

    def join():
        key = own.json("enrol", input=invitation, env=theirs)["public_key"]
        own("people", "add", "leaver", key, "--role=owner", "--scope", own.scope)
        own("secret", "list", env=theirs)

    join()
    own("people", "revoke", "leaver")
    own("secret", "list", env=theirs, code=1)
    wait_for(lambda: "leaver" in [it["actor"] for it in own.log(scope="/", kind="rpc")])
    key = folder / "theirs/keys/user/user.key"
    assert f"remove {key}" in own("enrol", input=invitation, env=theirs, code=1).stderr
    key.unlink()
    join()
