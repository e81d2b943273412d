"""Stores what a version makes, for every later one to open: `sample.py tests/formats/NAME`.

REDOUBT_BINARY names a program other than the debug build. The keys in a sample guard nothing."""

import contextlib
import shutil
import sys
from pathlib import Path

import grpc
import references
from conftest import make_home, person, scratch
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import wait_for
from mocks import NameServer, Origin

PROFILE = """\
version = 1
scope = "sample/bot"
risk = "high"
env = {{ LOG_LEVEL = "info" }}
filesystem = {{ write = ["."], no_execute = ["."] }}
limits = {{ wall_time = "30m" }}

[[egress]]
host = "origin.test"
ports = [{port}]
address = "127.0.0.1"

[tool_servers.unused]
command = ["cat"]
"""


def descriptors(home):
    authority = grpc.ssl_channel_credentials((home / "trust/authority.crt").read_bytes())
    name = ("grpc.ssl_target_name_override", "freeze.service.redoubt.internal")
    with grpc.secure_channel(f"unix:{home}/run/freeze.sock", authority, [name]) as channel:
        served = ProtoReflectionDescriptorDatabase(channel)
        own = (it for it in served.get_services() if it.startswith("redoubt."))
        files = {it.name: it for it in map(served.FindFileContainingSymbol, own)}
    return descriptor_pb2.FileDescriptorSet(file=files.values()).SerializeToString()


def use_the_later_features(user, origin):
    user.set_secret("key", "the-sample-secret", "--cleartext")
    user("quota", "set", "sample", "--requests", "100")
    user.run(["curl", "-s", origin.url("hello")], profile=origin.grant(), scope="sample/erased")
    user("audit", "erase", "--scope", "sample/erased", "--reason", "asked for")
    (user.work / "profile.toml").write_text('scope = "sample/released"')
    terms = 'name = "bot"\nversion = "1"\nprofile = "profile.toml"\ncommand = ["echo", "released"]'
    (user.work / "release.toml").write_text(terms)
    for words in (["sign", "."], ["submit", "."], ["promote", "bot@1"]):
        user("release", *words)


def record(user, origin, out):
    commands, user.scope = list(references.flags()), "sample"
    (out / "commands.txt").write_text("\n".join(commands) + "\n")
    (out / "profile.toml").write_text(PROFILE.format(port=origin.port))
    urls = origin.url("hello"), origin.url("hello", "other.test")
    user("run", "--profile", out / "profile.toml", "--", "curl", "-s", *urls)
    user("thaw", user.freeze("thawed", code=4)["id"])
    user.freeze("frozen", code=4)
    if "redoubt release" in commands:
        user("policy", "sign", out / "profile.toml")
        use_the_later_features(user, origin)
    wait_for(lambda: len(user.log(kind="outcome", scope="frozen")) == 1)
    (out / "api.pb").write_bytes(descriptors(user.home))
    for name, words in {
        "ledger.key": "key",
        "checkpoint": "checkpoint",
        "ledger.jsonl": "export",
    }.items():
        (out / name).write_text(user("audit", words).stdout)
    (out / "log.jsonl").write_text(user("--json", "audit", "log").stdout)
    shutil.copy(user.home / "state/freeze/orders.journal", out)
    user("backup", out / "backup.age")
    (out / "backup.key").write_text(user("backup", "--print-key").stdout)


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    out.mkdir()
    with (
        scratch() as folder,
        NameServer() as dns,
        Origin() as origin,
        contextlib.ExitStack() as end,
    ):
        user = person(make_home(folder, dns), folder)
        end.callback(user, "down")
        record(user, origin, out)
