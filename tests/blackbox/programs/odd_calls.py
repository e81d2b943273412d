"""Makes unusual calls on files, each in a new folder, and prints what came of them, as JSON."""

import ctypes
import errno
import fcntl
import json
import os
import signal
import stat
from os import O_APPEND, O_CREAT, O_DIRECTORY, O_EXCL, O_NOFOLLOW, O_PATH, O_RDWR, O_WRONLY
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
CWD, NOREPLACE, EXCHANGE = -100, 1, 2
CREATE = O_CREAT | O_WRONLY


def call(name, *arguments):
    arguments = [it.encode() if isinstance(it, str) else it for it in arguments]
    if (result := getattr(libc, name)(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), name)
    return result


def opened(path, flags, mode=0o666, folder=CWD):
    file = call("openat", folder, path, flags, mode)
    kept = fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_ACCMODE | O_APPEND | os.O_NONBLOCK | O_PATH)
    return kept, fcntl.fcntl(file, fcntl.F_GETFD), oct(os.fstat(file).st_mode)


def renamed(one, other, flags=0):
    return call("renameat2", CWD, one, CWD, other, flags)


def named_later():
    file = os.open(".", os.O_TMPFILE | O_WRONLY, 0o640)
    os.write(file, b"late")
    return call("linkat", CWD, f"/proc/self/fd/{file}", CWD, "new", 0x400)


def reopened_once_removed():
    file = os.open("file", O_RDWR)
    os.unlink("file")
    return Path(f"/proc/self/fd/{file}").read_text()


def lowest_descriptor():
    os.close(first := os.open("file", os.O_RDONLY))
    return os.open("file", O_WRONLY) == first


def in_a_removed_folder():
    os.chdir("empty")
    os.rmdir("../empty")
    return opened("new", CREATE)


