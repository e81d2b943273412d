"""Writes docs/reference, from the program, the profile's schema and the API."""

import functools
import json
import re
import subprocess
import tomllib

from harness import BINARY, REPOSITORY

NOTE = "<!-- Made by tests/blackbox/references.py. Change the source, and run that. -->"


@functools.cache
def help_of(words):
    return subprocess.check_output([BINARY, *words, "--help"], env={}, text=True)


def helps(words=()):
    """Each command's words and its help, parents first."""
    text = help_of(words)
    yield " ".join(["redoubt", *words]), text
    listed = "".join(re.findall(r"^Commands:\n(.*?)\n\n", text, re.M | re.S))
    for name in re.findall(r"^  (\S+)", listed, re.M):
        if name != "help":
            yield from helps((*words, name))


def flags():
    """Each command, alone and with each of its flags."""
    for command, text in helps():
        yield command
        yield from (f"{command} {it}" for it in re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.M))


def table(head, rows):
    def cell(text):
        return " ".join(text.split()).replace("|", r"\|")

    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def cli():
    yield "# Command line"
    yield "Every command takes `--json` and `--help`. [Commands](../commands.md) has exit codes."
    for command, text in helps():
        text = re.sub(r"^ +(--json|-h, --help|help)\s+Print .*\n", "", text, flags=re.M)
        text = re.sub(r" +$", "", text, flags=re.M).strip().removesuffix("Options:").strip()
        yield f"{'###' if command.count(' ') > 1 else '##'} `{command}`\n\n```text\n{text}\n```"


def profile():
    schema = json.loads((REPOSITORY / "policy/profile.schema.json").read_text())
    tables = [("", schema)]

    def kind(key, own):
        own = schema["$defs"][own["$ref"].split("/")[-1]] if "$ref" in own else own
        if choices := own.get("oneOf") or own.get("anyOf"):
            return " or ".join(filter(None, (kind(key, it) for it in choices)))
        if values := own.get("enum") or ("const" in own and [own["const"]]):
            return " or ".join(f"`{json.dumps(it)}`" for it in values)
        if "properties" in own:
            tables.append((key, own))
            return f"[table](#{key.lower().replace('.', '')})"
        if "items" in own:
            return f"list of {kind(key, own['items'])}"
        if isinstance(values := own.get("additionalProperties"), dict):
            return f"{kind(key + '.NAME', values)}, by name"
        types = own["type"] if isinstance(own["type"], list) else [own["type"]]
        return " or ".join(it for it in types if it != "null")

    yield "# Profile keys"
    yield "[The profile](../profile.md) explains them. `redoubt policy schema` is for editors."
    for name, own in tables:
        yield f"## `{name}`" if name else "## At the top"
        if (first := next(first for first, it in tables if it is own)) != name:
            yield f"As `{first}`."
            continue
        rows = [
            [
                f"`{key}`" + (" (required)" if key in own.get("required", []) else ""),
                kind(f"{name}.{key}".lstrip("."), it),
                it.get("description", ""),
            ]
            for key, it in own["properties"].items()
        ]
        yield table(["Key", "Takes", "Meaning"], rows)


def api():
    callers = tomllib.loads((REPOSITORY / "tests/api/authorisation.toml").read_text())
    yield "# The API"
    yield (
        "The package is `redoubt.v1`, over gRPC and TLS, and every service has reflection and the "
        "health check.\nA server's name is `SERVICE.service.redoubt.internal`, under the home's "
        "`trust/authority.crt`.\nA service calls with its certificate, and a person with a "
        "[signed request](../formats.md#signed-messages).\nAn agent calls `Tools` at "
        "[the gateway's door](../tools.md#reaching-the-gateway). The files have the fields."
    )
    rpc = r"((?: +//.*\n)*) +rpc (\w+)\((.*?)\)\s+returns \((.*?)\)"
    for file in sorted((REPOSITORY / "proto/redoubt/v1").glob("*.proto")):
        services = re.findall(
            r"((?:^//.*\n)*)^service (\w+) {\n((?s:.*?))^}", file.read_text(), re.M
        )
        for about, service, body in services:
            yield f"## {service}"
            link = f"In [{file.name}](../../{file.relative_to(REPOSITORY)})."
            yield " ".join([*about.replace("//", "").split(), link])
            rows = [
                [
                    f"`{name}`",
                    f"`{request}` → `{response}`",
                    ", ".join(callers[f"{service}/{name}"]) or "an agent",
                    said.replace("//", ""),
                ]
                for said, name, request, response in re.findall(rpc, body)
            ]
            yield table(["RPC", "Messages", "Who may call it", "What it does"], rows)


def pages():
    for page in (cli, profile, api):
        text = "\n\n".join([NOTE, *page()]) + "\n"
        yield REPOSITORY / f"docs/reference/{page.__name__}.md", text


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
