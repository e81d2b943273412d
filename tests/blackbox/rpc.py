"""Speaks gRPC to a test's own deployment, as a person's client or one of its services would."""

import base64
import hashlib
import json
import secrets
import time
from pathlib import Path

import grpc
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import PATIENCE


def digest(data):
    return hashlib.sha256(data).hexdigest()


def claims_of(jwt):
    return json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))


def refusal(call, *words, **options):
    """The reason given for a call that must fail."""
    with pytest.raises(grpc.RpcError) as refused:
        call(*words, **options)
    assert refused.value.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"), refused.value
    return refused.value.details()


class Key:
    def __init__(self, home, path="keys/user/user.key"):
        self.deployment = (home / "trust/deployment").read_text().strip()
        self.private = load_pem_private_key((home / path).read_bytes(), None)
        self.id = digest(self.private.public_key().public_bytes_raw())[:32]

    def sign(self, kind, **claims):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        header = {"typ": f"redoubt-{kind}+jwt", "alg": "EdDSA", "kid": self.id}
        parts = (header, {"aud": self.deployment} | claims)
        signed = b".".join(encoded(json.dumps(it).encode()) for it in parts)
        return (signed + b"." + encoded(self.private.sign(signed))).decode()

    def request(self, rpc, message, **claims):
        own = {"jti": secrets.token_hex(16), "body": digest(message)}
        return self.sign("request", rpc=rpc, exp=int(time.time()) + 240, **(own | claims))


class Service:
    """`caller` is the folder that has the certificate to present, as `keys/runner`."""

    def __init__(self, home, name, caller=None, address=None):
        pem = caller and Path(caller, "tls.pem").read_bytes()
        tls = grpc.ssl_channel_credentials((home / "trust/authority.crt").read_bytes(), pem, pem)
        options = [
            ("grpc.ssl_target_name_override", f"{name}.service.redoubt.internal"),
            ("grpc.enable_http_proxy", 0),
        ]
        self.channel = grpc.secure_channel(address or f"unix:{home}/run/{name}.sock", tls, options)
        self.pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(self.channel))

    def method(self, rpc):
        service, name = rpc.split("/")
        return self.pool.FindServiceByName(f"redoubt.v1.{service}").methods_by_name[name]

    def message(self, rpc, **fields):
        kind = message_factory.GetMessageClass(self.method(rpc).input_type)
        return kind(**fields).SerializeToString()

    def send(self, rpc, message, jwt=None):
        """Sends those very bytes. Of a stream of answers, it gives the first that is no note."""
        kind = message_factory.GetMessageClass(self.method(rpc).output_type)
        call = self.channel.unary_stream(f"/redoubt.v1.{rpc}", None, kind.FromString)
        answers = call(message, PATIENCE, [("authorization", f"Bearer {jwt}")] if jwt else [])
        try:
            return next((it for it in answers if rpc != "Runner/Launch" or not it.note), None)
        finally:
            answers.cancel()

    def open(self, rpc, **fields):
        """Starts a stream, and drops it once the service has accepted it."""
        call = self.channel.unary_stream(f"/redoubt.v1.{rpc}")
        answers = call(self.message(rpc, **fields), PATIENCE)
        assert answers.initial_metadata() or answers.code().name == "OK", answers.details()
        answers.cancel()

    def __call__(self, rpc, **fields):
        return self.send(rpc, self.message(rpc, **fields))


class Launch:
    """A detached launch of a script in `user`'s scope, and their word for it."""

    def __init__(self, user, runner, script, profile="", **claims):
        key, path = Key(user.home), user.profile(f'scope = "{user.scope}"\n{profile}')
        text = json.dumps(user.json("policy", "check", path)["profile"])
        self.terms = {
            "profile": text,
            "signature": key.sign("profile", digest=digest(text.encode())),
            "command": ["sh", "-c", script],
            "working_directory": str(user.work),
        }
        place = {"user_name": "root", "user_home": str(user.user_home), "env": {"PATH": "/usr/bin"}}
        self.message = runner.message("Runner/Launch", launch=self.terms | place | {"detach": True})
        self.jwt = key.request("Runner/Launch", self.message, **claims)

    def admission(self, runner, **fields):
        """The fields of the Admit with which that runner would pass it on."""
        own = {"authorization": self.jwt, "message": self.message, "runner": runner}
        return self.terms | own | {"run": f"run-{secrets.token_hex(6)}"} | fields
