"""Jobs that make releases, and the autonomy that a scope needs for them."""

import pytest
from conftest import deployment, visitor
from harness import PATIENCE, wait_for
from provider import Provider
from releases import HALF, Bot, is_over, safetensors, tool_call
from test_approvals import other_key
from test_gateway import server
from test_metering import post

TUNE = (
    "printf '\\%s' | dd of=$REDOUBT_CANDIDATE/w.safetensors bs=1 seek={} conv=notrunc status=none"
)
TUNE = TUNE.format(len(safetensors(0)) - 1)
EDIT = "echo VERSION=made >$REDOUBT_CANDIDATE/habit.sh"


@pytest.fixture(scope="module")
def hasty_home(dns, authority):
    settings = f'extra_ca = "{authority.root}"\nclean_period = "1ms"\nclean_tasks = 2'
    with deployment(dns, settings) as home:
        yield home


@pytest.fixture
def user(hasty_home, folder):
    with visitor(hasty_home, folder) as user:
        yield user


def rung(user):
    return user.json("autonomy", "status", user.scope)["rung"]


def climb(user, times=1):
    for _ in range(times):
        user.run(["true"])
        user.run(["true"])
        user("autonomy", "climb", user.scope)


def make(bot, version, script, *flags, verb="make", **options):
    words = ["candidate", verb, bot.at(version), *flags, "--", "sh", "-c", script]
    return bot.user(*words, **options)


def test_a_scope_climbs_one_rung_on_clean_evidence_and_a_freeze_takes_it_down_one(user):
    assert rung(user) == "route"
    assert "it has 0" in user("autonomy", "climb", user.scope, code=1).stderr
    user.run(["true"])
    user.run(["true"])
    user("autonomy", "climb", user.scope, env=other_key(user, "operator")[1], code=1)
    assert user.json("autonomy", "climb", user.scope)["rung"] == "tune"
    assert "a change of rung" in user("autonomy", "climb", user.scope, code=1).stderr
    climb(user, 2)
    assert (
        rung(user) == "ship"
        and user.json("autonomy", "status", user.scope + "/a")["rung"] == "route"
    )
    user.run(["true"])
    user("thaw", user.freeze("test", code=None)["id"])
    assert rung(user) == "edit"
    user.run(["true"])
    assert "since a freeze" in user("autonomy", "climb", user.scope, code=1).stderr
    user("autonomy", "lower", user.scope, "route")
    assert rung(user) == "route"


def test_the_period_is_a_week_unless_the_deployment_says_otherwise(redoubt):
    redoubt.run(["true"])
    assert "100 tasks over 7days" in redoubt("autonomy", "climb", redoubt.scope, code=1).stderr


def test_the_gate_refuses_an_unlisted_model_and_a_grant_above_the_rung(user, authority):
    with Provider(authority) as provider:
        both = f"{post(provider, model='small-1')}; {post(provider, model='huge')}"
        user.run(both, profile=provider.profile())
        user("autonomy", "models", user.scope, "small-*")
        assert '"huge" is not among them' in user.run(both, profile=provider.profile()).stdout
        assert [it["model"] for it in provider.asked()] == ["small-1", "huge", "small-1"]
    trainer = server("mock", terms='rung = "tune"')
    assert "needs the rung `tune`" in user.run(tool_call("mock__echo"), profile=trainer).stdout
    assert "above its rung" in user("autonomy", "climb", user.scope, code=1).stderr
    assert not (user.work / "calls.log").exists()
    climb(user)
    user.run(tool_call("mock__echo"), profile=trainer)
    assert (user.work / "calls.log").exists()


def test_a_candidate_enters_unsigned_with_its_lineage_and_within_its_rung(user, origin):
    bot = Bot(user).roll_out(1)
    assert "needs the rung `tune`" in make(bot, 2, TUNE % 7, code=125).stderr
    climb(user)
    said = make(bot, 2, EDIT, code=125).stderr
    assert '"habit.sh"' in said and "needs the rung `edit`" in said
    make(bot, 2, TUNE % 7 + "; exit 3", code=3)
    assert (
        "not in the format"
        in make(bot, 2, "echo x >>$REDOUBT_CANDIDATE/w.safetensors", code=125).stderr
    )
    for hostile, words in [
        ("mkfifo .git; sed -i s/profile.toml/.git/ release.toml", "no file"),
        ("truncate -s 1T big", "4 GiB"),
    ]:
        assert words in make(bot, 2, f"cd $REDOUBT_CANDIDATE; {hostile}", code=125).stderr
    reach = f"curl -s {origin.url('hello')}; "
    ran = make(bot, 2, reach + TUNE % 7, "--profile", user.profile(origin.grant()))
    assert "candidate sign" in ran.stderr and origin.requests == []
    row, job = bot.row(2), user.log(kind="run")[-1]
    assert (row["stage"], row["signed_by"], job["detail"]["stage"]) == (
        "candidate",
        None,
        "research",
    )
    assert (row["lineage"]["parent"], row["lineage"]["run"]) == (bot.row(1)["digest"], job["run"])

    weights = "tail -c 1 w.safetensors"
    assert "unsigned" in bot.task(weights, "--release", bot.at(2), code=125).stderr
    assert "unsigned" in bot.promote(2, code=1).stderr
    user("candidate", "sign", bot.at(2), env=other_key(user, "operator", "approver")[1], code=1)
    user("candidate", "sign", bot.at(2))
    assert bot.task(weights, "--release", bot.at(2)).stdout == "\7"
    bot.promote(2)


