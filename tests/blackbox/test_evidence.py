"""Parts of the ledger, erasure, and outside witnesses."""

import base64
import functools
import hashlib
import json
import os
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest
from harness import BINARY, IMAGE, PROGRAMS, TARGET, docker, require_docker, wait_for
from rpc import Key
from test_approvals import other_key


@pytest.fixture
def witness(unstarted):
    """Another team's, with a home of its own, which the deployment asks to cosign."""
    unstarted("up")
    key = unstarted("audit", "key").stdout.strip()
    words = ["--json", "serve", "witness", "--name=witness.test", f"--log={key}"]
    theirs = {"REDOUBT_HOME": str(unstarted.user_home / "theirs")}
    served = unstarted.start(*words, "--listen=127.0.0.1:0", env=theirs)
    witness = json.loads(served.stdout.readline())
    unstarted.configure(f'witnesses = [{{ url = "{witness["url"]}", key = "{witness["key"]}" }}]')
    unstarted.kill("ledger")
    unstarted("up")
    return witness | {"ledger": key}


def lines_of(path):
    return [json.loads(it) for it in path.read_text().splitlines()]


def test_a_runs_bundle_verifies_with_no_network_and_with_no_code_of_ours(
    unstarted, witness, origin
):
    user, bundle = unstarted, unstarted.work / "run.jsonl"
    user.run(["true"], scope="other")
    user.run(["curl", "-s", origin.url("hello")], profile=origin.grant())
    user.run(["true"], scope="other")
    run = user.log(kind="run")[0]["run"]
    assert user.json("audit", "export", "--run", run, "-o", bundle)["records"] == 5
    bundle.chmod(0o644)

    go = {
        "GO111MODULE": "off",
        "GOPATH": "/usr/share/gocode",
        "GOCACHE": str(TARGET / "test-tools/go"),
    }
    stranger = ["go", "run", PROGRAMS / "stranger.go", bundle, witness["ledger"], witness["key"]]
    assert subprocess.check_output(stranger, env=os.environ | go) == b"5 records, 1 cosignature\n"

    require_docker()
    mounts = [f"--volume={BINARY}:/redoubt:ro", f"--volume={bundle}:/run.jsonl:ro"]
    trust = ["--key", witness["ledger"], "--witness", witness["key"]]
    check = ["/redoubt", "--json", "audit", "verify", "--bundle=/run.jsonl", *trust]
    verified = json.loads(
        docker("run", "--rm", "--network=none", "--user=65534", *mounts, IMAGE, *check)
    )
    assert (verified["records"], verified["selection"]["run"]) == (5, run)
    assert [it["covers_all"] for it in verified["witnessed"]] == [True]

    lines = lines_of(bundle)
    lines[2]["leaf"] = lines[3]["leaf"]
    bundle.write_text("".join(json.dumps(it) + "\n" for it in lines))
    assert subprocess.run(stranger, env=os.environ | go, capture_output=True).returncode == 1


def test_a_cut_or_altered_part_is_refused_with_the_position(redoubt):
    earlier, bundle = redoubt.work / "earlier", redoubt.work / "part.jsonl"
    redoubt.run(["true"])
    earlier.write_text(redoubt("audit", "checkpoint").stdout)
    redoubt.run(["true"])
    _, auditor = other_key(redoubt, "auditor")
    redoubt("audit", "export", "--since=1h", "--checkpoint", earlier, "-o", bundle, env=auditor)
    verify = ["audit", "verify", "--bundle", bundle]
    assert "only the ledger's signed word" in redoubt(*verify, "--checkpoint", earlier).stdout
    header, *records, seal = lines_of(bundle)
    indexes = [it["index"] for it in records]
    assert indexes == [it["index"] for it in redoubt.log()]

    def verdict(*lines):
        bundle.write_text("".join(json.dumps(it) + "\n" for it in lines))
        found = redoubt.json(*verify, code=1)
        return range(found["first_bad_index"], found["last_suspect_index"] + 1)

    def changed(place, **fields):
        return header, *records[:place], records[place] | fields, *records[place + 1 :], seal

    forged = base64.b64encode(
        base64.b64decode(records[1]["leaf"]).replace(b"allow", b"deny")
    ).decode()
    assert list(verdict(*changed(1, leaf=forged))) == [indexes[1]]
    assert list(verdict(*changed(0, content=None))) == [indexes[0]]
    assert indexes[2] in verdict(header, *records[:2], *records[3:], seal)
    assert list(verdict(header, *records[:4])) == [indexes[3] + 1]
    assert indexes[0] in verdict(*changed(0, content=None, erased_by=99))
    renumbered = [it | {"place": place} for place, it in enumerate(records[1:])]
    assert indexes[0] in verdict(header, *renumbered, seal)


