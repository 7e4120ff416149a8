"""Runs the nybble command with all that only Unix has hidden from nybble's own code.

    python without_unix.py ARGUMENT...

The standard library and other packages still see the real system, on which they depend.
"""

import builtins
import mmap
import os
import re
import runpy
import select
import signal
import sys
import time
import types

UNIX_MODULES = {"curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "termios"}
UNIX_NAMES = {
    os: r"sched_.*|posix_.*|p(read|write)v?|(sys|f?path)conf|confstr|f?statvfs|fork.*|uname|nice"
    r"|register_at_fork|get(loadavg|priority|e?[ug]id|pgid|pgrp)|killpg|setsid|wait[34]?|mkfifo"
    r"|memfd_create|openpty|O_(NONBLOCK|CLOEXEC|DIRECT|DIRECTORY|NOFOLLOW)",
    mmap: r"(MADV|MAP|PROT)_.*",
    select: r"select|e?poll",  # Windows can select only sockets
    signal: r"SIG(?!_|ABRT|FPE|ILL|INT|SEGV|TERM).*|alarm|pause|[gs]etitimer|pthread_.*",
    time: r"clock_.*|CLOCK_.*|pthread_.*|tzset",
    sys: r"[gs]etdlopenflags",
}
# Not "win32", which would send nybble to kernel32.
DISGUISES = {(sys, "platform"): "unknown", (os, "name"): "nt"}

get_frame, real_import = sys._getframe, builtins.__import__


def is_nybble_asking():
    package = get_frame(2).f_globals.get("__package__") or ""
    return package.partition(".")[0] == "nybble"


class Disguised(types.ModuleType):
    def __getattribute__(self, name):
        if self in UNIX_NAMES and is_nybble_asking():  # importlib gives new modules the type of sys
            if re.fullmatch(UNIX_NAMES[self], name):
                raise AttributeError(f"only Unix has {name}")
            if (self, name) in DISGUISES:
                return DISGUISES[self, name]
        return super().__getattribute__(name)


def guarded_import(name, globals=None, locals=None, fromlist=(), level=0):
    if level == 0 and name in UNIX_MODULES and is_nybble_asking():
        raise ModuleNotFoundError(f"only Unix has {name}")
    return real_import(name, globals, locals, fromlist, level)


def hide_unix():
    for module in UNIX_NAMES:
        module.__class__ = Disguised
    builtins.__import__ = guarded_import


if __name__ == "__main__":
    hide_unix()
    runpy.run_module("nybble", run_name="__main__", alter_sys=True)
