"""past_orders.py HOME COUNT SCOPE...

Adds COUNT freezes, each with its thaw, to every journal of orders in a local deployment that is
down. They are over each scope in turn, and signed as if the home's owner had given them."""

import base64
import datetime
import hashlib
import json
import secrets
import sys
import tomllib
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key


def digest(data):
    return hashlib.sha256(data).hexdigest()


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def line(entry):
    text = compact(entry)
    return b"%s %s\n" % (digest(text)[:16].encode(), text)


def entries(journal):
    return [json.loads(it.partition(" ")[2]) for it in journal.read_text().split("\n")[1:-1]]


def serial_of(order):
    if "receipt" not in order:
        return 0
    receipt = json.loads(base64.urlsafe_b64decode(order["receipt"].split(".")[1] + "=="))
    return max(receipt["index"], receipt["after"] + 1)


def signer(home, key_file, kind):
    key = load_pem_private_key((home / "keys" / key_file).read_bytes(), None)
    name = digest(key.public_key().public_bytes_raw())[:32]
    header = encoded(compact({"typ": f"redoubt-{kind}+jwt", "alg": "EdDSA", "kid": name}))
    audience = {"aud": (home / "trust/deployment").read_text().strip()}

    def sign(claims):
        signed = header + b"." + encoded(compact(audience | claims))
        return (signed + b"." + encoded(key.sign(signed))).decode()

    return sign


def history(home, count, scopes):
    sign_order = signer(home, "user/emergency.key", "order")
    sign_receipt = signer(home, "ledger/signing.key", "receipt")
    by = tomllib.loads((home / "trust/emergency.toml").read_text())["key"][0]["name"]
    last = max(map(serial_of, entries(home / "state/freeze/orders.journal")), default=0)

    def order(**terms):
        now = datetime.datetime.now(datetime.UTC).isoformat()
        terms |= {"reason": "", "time": now, "nonce": secrets.token_hex(8)}
        jwt = sign_order(terms)
        name = "order-" + digest(jwt.rpartition(".")[0].encode())[:24]
        return {"id": name, "by": by, "terms": terms, "jwt": jwt}

    for number in range(count):
        scope, after = scopes[number % len(scopes)], last + number
        yield (freeze := order(action="freeze", scope=scope))
        thaw = order(action="thaw", lifts=freeze["id"], scope=scope)
        receipt = {"sender": "freeze", "id": thaw["id"], "index": after + 1, "after": after}
        yield thaw | {"receipt": sign_receipt(receipt)}


if __name__ == "__main__":
    home = Path(sys.argv[1])
    lines = b"".join(map(line, history(home, int(sys.argv[2]), sys.argv[3:])))
    for journal in home.glob("state/*/orders.journal"):
        with journal.open("ab") as file:
            file.write(lines)