def test_erasure_is_recorded_and_leaves_every_proof_valid(own):
    own.run(["echo", "forget-me"])
    own.run(["echo", "keep-me"], scope="other")
    before, part, whole = (own.work / it for it in ("before", "part", "whole"))
    before.write_text(own("audit", "checkpoint").stdout)
    erase = ["audit", "erase", "--scope", own.scope, "--reason=asked for"]
    own(*erase, env=other_key(own, "operator", "auditor")[1], code=1)
    assert own.json(*erase, "--dry-run")["erased"] == 1 and "forget-me" in json.dumps(own.log())
    assert [own.json(*erase)["erased"] for _ in range(2)] == [1, 0]
    stored = own.sql("SELECT encode(body, 'escape') FROM ledger.contents").stdout
    assert "forget-me" not in stored and "keep-me" in stored
    (erasure,), (run,) = own.log(kind="erasure"), own.log(kind="run")
    assert (erasure["detail"]["indexes"], run["erased_by"]) == ([run["index"]], erasure["index"])
    own("audit", "export", "-o", whole)
    own("audit", "export", "--scope", own.scope, "--checkpoint", before, "-o", part)
    for source in ([], ["--bundle", whole], ["--bundle", part]):
        assert own.json("audit", "verify", "--checkpoint", before, *source)["erased"] == 1

    # An administrator passes a removal off as part of that erasure, or of one to come.
    (kept,) = (it["index"] for it in own.log(scope="other", kind="run"))
    own.sql("CREATE TABLE saved AS TABLE ledger.contents")
    for record in (erasure["index"], 10**9):
        own.sql(f"SELECT ledger.erase('{{{kept}}}', {record})")
        assert own.json("audit", "verify", code=1)["first_bad_index"] == kept
        own.tamper(
            f"DELETE FROM ledger.erasures WHERE index = {kept}; "
            f"INSERT INTO ledger.contents SELECT * FROM saved WHERE index = {kept}"
        )

    own.configure('retain_content = "1s"')
    own.kill("ledger")
    own("up")
    wait_for(lambda: own.log(scope="other", kind="run")[0]["erased_by"])
    assert own.log(scope="/", kind="erasure")[-1]["rule"] == "retain_content"


def test_an_administrator_who_rewrites_history_with_the_ledgers_key_is_caught_by_the_witness(
    unstarted, witness
):
    user, asked = unstarted, f"{witness['key']}@{witness['url']}"
    user.run(["true"])
    early = json.loads(user("audit", "export").stdout.splitlines()[0])["cosigned"]
    user("down")
    subprocess.run(["cp", "-a", user.home, user.user_home / "before"], check=True)
    user.run(["echo", "incriminating"])
    assert user.json("audit", "verify", "--witness", witness["key"])["witnessed"][0]["covers_all"]

    # Everything goes back, the checkpoints that it kept too, and it signs another history.
    user("down")
    shutil.rmtree(user.home)
    (user.user_home / "before").rename(user.home)
    for _ in range(3):
        user.run(["echo", "innocent"])
    wait_for(
        lambda: [
            it for it in user.log(scope="/", kind="witness") if it["detail"]["state"] == "disagrees"
        ]
    )
    assert "incriminating" not in json.dumps(user.log()) and user.json("audit", "verify")["ok"]
    caught = user.json("audit", "verify", "--witness", asked, code=1)
    assert "history was rewritten" in caught["reason"] and "witness.test" in caught["reason"]
    user("audit", "export", "-o", "bundle")
    user("audit", "verify", "--bundle=bundle", "--witness", asked, code=1)
    # Nor does a cosignature from before the two histories part vouch for the second.
    header, *rest = (user.work / "bundle").read_text().splitlines()
    header = json.dumps(json.loads(header) | {"cosigned": early})
    (user.work / "bundle").write_text("\n".join([header, *rest]))
    said = user("audit", "verify", "--bundle=bundle", "--witness", witness["key"], code=2).stderr
    assert "cosigned only" in said


def add_checkpoint(witness, body):
    try:
        return urllib.request.urlopen(f"{witness['url']}/add-checkpoint", body.encode())
    except urllib.error.HTTPError as refusal:
        return refusal


def test_c24_the_witness_cosigns_an_empty_log_only_with_the_empty_trees_root(redoubt):
    key = redoubt("audit", "key").stdout.strip()
    words = ["--json", "serve", "witness", "--name=witness.test", f"--log={key}"]
    theirs = {"REDOUBT_HOME": str(redoubt.user_home / "theirs")}
    served = redoubt.start(*words, "--listen=127.0.0.1:0", env=theirs)
    witness, (origin, key_id, _) = json.loads(served.stdout.readline()), key.split("+", 2)
    signer = Key(redoubt.home, "keys/ledger/signing.key").private

    def add(root):
        text = f"{origin}\n0\n{base64.b64encode(root).decode()}\n"
        signature = base64.b64encode(bytes.fromhex(key_id) + signer.sign(text.encode())).decode()
        return add_checkpoint(witness, f"old 0\n\n{text}\n— {origin} {signature}\n")

    for _ in range(2):
        for root in (hashlib.sha256(b"something").digest(), bytes(32)):
            assert add(root).status == 422
        assert add(hashlib.sha256().digest()).read().decode().startswith("— witness.test ")


def test_the_witness_answers_as_the_protocol_says(unstarted, witness):
    add = functools.partial(add_checkpoint, witness)
    unstarted.run(["true"])
    wait_for(lambda: unstarted.log(scope="/", kind="witness"))
    latest = unstarted.json("audit", "verify", "--witness", witness["key"])
    note, size = latest["checkpoint"], latest["records"]
    stale = add(f"old 0\n\n{note}")
    assert (stale.status, stale.read(), stale.headers["content-type"]) == (
        409,
        b"%d\n" % size,
        "text/x.tlog.size",
    )
    assert add(f"old {size}\n\n{note}").read().decode().startswith("— witness.test ")
    for status, body in [
        (400, "nonsense"),
        (400, f"old 0{size}\n\n{note}"),
        (400, f"old {size + 1}\n\n{note}"),
        (403, f"old {size}\n\n" + note.replace(f"\n{size}\n", f"\n{size + 1}\n")),
        (404, f"old 0\n\nanother{note}"),
        (422, f"old {size}\n{'A' * 43}=\n\n{note}"),
    ]:
        assert add(body).status == status, body
