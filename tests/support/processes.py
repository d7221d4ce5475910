import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while True:
        asked = time.process_time()
        if found := condition():
            break
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(min(max(0.05, 15 * (time.process_time() - asked)), 0.25))  # Asking has a cost.
    return found


def family(process, title=""):
    """The live descendants of a process that we started, whose command holds `title`."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(child.cmdline()):
                    found.append(child)
    return found


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_family(process):
    if process.poll() is None:
        for member in [*family(process), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def command(*arguments, **settings):
    overrides = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    return [str(BIN / "raypipe"), *map(str, arguments), *overrides]


def cli(*arguments, **settings):
    return subprocess.run(command(*arguments, **settings), capture_output=True, text=True)


def launch(arguments, **options):
    """Start a command that obeys Ctrl-C even if the tests run in a background job."""
    return subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )
