"""Functions for a sandbox process to import and run."""

import os
import time
from pathlib import Path


def pid():
    return os.getpid()


def pid_after(seconds):
    time.sleep(seconds)
    return os.getpid()


def spin(pid_file):
    own_file = Path(f"{pid_file}.{os.getpid()}")  # Several processes may spin at once.
    own_file.write_text(str(os.getpid()))
    own_file.rename(pid_file)
    return 9**999999999  # C code, which no Python signal handler could end


def allocate(num_bytes):
    bytearray(b"x") * num_bytes
    return os.getpid()


def die(signal_number):
    os.kill(os.getpid(), signal_number)
