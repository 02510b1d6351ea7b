"""The preloaded library's own functions, and the counts and host waits that tests read through them."""

import contextlib
import ctypes
import os
import traceback
from collections import Counter
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_long, c_size_t, c_uint, c_void_p


class Access(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("size", c_size_t), ("writes", c_bool))


def _bind(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((f"null_gpu_{name}", ctypes.CDLL("libcuda.so.1")))


Work, _Reader, _Listener = CFUNCTYPE(None), CFUNCTYPE(None, c_char_p, c_long), CFUNCTYPE(None, c_char_p)
belongs_to_graph = _bind("belongs_to_graph", c_bool, c_void_p)
declare = _bind("declare", c_char_p, c_void_p, c_char_p, ctypes.POINTER(Access), c_size_t)
holds_numbers = _bind("holds_numbers", c_bool, c_void_p)
launch = _bind("launch", c_uint, c_void_p, c_char_p, c_uint, c_uint, c_uint)
record = _bind("record", None, c_void_p, Work)
set_inside_operator = _bind("set_inside_operator", c_bool, c_bool)
start_trace, stop_trace = _bind("start_trace", None), _bind("stop_trace", c_char_p)
trace = _bind("trace", None, c_char_p, c_void_p, c_char_p)
_listen_for_waits = _bind("listen_for_waits", None, _Listener)
_read_counts = _bind("read_counts", None, _Reader)


def computes_everything():
    return "NULL_GPU_NO_NUMBERS" not in os.environ


def counts(*, detailed=False):
    """What this process has asked of the device so far: launch, copy, collective, wait, fault and so on.

    Subtract two for a span of work. `detailed` counts each kernel, collective and fault by its name.
    """
    found = Counter()

    def add(what, number):
        found[what.decode() if detailed else what.decode().split()[0]] += number

    _read_counts(_Reader(add))
    return found


@contextlib.contextmanager
def host_waits():
    """A list that gets the Python stack of each wait for the device inside the block, on any thread."""
    waits = []

    @_Listener
    def note(what):
        frames = [frame for frame in traceback.extract_stack() if "/null_gpu/" not in frame.filename]
        waits.append(f"The host waits {what.decode()}:\n{''.join(traceback.format_list(frames[-8:]))}")

    _listen_for_waits(note)
    try:
        yield waits
    finally:
        _listen_for_waits(_Listener())
