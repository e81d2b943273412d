"""The folder layouts of the ways in which people install programs under their home."""

import shutil
import subprocess
from pathlib import Path


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def like_pipx(home):
    venv = home / ".local/share/pipx/venvs/agent"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    program(next(venv.glob("lib/*/site-packages")) / "agent_core.py", "print('agent ran')")
    program(venv / "bin/agent", f"#!{venv}/bin/python\nimport agent_core\n")
    link(home / ".local/bin/agent", venv / "bin/agent")
    return home / ".local/bin"


def like_pip_user(home):
    environment = {"HOME": str(home)}
    packages = subprocess.run(
        ["/usr/bin/python3", "-m", "site", "--user-site"],
        env=environment,
        capture_output=True,
        text=True,
    )
    program(Path(packages.stdout.strip()) / "agent_core.py", "print('agent ran')")
    program(home / ".local/bin/agent", "#!/usr/bin/python3\nimport agent_core\n")
    return home / ".local/bin"


def own_interpreter(prefix, name):
    """Stands in for a Node or Python under the home: it needs its own `lib`."""
    program(prefix / "lib/runtime", "echo agent ran\n")
    (prefix / "bin").mkdir()
    shutil.copy("/bin/sh", prefix / "bin" / name)
    return f". {prefix}/lib/runtime\n"


def like_nvm(home):
    prefix = home / ".nvm/versions/node/v24"
    body = own_interpreter(prefix, "node")
    program(prefix / "lib/node_modules/agent/cli.js", f"#!/usr/bin/env -S node -e\n{body}")
    link(prefix / "bin/agent", "../lib/node_modules/agent/cli.js")
    return prefix / "bin"


def like_uv(home):
    pythons, venv = home / ".local/share/uv/python", home / ".local/share/uv/tools/my agent"
    body = own_interpreter(pythons / "cpython-3.13.1", "python3")
    link(pythons / "cpython-3.13", "cpython-3.13.1")
    link(venv / "bin/python", pythons / "cpython-3.13/bin/python3")
    program(venv / "pyvenv.cfg", "")
    program(venv / "bin/agent", f"#!/bin/sh\nexec '{venv}/bin/python' -c '{body}'\n")
    link(home / ".local/bin/agent", venv / "bin/agent")
    return home / ".local/bin"
