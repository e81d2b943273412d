import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from cluster import REPLICAS, Cluster
from harness import BINARY, DOCKER, Redoubt, require_root
from makers import Maker
from mocks import NameServer, Origin
from sites import Authority, Site

NOBODY = 65534
LONGEST = ("networks", "storm", "faults", "replicas", "pi", "study")


@contextlib.contextmanager
def scratch():
    """Unlike pytest's own folders, one that other users can enter."""
    with tempfile.TemporaryDirectory(prefix="redoubt-test-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder).resolve()


def make_home(folder, dns):
    """Every deployment here resolves names through the tests' own server, and no other. A service
    that a test kills stays dead."""
    home = folder / "state"
    home.mkdir(mode=0o700)
    (home / "config.toml").write_text(f'dns = ["127.0.0.1:{dns.port}"]\nrestart = false\n')
    return home


def person(home, folder, **options):
    (folder / "work").mkdir()
    (folder / "user").mkdir()
    return Redoubt(home, folder / "work", folder / "user", **options)


@pytest.fixture(scope="session")
def dns():
    with NameServer() as server:
        yield server


@pytest.fixture
def folder():
    with scratch() as folder:
        yield folder


@contextlib.contextmanager
def deployment(dns, settings=""):
    with scratch() as folder:
        owner = person(make_home(folder, dns), folder)
        owner.configure(settings)
        try:
            owner("up")
            yield owner.home
            owner("audit", "verify")
        finally:
            owner("down")


@contextlib.contextmanager
def visitor(home, folder):
    user = person(home, folder)
    yield user
    user.end_children()
    for row in user.rows("ps"):
        user("stop", row["run"])


@pytest.fixture(scope="session")
def shared_home(dns):
    with deployment(dns) as home:
        yield home


@pytest.fixture
def redoubt(shared_home, folder):
    """A scope and a working directory of its own, in the deployment that tests share."""
    with visitor(shared_home, folder) as user:
        yield user


@pytest.fixture(scope="session")
def authority():
    with scratch() as folder:
        yield Authority(folder)


@pytest.fixture(scope="module")
def trusting_home(dns, authority):
    with deployment(dns, f'extra_ca = "{authority.root}"') as home:
        yield home


@pytest.fixture
def trusting(trusting_home, folder):
    """As `redoubt`, in a deployment that believes the tests' own authority."""
    with visitor(trusting_home, folder) as user:
        yield user


@pytest.fixture
def site(authority):
    with Site(authority) as server:
        yield server


@pytest.fixture
def unstarted(folder, dns):
    user = person(make_home(folder, dns), folder)
    yield user
    user.end_children()
    user("down")


@pytest.fixture
def own(unstarted):
    """A deployment for a test to break. Whatever it does, the ledger must verify afterwards."""
    unstarted("up")
    yield unstarted
    unstarted("up")
    unstarted("audit", "verify")


@pytest.fixture
def ordinary(dns):
    """A user with no privilege, and no cgroup that they may write to."""
    require_root()
    with scratch() as folder:
        binary = shutil.copy(BINARY, folder / "redoubt")
        identity = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        user = person(make_home(folder, dns), folder, binary=binary, **identity)
        for path in (user.home, user.work, user.user_home):
            os.chown(path, NOBODY, NOBODY)
        yield user
        user.end_children()
        user("down")


@pytest.fixture
def origin():
    with Origin() as server:
        yield server


@pytest.fixture
def cluster(folder, dns):
    with Cluster(folder, dns) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def replicated(dns):
    with scratch() as folder, Cluster(folder, dns, REPLICAS) as cluster:
        yield cluster
        cluster.heal()
        cluster.user("audit", "verify")


def group_of(item):
    """A file's tests share a worker. So do these three, since Chromium drops its requests whenever
    the host's addresses change, as they do when Docker makes a network."""
    name = item.path.stem.removeprefix("test_")
    return "networks" if name in ("compose", "console", "package") else name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest groups start first, so that no worker is left to end the suite alone."""
    ranks = {name: rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda it: ranks.get(group_of(it), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_terminal_summary(terminalreporter):
    skipped = [it for it in terminalreporter.stats.get("skipped", []) if DOCKER in str(it.longrepr)]
    if skipped:
        message = f"NOT TESTED: compose and containers. {len(skipped)} tests need {DOCKER}"
        terminalreporter.write_sep("!", message, red=True, bold=True)


@pytest.fixture
def maker(authority):
    with Maker(authority) as server:
        yield server


@pytest.fixture
def plain_maker():
    with Maker() as server:
        yield server
