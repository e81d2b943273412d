"""Long histories of orders, and what pruning leaves of them."""

import subprocess
import sys

from harness import PROGRAMS, wait_for
from programs.past_orders import entries

# The latest 256 freezes and a list that is not yet full, with their thaws, and a quarter more that
# wait for the journal to be written anew.
MOST_WHOLE = 1400


def add_history(user, count=2500):
    """Leaves the deployment down, after so many freezes and thaws of the user's scope."""
    user("down")
    command = [sys.executable, PROGRAMS / "past_orders.py", user.home, str(count), user.scope]
    subprocess.run(command, check=True)


def journals(user):
    services = user.services()
    return [it / "orders.journal" for it in user.home.glob("state/*") if it.name in services]


def pruned_in(orders):
    lists = (it["terms"]["orders"] for it in orders if it["terms"]["action"] == "prune")
    return {it if isinstance(it, str) else it[0] for each in lists for it in each}


def wait_until_pruned(files, count, action="freeze"):
    """Until each journal is short, and still accounts for so many orders of that kind."""

    def size(journal):
        return journal.stat().st_size if journal.exists() else 0

    def is_pruned(journal):
        if not size(journal) or journal.read_bytes().count(b"\n") > MOST_WHOLE + count / 100:
            return False
        orders = entries(journal)
        whole = {it["id"] for it in orders if it["terms"]["action"] == action}
        pruned = pruned_in(orders)
        return len(whole | pruned) >= count and len(whole) < MOST_WHOLE / 2 and pruned

    def follow(journal):
        """For as long as it keeps changing, which takes longer on a busy machine."""
        for _ in range(count):
            before = size(journal)
            if is_pruned(journal):
                return True
            wait_for(lambda before=before: size(journal) != before, f"pruning of {journal}")
        return False

    assert len(files) >= 8 and all(map(follow, files))