def test_holdout_data_is_open_only_to_evaluation(user):
    bot, holdout = Bot(user).roll_out(1), user.work / "holdout"
    holdout.mkdir()
    (holdout / "answers").write_text("42\n")
    climb(user)
    peek = f"cat {holdout}/answers; exit 1"
    assert make(bot, 2, peek, "--read", ".", code=1).stdout == "42\n"
    user("holdout", "add", user.scope, "holdout")
    (user.work / "link").symlink_to(holdout)
    assert make(bot, 2, peek, "--read", ".", code=1).stdout == user.run(peek, code=1).stdout == ""
    for grant in (holdout, holdout / "answers", "link"):
        assert "is holdout data" in make(bot, 2, peek, "--read", grant, code=125).stderr
    evaluation = peek, "--release", bot.at(1), "--holdout", holdout
    assert "auditor" in bot.task(*evaluation, env=other_key(user, "operator")[1], code=125).stderr
    assert bot.task(*evaluation, code=1).stdout == "42\n"


def test_a_round_waits_for_each_participant_and_a_freeze_pauses_it_and_its_jobs(user):
    bot = Bot(user).roll_out(1)
    climb(user, 2)
    (first, one), (second, two) = (other_key(user, "operator", "owner") for _ in range(2))
    add = "cat $REDOUBT_PARTS/*/w.safetensors | tr -dc '\\1\\2' | wc -c; " + TUNE % 3
    words = ["candidate", "round", bot.at(2), "--participant", first, "--participant", second]
    words += ["--", "sh", "-c", add]
    waiting = user.start(*words)
    assert "waiting for" in waiting.stderr.readline()
    assert "no participant" in make(bot, 2, "true", verb="join", code=125).stderr
    make(bot, 2, TUNE % 1, verb="join", env=one)
    assert "in already" in make(bot, 2, "true", verb="join", env=one, code=125).stderr
    assert f"waits for {second}" in make(bot, 2, "true", code=125).stderr
    slow = f"until [ -e {user.work}/go ]; do sleep 0.1; done; {TUNE % 2}"
    job = make(bot, 2, slow, "--read", ".", "--detach", verb="join", env=two).stdout.strip()

    order = user.freeze()["id"]
    assert user.state_of(job) == "paused" and waiting.wait(PATIENCE) == 125
    assert "paused the round" in waiting.stderr.read()
    user("thaw", order)
    (user.work / "go").touch()
    assert "paused the round" in make(bot, 2, "true", code=125).stderr
    user("resume", job)
    assert user(*words).stdout == "2\n"
    assert sorted(bot.row(2)["lineage"]["participants"]) == sorted([first, second])
    assert bot.status()["rounds"] == []


def test_a_round_halts_at_its_deadline_and_can_be_cancelled(user):
    bot = Bot(user).roll_out(1)
    climb(user, 2)
    (first, one), (second, _) = (other_key(user, "operator", "owner") for _ in range(2))
    flags = ["--participant", first, "--participant", second, "--deadline=1s"]
    assert "deadline has passed" in make(bot, 2, "true", *flags, verb="round", code=125).stderr
    late = make(bot, 2, TUNE % 1, verb="join", env=one, code=125)
    assert "deadline has passed" in late.stderr and len(bot.status()["rounds"]) == 1
    user("candidate", "cancel", bot.at(2))
    assert bot.status()["rounds"] == []
    make(bot, 2, TUNE % 1, verb="join", env=one, code=125)


def test_a_delegation_ships_what_did_not_grow_until_it_is_withdrawn(user, origin):
    bot, (name, owner) = Bot(user).roll_out(1).open(), other_key(user, "owner")
    delegate = ["autonomy", "delegate", user.scope, "--plan", user.profile(HALF)]
    assert "`ship`" in user(*delegate, env=owner, code=1).stderr
    climb(user, 3)
    make(bot, 2, EDIT)
    user(*delegate, env=owner)
    make(bot, 3, "cat >>$REDOUBT_CANDIDATE/profile.toml", input=origin.grant())
    assert bot.row(3)["growth"] and [bot.row(it)["stage"] for it in (2, 3)] == ["candidate"] * 2
    assert "being rolled out" in make(bot, 4, EDIT).stderr
    bot.traffic_until(is_over)
    assert bot.ask() == (200, "made") and bot.row(4)["signed_by"] == name

    make(bot, 5, TUNE % 5)
    user("autonomy", "delegate", user.scope, "--revoke")
    wait_for(lambda: bot.row(5)["stage"] == "rolled_back")
    make(bot, 6, TUNE % 6)
    assert bot.row(6)["stage"] == "candidate" and bot.ask() == (200, "made")
    user("people", "revoke", name)
    assert "revoked" in bot.task(code=125).stderr
