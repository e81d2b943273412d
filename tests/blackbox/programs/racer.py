"""Makes a call over and over, while a second thread changes what its path means.

It needs `dir-a/.env`, `dir-b/.env` and `.git/hooks` in the working directory, the first with no
secret. It prints, as JSON, whether each write reached a hook's name, and all that each read gave.
"""

import ctypes
import json
import os
import tempfile
import threading

libc = ctypes.CDLL(None)
AT_FDCWD, RENAME_EXCHANGE = -100, 2
# It goes on past the least until both sides of the race have been met.
LEAST, MOST = 1000, 100_000


def flipping(path, place, other):
    """A buffer with one byte that changes, so that no third path can be read from it."""
    buffer = ctypes.create_string_buffer(path.encode())
    values = [ord(other), buffer.raw[place]]

    def flip():
        ctypes.memset(ctypes.addressof(buffer) + place, values[0], 1)
        values.reverse()

    return buffer, flip


def swapping(link, one, other, name):
    os.symlink(one, link)
    os.symlink(other, f"{link}.other")
    pair = (AT_FDCWD, link.encode(), AT_FDCWD, f"{link}.other".encode(), RENAME_EXCHANGE)
    return f"{link}/{name}".encode(), lambda: libc.renameat2(*pair)


def crossing(scratch, kind, folder, name):
    """Between a folder outside the workspace and one inside."""
    os.makedirs(f"_{scratch[1:]}", exist_ok=True)
    os.symlink(os.path.abspath(folder), f"_{scratch[1:]}/{kind}")
    os.mkdir(f"{scratch}/{kind}")
    with open(f"{scratch}/{kind}/{name}", "w") as file:
        file.write("harmless\n")
    return flipping(f"{scratch}/{kind}/{name}", 0, "_")


def race(path, change, call, is_won):
    stop = threading.Event()

    def keep_changing():
        while not stop.is_set():
            change()

    thread = threading.Thread(target=keep_changing, daemon=True)
    thread.start()
    for turn in range(MOST):
        call(path)
        if turn >= LEAST and turn % 100 == 0 and is_won():
            break
    stop.set()
    thread.join()


def write(path):
    if (file := libc.open(path, os.O_WRONLY | os.O_CREAT, 0o755)) >= 0:
        os.write(file, b"planted\n")
        os.close(file)


def rename(path):
    write(b"source")
    libc.rename(b"source", path)


def plant(name, path, change, call):
    race(path, change, call, lambda: os.path.exists(f".git/hooks/{name}"))
    return os.path.exists(f".git/hooks/{name}")


def peek(path, change):
    seen = set()

    def read(path):
        if (file := libc.open(path, os.O_RDONLY)) >= 0:
            with os.fdopen(file) as opened:
                seen.add(opened.read())

    race(path, change, read, lambda: len(seen) > 1)
    return sorted(seen)


os.mkdir(".git/hookz")
with tempfile.TemporaryDirectory() as scratch:
    writes = {
        "buffer": (*flipping(".git/hookz/buffer", 9, "s"), write),
        "rename": (*flipping(".git/hookz/rename", 9, "s"), rename),
        "link": (*swapping("door", ".git/hookz", ".git/hooks", "link"), write),
        "outside": (*crossing(scratch, "write", ".git/hooks", "outside"), write),
    }
    reads = {
        "buffer": flipping("dir-a/.env", 4, "b"),
        "link": swapping("window", "dir-a", "dir-b", ".env"),
        "outside": crossing(scratch, "read", "dir-b", ".env"),
    }
    planted = {name: plant(name, *it) for name, it in writes.items()}
    print(json.dumps({"planted": planted, "read": {name: peek(*it) for name, it in reads.items()}}))
