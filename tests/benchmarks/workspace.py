"""Work on files in a run's workspace, beside the same work outside.

The work is timed where it runs, as an agent waits for it. A second row adds what a run costs once:
its launch, and the record of what it changed.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from figures import compare, report, timed
from stage import REDOUBT, Stage

ROUNDS = 7
GIT = "git -c user.name=Bench -c user.email=bench@example.test -c gc.auto=0"
COMMIT = f"git add -A && {GIT} commit -q --allow-empty -m Files"
WHEELS = Path("/usr/share/python-wheels")
GO_SOURCE = Path("/usr/share/go/src")
CHECKED_OUT, LARGE = 3000, 100_000


def outside(script: str) -> None:
    timed(["sh", "-ec", script])


def write(path: str, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@contextlib.contextmanager
def repository(name: str) -> Iterator[None]:
    os.mkdir(name)
    with contextlib.chdir(name):
        # Root's files have another owner inside, so git would read them all again on each side.
        outside("git init -qb main; git config core.checkStat minimal")
        yield
    shutil.rmtree(name)


def beside(name: str, script: str, reset: str = "", target: str = "") -> None:
    """`reset` comes before each turn, and is not timed. The first turn only warms the caches."""
    clock = "echo ${EPOCHREALTIME//[.,]}"

    def turn(before: Sequence[str]) -> tuple[float, float]:
        outside(f"{reset}\nsync -f .")
        whole, output = timed([*before, "bash", "-ec", f"{clock}; {script} >&2; {clock}"])
        start, end = map(int, output.split())
        return (end - start) / 1000, whole

    run = [REDOUBT, "run", "--"]
    turn(run)
    turns = [(turn(run), turn([])) for _ in range(ROUNDS)]
    report(f"ms for {name} in a run, beside outside", [(a[0], b[0]) for a, b in turns], target)
    if target:
        report("The same, with the run's start and end", [(a[1], b[1]) for a, b in turns], "")


def c_build() -> None:
    headers = "".join(f"#include <{it}.h>\n" for it in ("stdio", "stdlib", "string", "unistd"))
    body = (
        'int f%d_%d(char *s) { int n = 0; while (*s) n += printf("%%d", *s++ * %d); return n; }\n'
    )
    for file in range(100):
        write(f"src/{file}.c", headers + "".join(body % (file, it, it) for it in range(20)))
    write("src/main.c", "int main(void) { return 0; }\n")
    objects = "$(patsubst %.c,%.o,$(wildcard src/*.c))"
    write("Makefile", f"CFLAGS = -O2 -MMD\nprogram: {objects}\n\t$(CC) -o $@ $^\n")
    outside(COMMIT)
    beside("a C build of 100 files", f"make -sj{os.cpu_count()}", "git clean -qfd", "≤ 1.2")


def cargo_build() -> None:
    body = "#[derive(Debug, Clone, PartialEq)]\npub struct S%d(pub Vec<String>, pub u64);\n"
    for crate in range(12):
        write(f"crates/c{crate}/Cargo.toml", f'[package]\nname = "c{crate}"\nedition = "2021"\n')
        write(f"crates/c{crate}/src/lib.rs", "".join(body % it for it in range(100)))
        write(
            f"crates/c{crate}/src/main.rs",
            f'fn main() {{ println!("{{:?}}", c{crate}::S0(vec![], 0)) }}\n',
        )
    write("Cargo.toml", '[workspace]\nmembers = ["crates/*"]\nresolver = "2"\n')
    outside(COMMIT)
    build = "cargo build -q --offline --target-dir target"
    beside("`cargo build` of 12 crates", build, "rm -rf target", "≤ 1.2")


def pip_install() -> None:
    shutil.copytree(WHEELS, "wheels")
    outside(COMMIT)
    pip = f"venv/bin/python {next(Path('wheels').glob('pip-*'))}/pip --disable-pip-version-check"
    install = f"{pip} install -qI --no-index --no-cache-dir wheels/*.whl"
    reset = "rm -rf venv; /usr/bin/python3 -m venv --without-pip venv"
    beside("`pip install` of pip and setuptools", install, reset, "≤ 1.2")


def checkouts() -> None:
    outside(f"{COMMIT}; git tag empty")
    files = sorted(it for it in GO_SOURCE.rglob("*.go") if it.is_file())[:CHECKED_OUT]
    for version in ("old", "new"):
        for file in files:
            text = file.read_text(errors="replace")
            write(str(file.relative_to(GO_SOURCE)), f"{text}// {version}\n")
        outside(f"{COMMIT}; git tag {version}")
    outside("git repack -qad")
    for start, verb in (("empty", "adds"), ("old", "replaces")):
        name = f"a checkout that {verb} {CHECKED_OUT:,} files"
        beside(name, "git checkout -q new", f"git checkout -q {start}", "≤ 2")


def large_repository() -> None:
    for number in range(LARGE):
        write(f"src/{number // 1000}/{number // 20 % 50}/{number}.txt", f"file {number}\n")
    outside(f"{COMMIT}; git repack -qad; sync -f .; git status -s")
    launches = {"true": ["true"], "touch new": ["touch", "new"]}
    for name, words in launches.items():

        def launch(words: list[str] = words) -> float:
            Path("new").unlink(missing_ok=True)
            return timed([REDOUBT, "run", "--", *words])[0]

        launch()
        name = f"ms for a second `redoubt run -- {name}` among {LARGE:,} files, beside `git status`"
        compare(name, launch, lambda: timed(["git", "status"])[0], ROUNDS, "≤ 2")
    beside(f"`git status` of {LARGE:,} files", "git status -s")
    beside(f"`grep -r` of {LARGE:,} files", "grep -r 'file 7$' src")


def workspace(_: Stage) -> None:
    for part in (c_build, cargo_build, pip_install, checkouts, large_repository):
        with repository(part.__name__):
            part()
