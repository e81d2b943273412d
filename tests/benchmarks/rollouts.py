"""How often the default plan is wrong."""

import re
from pathlib import Path

from figures import state, timed
from stage import Stage

REPOSITORY = Path(__file__).resolve().parents[2]
CASES = {
    "equal, failing 1%": ("fails 1%, as the stable one does", "≥ 950"),
    "equal, failing 10%": ("fails 10%, as the stable one does", "≥ 950"),
    "10% against 1%": ("fails 10% against 1%", "≤ 10"),
    "10% against 1%, with no shadow": ("fails 10% against 1%, with no shadow step", "≤ 10"),
}


def rollouts(_: Stage) -> None:
    test = ["env", "-C", str(REPOSITORY), "ROLLOUTS=1000", "cargo", "test", "--release", "--locked"]
    test += ["-p", "redoubt-model", "--test", "rollouts", "--", "--nocapture", "--include-ignored"]
    said = timed(test)[1]
    for case, (name, target) in CASES.items():
        promoted = re.findall(rf"{case}: (\d+) of 1000 promoted", said)[0]
        state(f"Rollouts of 1,000 that promote a release which {name}", int(promoted), target)
