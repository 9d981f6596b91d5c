"""A bundle's C, compiled and run against the RTL, behind a write-back cache."""

import ctypes
import re
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path

import numpy as np

import gemmate.flows.bundle
from gemmate.devices.verilator.build import harness_library
from gemmate.devices.verilator.simulator import Simulator
from gemmate_hw.spec.job import JOB_ALIGN_BYTES as LINE_BYTES

C99 = ("-std=c99", "-pedantic", "-Wconversion", "-Wshadow", "-O1")
BASE = 0x7654_3240
WAIT_CYCLES = 1000
"""They count as a microsecond."""

_HEADER = (Path(gemmate.flows.bundle.__file__).parent / "driver.h").read_text()
Result = IntEnum("Result", ["OK", *re.findall(r"^  GEMMATE_ERROR_(\w+)", _HEADER, re.M)], start=0)
_HOOKS = {
    "read": CFUNCTYPE(c_uint32, c_void_p, c_uint32),
    "write": CFUNCTYPE(None, c_void_p, c_uint32, c_uint32),
    "flush": CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t),
    "invalidate": CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t),
    "wait": CFUNCTYPE(c_uint32, c_void_p, c_uint32),
}


class Platform(ctypes.Structure):
    _fields_ = (("context", c_void_p), *_HOOKS.items())


class Memory(ctypes.Structure):
    _fields_ = (("pointer", c_void_p), ("bus_address", c_uint64), ("size_bytes", c_size_t))


class Job(ctypes.Structure):
    _fields_ = (
        ("timeout_microseconds", c_uint32),
        ("cycles", c_uint64),
        *((name, c_uint32) for name in ("cause", "stage", "index", "core")),
        ("private", c_uint64 * 16),
    )


def sources(folder, *, without="linux|xilinx|selftest"):
    """A compiler's arguments for a folder's C and assembly."""
    paths = [p for p in sorted(folder.glob("*.[cS]")) if not re.search(f"_({without})", p.name)]
    language = {".c": "c", ".S": "assembler-with-cpp"}
    return ["-I", folder, *(word for p in paths for word in ("-x", language[p.suffix], p))]


def build(compile_cxx, folder, *more, without="linux|xilinx|selftest"):
    """A shared library of the folder's bundles. ``more`` are flags and C files."""
    library, bench = folder / "firmware.so", Path(__file__).with_suffix(".c")
    arguments = [*sources(folder, without=without), "-x", "c", bench, *more]
    compile_cxx(*C99, "-shared", "-fPIC", "-Wl,-Bsymbolic", *arguments, "-o", library)
    firmware = ctypes.CDLL(str(library))
    assert c_size_t.in_dll(firmware, "bench_job_bytes").value <= ctypes.sizeof(Job)
    return firmware


def noise(size_bytes, seed):
    """Bytes that start on a line."""
    spare = np.random.default_rng(seed).integers(0, 256, size_bytes + LINE_BYTES, np.uint8)
    return spare[-spare.ctypes.data % LINE_BYTES :][:size_bytes]


class Board:
    """The processor sees ``cache``, and the accelerator ``dram``. Both start as noise.

    The cache holds every line until it is invalidated, and evicts a dirty one at the worst time:
    just after the job. ``log`` has each flush and invalidate, with its offset and size.
    """

    def __init__(self, firmware, config, size_bytes=1 << 18, base=BASE, cache=None):
        self.firmware, self.base, self.log = firmware, base, []
        self.cache = noise(size_bytes, 0) if cache is None else cache
        self.dram, self.clean = noise(len(self.cache), 1), self.cache.copy()
        self.rtl = Simulator(config, harness_library(config))
        self._attached = self.rtl.attached(self.dram, base)
        self._attached.__enter__()
        self.platform = Platform(None, *(self._hook(*hook) for hook in _HOOKS.items()))
        self.memory = Memory(self.cache.ctypes.data, base, len(self.cache))
        for name, value in {"bench_platform": self.platform, "bench_memory": self.memory}.items():
            ctypes.pointer(type(value).in_dll(firmware, name))[0] = value

    def read(self, offset):
        return self.rtl.read(offset)

    def write(self, offset, value):
        self.rtl.write(offset, value)

    def wait(self, _limit):
        self.rtl.pause(WAIT_CYCLES)
        return 1

    def flush(self, start, size_bytes):
        span = self._span("flush", start, size_bytes)
        self.dram[span] = self.clean[span] = self.cache[span]
        return 0

    def invalidate(self, start, size_bytes):
        cache, clean, dram = (
            x.reshape(-1, LINE_BYTES) for x in (self.cache, self.clean, self.dram)
        )
        dirty = (cache != clean).any(1)
        dram[dirty] = clean[dirty] = cache[dirty]
        span = self._span("invalidate", start, size_bytes)
        self.cache[span] = self.clean[span] = self.dram[span]
        return 0

    def _span(self, what, start, size_bytes):
        offset = start - self.cache.ctypes.data
        assert offset % LINE_BYTES == size_bytes % LINE_BYTES == 0
        assert 0 <= offset < offset + size_bytes <= len(self.cache)
        self.log.append((what, offset, size_bytes))
        return slice(offset, offset + size_bytes)

    def _hook(self, name, kind):
        return kind(lambda _context, *arguments: getattr(self, name)(*arguments))


class Model:
    """The driver's calls on one job, with the .bin files read from their folder."""

    def __init__(self, board, folder, name, prefix="gemmate"):
        self.board, self.job, self._name, self._prefix = board, Job(), name, prefix
        self.image, self.input, self.expected = (
            np.fromfile(folder / f"{prefix}_{kind}_{name}.bin", np.uint8)
            for kind in ("image", "input", "expected")
        )
        self.header = (folder / f"{prefix}_model_{name}.h").read_text()

    def macro(self, ending):
        return re.search(rf"^#define \w+_{ending} \(?(\S+?)[uf)]?( /\*.*)?$", self.header, re.M)[1]

    def load(self, image=None, **changes):
        fields = {name: getattr(self.board.memory, name) for name, _ in Memory._fields_}
        model = c_int.in_dll(self.board.firmware, f"{self._prefix}_model_{self._name}")
        arguments = byref(self.board.platform), byref(Memory(**fields | changes)), byref(model)
        return self._call("load", *arguments, *_sized(self.image if image is None else image))

    def set_input(self, index, array):
        return self._call("set_input", index, *_sized(array))

    def run(self):
        return self._call("run")

    def get_output(self, index, array):
        return self._call("get_output", index, *_sized(array))

    def self_test(self):
        return self._call("self_test", *_sized(self.input), *_sized(self.expected))

    def infer(self, *inputs):
        """Each output, flat, in the type that the header gives."""
        for index, array in enumerate(inputs):
            assert self.set_input(index, np.ascontiguousarray(array)) is Result.OK
        assert self.run() is Result.OK
        outputs = []
        for index in range(len(re.findall(r"_OUTPUT\d+_TYPE", self.header))):
            dtype = self.macro(f"OUTPUT{index}_TYPE").replace("float", "float32").removesuffix("_t")
            outputs.append(np.zeros(int(self.macro(f"OUTPUT{index}_ITEMS")), dtype))
            assert self.get_output(index, outputs[-1]) is Result.OK
        return outputs

    def _call(self, name, *arguments):
        function = getattr(self.board.firmware, f"{self._prefix}_{name}")
        return Result(function(byref(self.job), *arguments))


def _sized(array):
    return array.ctypes, c_size_t(array.nbytes)