def interrupted():
    """A call that a signal cut short, and that was made all the same, would fail the next time."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    try:
        for _ in range(500):
            os.close(os.open("new", CREATE | O_EXCL))
            os.rename("new", "newer")
            os.unlink("newer")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def with_umask():
    before = os.umask(0o057)
    try:
        return opened("new", CREATE), os.mkdir("made"), os.mkfifo("fifo")
    finally:
        os.umask(before)


PATHS = [
    *("file", "file/", "file/.", "file/new", "full", "full/", "empty", "empty/.", "empty/.."),
    *("new", "new/", "absent/new", "absent/../file", "link", "link/", "door", "door/", "door/.."),
    *("dangling", "dangling/", "loop", "", ".", "locked", "closed/new", "x" * 256, "a/" * 2048),
]
ON_EACH_PATH = {
    "read": lambda path: opened(path, os.O_RDONLY),
    "write": lambda path: opened(path, O_WRONLY | os.O_TRUNC),
    "create": lambda path: opened(path, CREATE),
    "O_EXCL": lambda path: opened(path, CREATE | O_EXCL),
    "O_NOFOLLOW": lambda path: opened(path, O_NOFOLLOW),
    "create with O_NOFOLLOW": lambda path: opened(path, CREATE | O_NOFOLLOW),
    "O_DIRECTORY": lambda path: opened(path, O_DIRECTORY),
    "O_PATH": lambda path: opened(path, O_PATH | O_NOFOLLOW),
    "mkdir": os.mkdir,
    "rmdir": os.rmdir,
    "unlink": os.unlink,
    "symlink": lambda path: os.symlink("file", path),
    "link from": lambda path: call("link", path, "other"),
    "link to": lambda path: call("link", "full/inner", path),
    "rename from": lambda path: renamed(path, "other"),
    "rename a file to": lambda path: renamed("full/inner", path),
    "rename a folder to": lambda path: renamed("full/deep", path),
    "RENAME_NOREPLACE": lambda path: renamed("full/inner", path, NOREPLACE),
    "RENAME_EXCHANGE": lambda path: renamed("full/inner", path, EXCHANGE),
    "chmod": lambda path: os.chmod(path, 0o750),
    "truncate": lambda path: os.truncate(path, 2),
}
OTHERS = {
    "a folder into itself": lambda: renamed("full", "full/deep/new"),
    "a file onto itself": lambda: renamed("file", "file"),
    "a file onto its twin": lambda: (os.link("file", "twin"), renamed("file", "twin")),
    "both rename flags": lambda: renamed("file", "locked", NOREPLACE | EXCHANGE),
    "a link to nothing": lambda: os.symlink("", "new"),
    "a bad address": lambda: opened(ctypes.c_void_p(8), CREATE),
    "a closed folder descriptor": lambda: opened("new", CREATE, folder=999),
    "a file as a folder descriptor": lambda: opened("new", CREATE, folder=os.open("file", O_PATH)),
    "a folder descriptor": lambda: opened("new", CREATE, folder=os.open("full", O_PATH)),
    "an absolute path": lambda: opened(os.path.abspath("new"), CREATE, folder=999),
    "flags are kept": lambda: opened("file", O_RDWR | O_APPEND | os.O_NONBLOCK | os.O_CLOEXEC),
    "writable though made read-only": lambda: os.write(os.open("new", CREATE, 0o444), b"text"),
    "a FIFO with no reader": lambda: (os.mkfifo("fifo"), opened("fifo", O_WRONLY | os.O_NONBLOCK)),
    "a name that is not text": lambda: opened(b"\xff\n", CREATE),
    "a negative length": lambda: os.truncate("file", -1),
    "times": lambda: (os.utime("file", ns=(5, 7)), os.stat("file").st_mtime_ns),
    "a link's times": lambda: (
        os.utime("link", (5, 7), follow_symlinks=False),
        os.lstat("link").st_mtime,
    ),
    "fchmod": lambda: os.fchmod(os.open("file", os.O_RDONLY), 0o600),
    "chown to its owner": lambda: os.chown("file", os.getuid(), os.getgid()),
    "O_TMPFILE": named_later,
    "reopened once removed": reopened_once_removed,
    "the lowest descriptor": lowest_descriptor,
    "in a removed folder": in_a_removed_folder,
    "interrupted": interrupted,
    "umask": with_umask,
}


def furnish():
    for folder in ("empty", "full/deep", "closed"):
        os.makedirs(folder)
    for file in ("file", "full/inner", "locked"):
        Path(file).write_text(file)
    links = {"link": "file", "door": "full/deep", "dangling": "nowhere", "loop": "loop"}
    for link, target in links.items():
        os.symlink(target, link)
    os.chmod("locked", 0o444)
    os.chmod("closed", 0o555)


def contents(folder):
    found = {str(it.relative_to(folder)): it.lstat() for it in folder.rglob("*")}
    return {
        f"{name} {stat.filemode(it.st_mode)} {stat.S_ISREG(it.st_mode) and it.st_size}"
        for name, it in found.items()
    }


def outcome(attempt):
    """The result, and what changed. A folder that is as it was serves the next attempt too."""
    global folder
    os.chdir(folder)
    try:
        result = repr(attempt())
    except OSError as error:
        result = errno.errorcode[error.errno]
    os.closerange(3, 16)
    if changed := sorted(contents(folder) ^ furnished):
        folder = new_folder()
    return [result, *changed]


def new_folder():
    (new := top / str(len(os.listdir(top)))).mkdir()
    os.chdir(new)
    furnish()
    return new


os.umask(0o022)
(top := Path("odd").absolute()).mkdir()
folder = new_folder()
furnished = contents(folder)
attempts = {
    f"{name} {path[:20]!r}": lambda attempt=attempt, path=path: attempt(path)
    for name, attempt in ON_EACH_PATH.items()
    for path in PATHS
}
print(json.dumps({name: outcome(attempt) for name, attempt in (attempts | OTHERS).items()}))
