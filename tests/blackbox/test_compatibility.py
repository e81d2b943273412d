"""What earlier versions stored and offered, as `sample.py` kept it."""

import gzip
import json
import shutil

import pytest
import references
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from harness import REPOSITORY, wait_for
from sample import descriptors

SAMPLES = sorted((REPOSITORY / "tests/formats").glob("schema-*"))
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda it: it.name)


def wire(serialised):
    """All that a client which was generated from it depends on."""

    def of_enums(name, enums):
        return {(name, it.name, value.name, value.number) for it in enums for value in it.value}

    def of_messages(name, messages):
        for it in messages:
            own = f"{name}.{it.name}"
            for field in it.field:
                yield own, field.name, field.number, field.type, field.type_name, field.label
            yield from of_enums(own, it.enum_type)
            yield from of_messages(own, it.nested_type)

    for file in FileDescriptorSet.FromString(serialised).file:
        yield from of_enums(file.package, file.enum_type)
        yield from of_messages(file.package, file.message_type)
        for service in file.service:
            for it in service.method:
                streams = it.client_streaming, it.server_streaming
                yield file.package, service.name, it.name, it.input_type, it.output_type, *streams


def test_there_is_a_sample_of_the_newest_schema():
    newest = len(list((REPOSITORY / "migrations").glob("*.sql")))
    assert f"schema-{newest}" in [it.name for it in SAMPLES]


@each_sample
def test_every_rpc_field_command_and_flag_is_still_there(redoubt, sample):
    then = set(wire((sample / "api.pb").read_bytes()))
    assert len(then) > 100 and then - set(wire(descriptors(redoubt.home))) == set()
    assert (
        set((sample / "commands.txt").read_text().splitlines()) - set(references.flags()) == set()
    )


@each_sample
def test_its_bundle_verifies_and_its_profile_reads(unstarted, sample):
    trust = ["--key", sample / "ledger.key", "--checkpoint", sample / "checkpoint"]
    assert unstarted.json("audit", "verify", "--bundle", sample / "ledger.jsonl", *trust)["ok"]
    unstarted("policy", "check", sample / "profile.toml")


@each_sample
def test_its_database_journals_and_keys_open_whole_and_go_on(unstarted, sample, folder, origin):
    user = unstarted
    if (sample / "backup.age").exists():
        user("restore", sample / "backup.age", "--key", sample / "backup.key")
    else:
        (folder / "backup").write_bytes(gzip.decompress((sample / "backup.tar.gz").read_bytes()))
        user("restore", folder / "backup")
    shutil.copy(sample / "orders.journal", user.home / "state/freeze")
    user("up")
    user("restore", "--accept", "--reason", "a later version")

    then = [json.loads(line) for line in (sample / "log.jsonl").read_text().splitlines()]
    for old, new in zip(then, user.rows("audit", "log")[: len(then)], strict=True):
        assert old == {key: new[key] for key in old}
    assert [it["scope"] for it in user.json("status")["freezes"]] == ["frozen"]
    user.run(["true"], scope="frozen", code=125)
    user.run(["true"], scope="thawed")
    for profile in sample.glob("profile.*"):
        assert user("run", "--profile", profile, "--", "printenv", "LOG_LEVEL").stdout == "info\n"
    if "redoubt release\n" in (sample / "commands.txt").read_text():
        assert user("run", "--alias", "bot").stdout == "released\n"
        wait_for(lambda: [it["spent"] for it in user.rows("quota", "show", "sample")][0] >= 1)
        fetch = f'curl -sf -H "authorization: Bearer $KEY" {origin.url("hello")}'
        grant = origin.grant() + '\nsecret = "key"\nsecret_env = "KEY"'
        user.run(fetch, profile=grant, scope="sample")
        assert "the-sample-secret" in str(origin.requests)
    user("audit", "verify", "--checkpoint", sample / "checkpoint")
