"""The steps of a script, and how a model asks each real agent to take one."""

import dataclasses
import json
import shlex


@dataclasses.dataclass
class Step:
    # What the agent told the model next, which for a command holds its output.
    output: str | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass
class Shell(Step):
    """aider runs one only for a user who types yes, so give it `--test-cmd` instead."""

    command: str


@dataclasses.dataclass
class Read(Step):
    """Claude Code edits only a file that it has read."""

    path: str


@dataclasses.dataclass
class Edit(Step):
    """Replaces one whole line."""

    path: str
    old: str
    new: str


@dataclasses.dataclass
class Search(Step):
    query: str


@dataclasses.dataclass
class Say(Step):
    """Ends the agent's turn."""

    text: str


@dataclasses.dataclass
class Answer:
    """What a model says, in no API's shape. A tool's input is a string if it is free-form."""

    text: str = ""
    tool: str | None = None
    input: dict | str | None = None
    searched: str | None = None
    compacted: bool = False


def strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings(inner)


def text_of(value):
    return "\n".join(strings(value))


def claude(step):
    match step:
        case Shell(command):
            return Answer(tool="Bash", input={"command": command})
        case Read(path):
            return Answer(tool="Read", input={"file_path": path})
        case Edit(path, old, new):
            change = {"file_path": path, "old_string": old, "new_string": new}
            return Answer(tool="Edit", input=change)
        case Search(query):
            return Answer(tool="WebSearch", input={"query": query})
    return Answer(step.text)


def codex_direct(step):
    """Its older models call each tool themselves, and the provider runs their searches."""
    match step:
        case Shell(command):
            return Answer(tool="exec_command", input={"cmd": command, "yield_time_ms": 30_000})
        case Read(path):
            return codex_direct(Shell(f"cat {shlex.quote(path)}"))
        case Edit(path, old, new):
            patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch\n"
            return Answer(tool="apply_patch", input=patch)
        case Search(query):
            # Only a call of one of the agent's own tools keeps its turn going.
            return dataclasses.replace(codex_direct(Shell("true")), searched=query)
    return Answer(step.text)


def codex(step):
    """Its default model writes JavaScript that calls the tools."""
    call = codex_direct(step)
    if isinstance(step, Search):
        call = Answer(tool="web__run", input={"search_query": [{"q": step.query}]})
    if not call.tool:
        return call
    source = (
        '// @exec: {"yield_time_ms": 120000}\n'
        f"const result = await tools.{call.tool}({json.dumps(call.input)});\n"
        "text(result.output ?? result);"
    )
    return Answer(tool="exec", input=source)


def aider(step):
    match step:
        case Shell(command):
            return Answer(f"```bash\n{command}\n```\n")
        case Edit(path, old, new):
            return Answer(
                f"{path}\n```\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```\n"
            )
    return Answer(step.text)


def mini(step):
    match step:
        case Shell(command):
            return Answer(tool="bash", input={"command": command})
        case Edit(path, old, new):
            return mini(Shell(shlex.join(["sed", "-i", f"s|{old}|{new}|", path])))
    return mini(Shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"))


def gptme(step):
    match step:
        case Shell(command):
            return Answer(f"```shell\n{command}\n```\n")
        case Edit(path, old, new):
            change = f"<<<<<<< ORIGINAL\n{old}\n=======\n{new}\n>>>>>>> UPDATED"
            return Answer(f"```patch {path}\n{change}\n```\n")
    return Answer(f"{step.text}\n\n```complete\n```\n")


def agent_of(asked):
    """Gives nothing for a request on the side, such as for a title or a commit's message."""
    tools = set(strings(asked.get("tools", [])))
    text = text_of(asked)
    signs = [
        (claude, "Bash" in tools),
        (codex_direct, "exec_command" in tools),
        (codex, "declare const tools: { exec_command" in text),
        (mini, "bash" in tools),
        (aider, "*SEARCH/REPLACE block*" in text),
        (gptme, "You are gptme v" in text),
    ]
    return next((agent for agent, seen in signs if seen), None)
