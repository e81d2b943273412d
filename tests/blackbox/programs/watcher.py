"""Prints each name that inotify reports in the folders that it is given, as a dev server would."""

import ctypes
import os
import struct
import sys

CLOSE_WRITE, MOVED_TO, DELETE = 0x8, 0x80, 0x200

libc = ctypes.CDLL(None)
events = libc.inotify_init()
folders = {
    libc.inotify_add_watch(events, folder.encode(), CLOSE_WRITE | MOVED_TO | DELETE): folder
    for folder in sys.argv[1:]
}
print("watching")
while data := os.read(events, 1 << 16):
    while data:
        watch, _, _, length = struct.unpack_from("iIII", data)
        name, data = data[16 : 16 + length].rstrip(b"\0").decode(), data[16 + length :]
        print(os.path.normpath(f"{folders[watch]}/{name}"))
