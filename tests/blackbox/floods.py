"""A workload that is refused as often as the test asks."""

import json

from harness import PROGRAMS, python


class Flooder:
    """In a sandbox, or with a token's variables outside one."""

    def __init__(self, user, env=None, **options):
        command = python((PROGRAMS / "flooder.py").read_text())
        self.child = user.outside(command, env) if env else user.attach(command, **options)
        self.run = None if env else self.child.first_line

    def start(self, kinds, count, **terms):
        order = {"kinds": kinds, "count": count} | terms
        print(json.dumps(order), file=self.child.stdin, flush=True)

    def flood(self, kind, count, **terms):
        self.start([kind], count, **terms)
        assert int(self.child.stdout.readline()) == count


def total(rows):
    """How many refusals these records stand for."""
    return sum(row["detail"].get("count", 1) for row in rows)
