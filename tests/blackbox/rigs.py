"""A real `redoubt pi serve` on simulated wires, with a probe on its pins."""

import re
import socket
import subprocess
import threading
import time

from harness import Redoubt, free_port, wait_for
from switch import Switch

# As the watchdog relay that the manual asks for.
WATCHDOG_SECONDS = 1


class Probe:
    """Hears each change of the outputs, as the relays would."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.levels, self.last_edge, self.starts = {"fan": 0, "buzzer": 0, "heartbeat": 0}, 0, 0
        self.has_buzzed = False
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self):
        while heard := self.socket.recv(100).decode():
            levels = {name: int(level) for name, level in re.findall(r"(\w+)=(\d)", heard)}
            if levels["heartbeat"] != self.levels["heartbeat"]:
                self.last_edge = time.monotonic()
            self.starts += levels["fan"] > self.levels["fan"]
            self.has_buzzed |= bool(levels["buzzer"])
            self.levels = levels

    def has_power(self):
        """Through both relays."""
        return self.levels["fan"] and time.monotonic() - self.last_edge < WATCHDOG_SECONDS


class Rig:
    """It has a home of its own, and reaches each service through a link that can be cut."""

    def __init__(self, user, wires="[simulated]\npanel = 'panel'\ncoast = '50ms'", study=False):
        self.user, self.switch, self.address = user, Switch(), f"127.0.0.1:{free_port()}"
        self.device = Redoubt(user.user_home / "pi", user.user_home, user.user_home)
        self.panel = user.user_home / "panel"
        self.panel.mkdir()
        self.probe = Probe(self.panel / "wires")
        terms = f"scope = '{user.scope}'\nstudy = {str(study).lower()}\nspin_down = '500ms'"
        terms += "\nstale_after = '900ms'\nspin_up = '400ms'"
        text = f"{terms}\n{wires}\n[[sensor]]\nname = 'pir'\npin = 24\n"
        (user.user_home / "rig.toml").write_text(text)
        self.device.env["REDOUBT_SETTINGS"] = "[addresses]\n" + "".join(
            f"{it} = '{self.switch.route('pi', it, user.home / f'run/{it}.sock')}'\n"
            for it in ("freeze", "ledger", "monitor", "release")
        )
        invited = user("pi", "invite")
        self.id = re.search(r"interlock-\w+", invited.stderr)[0]
        self.start(invited.stdout)
        self.profile = (
            f'tool_servers.rig.device = "{self.address}"\n[[tools]]\nserver = "rig"\nnames = ["*"]'
        )

    def start(self, invitation=""):
        words = ["pi", "serve", "--rig", "rig.toml", "--address", self.address]
        self.process = self.device.start(*words, stderr=subprocess.DEVNULL)
        self.process.stdin.write(invitation)
        self.process.stdin.close()
        wait_for(lambda: self.user("pi", "status", self.id, code=None).returncode == 0)
        self.wait_for_lease()

    def wait_for_lease(self):
        wait_for(lambda: self.state()["withheld"] != "lease", "a lease")

    def state(self):
        return self.user.json("pi", "status", self.id)

    def trips(self):
        return [trip["cause"] for trip in self.state()["trips"]]

    def reset(self):
        wait_for(lambda: self.user("pi", "reset", self.id, code=None).returncode == 0, "a reset")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.device.end_children()
        self.user("pi", "retire", self.id)
        self.switch.close()
        self.probe.socket.shutdown(socket.SHUT_RDWR)
