"""A real shell in a real terminal, which tmux draws, for tests that type and look."""

import os
import shlex
import subprocess
import tempfile

from harness import PATIENCE, wait_for

PROMPT = "shell>"


class Terminal:
    """`spawn` is as for Popen, so `Terminal(user.work, user.env, **user.spawn)` is that user's."""

    def __init__(self, cwd, env, columns=100, rows=40, **spawn):
        self.folder = tempfile.TemporaryDirectory(prefix="redoubt-terminal-")
        os.chown(self.folder.name, spawn.get("user", -1), spawn.get("group", -1))
        self.options = {"cwd": cwd, "env": {"LANG": "C.UTF-8", "SHELL": "/bin/bash"} | env, **spawn}
        # A program that sees tmux's variables would ask tmux, where it should ask the terminal.
        shell = ["env", "-u", "TMUX", "-u", "TMUX_PANE", "-u", "TERM_PROGRAM", "HISTFILE="]
        shell += ["TERM=xterm-256color", f"PS1={PROMPT} ", "bash", "--norc", "--noprofile"]
        self.tmux("new-session", "-d", "-x", columns, "-y", rows, *shell)

    def __enter__(self):
        self.wait_for_shell()
        return self

    def __exit__(self, *_):
        self.tmux("kill-server", check=False)
        self.folder.cleanup()

    def tmux(self, *words, check=True):
        own = ["tmux", "-u", "-f", os.devnull, "-S", f"{self.folder.name}/socket"]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, **self.options}
        ran = subprocess.run([*own, *map(str, words)], **options)
        assert ran.returncode == 0 or not check, ran.stderr
        return ran.stdout

    def type(self, text):
        # tmux takes a semicolon at the end of an argument for the end of its own command.
        self.tmux("send-keys", "-l", "--", text[:-1] + "\\;" if text.endswith(";") else text)

    def press(self, *keys):
        """By tmux's names, such as `Enter`, `Down`, `Escape` and `C-z`."""
        self.tmux("send-keys", *keys)

    def enter(self, line):
        """Gives the shell a line, or a list of words."""
        self.type(line if isinstance(line, str) else shlex.join(map(str, line)))
        self.press("Enter")

    def resize(self, columns, rows):
        self.tmux("resize-window", "-x", columns, "-y", rows)

    def screen(self):
        """What shows now, with lines that the terminal wrapped joined again."""
        lines = self.tmux("capture-pane", "-p", "-J").splitlines()
        return "\n".join(line.rstrip() for line in lines).rstrip()

    def wait_until(self, condition, what):
        """The condition is given the screen, which a failure shows."""
        try:
            return wait_for(lambda: condition(self.screen()), what)
        except AssertionError as error:
            raise AssertionError(f"{error}. The screen shows:\n{self.screen()}") from None

    def wait_for(self, text):
        self.wait_until(lambda screen: text in screen, repr(text))

    def press_until(self, keys, condition, what):
        """A dialog ignores the keys of its first moments, lest they were meant for another."""
        self.wait_until(lambda screen: condition(screen) or self.press(*keys.split()), what)

    def is_at_prompt(self):
        """Whether the shell has the terminal, and the cursor stands on the line of its prompt."""
        row, pid = self.tmux("display", "-p", "#{cursor_y} #{pane_pid}").split()
        with open(f"/proc/{pid}/stat") as stat:
            foreground = stat.read().rpartition(") ")[2].split()[5]
        return foreground == pid and PROMPT in self.tmux("capture-pane", "-p", "-S", row, "-E", row)

    def wait_for_shell(self):
        self.wait_until(lambda _: self.is_at_prompt(), "the shell's prompt")

    def modes(self):
        """What a program has switched on, and must switch off again. A shell has none."""
        flags = {
            "alternate screen": "#{alternate_on}",
            "mouse": "#{mouse_any_flag}",
            "hidden cursor": "#{?cursor_flag,0,1}",
        }
        values = self.tmux("display", "-p", " ".join(flags.values())).split()
        return {name for name, value in zip(flags, values, strict=True) if value == "1"}
