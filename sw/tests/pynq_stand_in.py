"""PYNQ's API, on the RTL. It needs only numpy, so it also serves a board's own Python.

It follows PYNQ 3.0.1 and 3.1, and takes the stricter where they differ. The processor's cache is
the worst that a write-back cache can be: it holds every line of a cacheable buffer for ever, and
writes a dirty one back only when it is flushed, or just after the accelerator has written.
"""

import json
import struct
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType, SimpleNamespace
from xml.etree import ElementTree

import numpy as np

from gemmate.devices.bitstream import Description
from gemmate.devices.verilator.simulator import Simulator
from gemmate_hw.spec.config import config_from_dict, config_to_dict
from gemmate_hw.spec.job import DESCRIPTOR, DESCRIPTOR_BYTES, REGION
from gemmate_hw.spec.registers import BANK_BYTES, REGISTERS

LINE, PAGE = 64, 4096
CONTROL_ADDRESS = 0xA000_0000
LOCK_SECONDS = 0.005
AFIS = {
    "aarch64": {0xFD36_0000 + 0x1_0000 * port: (0x3B0, 0x3B0) for port in range(6)},
    "armv7l": {0xF800_8000 + 0x1000 * port: (0, 0xF00) for port in range(4)},
}
"""The read and write control registers of the processor's ports, at 0 and 0x14, out of reset."""
ACCESS_CYCLES = 400
"""The accelerator goes on while Python reads a register."""
RAILS = {"INT": (0.25, 1.0), "AUX": (0.125, 0.125), "PSDDR": (0.5, 0.75), "3V3": (2.0, 2.0)}
"""Made-up watts, while idle and while a job runs."""
NAMES = {register.offset: name for name, register in REGISTERS.items()}
_PREAMBLE = bytes.fromhex("0009 0ff0 0ff0 0ff0 0ff0 00 0001")


def write_bitstream(path, config, library, *, described=None, **description):
    """The files that Vivado would leave. ``described`` is a config for the .json to claim."""
    path, top = Path(path), config.module_prefix
    data = json.dumps({"config": config_to_dict(config), "library": str(library)}).encode()
    texts = zip(b"abcd", (b"top;UserID=0\0", b"part\0", b"date\0", b"time\0"), strict=True)
    head = b"".join(struct.pack(">BH", key, len(text)) + text for key, text in texts)
    path.write_bytes(_PREAMBLE + head + struct.pack(">cI", b"e", len(data)) + data)
    path.with_suffix(".hwh").write_text(
        '<MODULES><MODULE INSTANCE="leds" VLNV="xilinx.com:ip:axi_gpio:2.0" BASE="0xA0010000"/>'
        f'<MODULE INSTANCE="{top}" VLNV="xilinx.com:module_ref:{top}:1.0" '
        f'BASE="{CONTROL_ADDRESS:#x}"/></MODULES>'
    )
    usual = {"board": "ultra96", "reference_mhz": 100, "power_rails": ("INT", "AUX", "PSDDR")}
    made = Description(config=described or config, **usual | description)
    path.with_suffix(".json").write_text(made.to_json())
    return path


class Allocation:
    def __init__(self, board, offset, size, cacheable):
        self.board, self.offset, self.cacheable = board, offset, cacheable
        self.dram = board.dram[offset : offset + size + -size % PAGE]
        self.seen = self.dram.copy() if cacheable else self.dram
        self.clean = self.seen.copy()
        self.touched = np.zeros(len(self.dram) // LINE, bool)

    def holds(self, offset):
        return 0 <= offset - self.offset < len(self.dram)

    def write_back(self):
        dirty = self.touched | (self.seen != self.clean).reshape(-1, LINE).any(axis=1)
        if self.cacheable:
            self.dram.reshape(-1, LINE)[dirty] = self.seen.reshape(-1, LINE)[dirty]
        self.clean[:], self.touched[:] = self.seen, False

    def invalidate(self):
        self.seen[:] = self.clean[:] = self.dram
        self.touched[:] = False


class Buffer(np.ndarray):
    def __array_finalize__(self, parent):
        self.allocation, self.owns = getattr(parent, "allocation", None), False

    @property
    def device_address(self):
        return self._live().board.base + self.allocation.offset + self._start(self)

    def __setitem__(self, key, value):
        allocation, target = self._live(), np.asarray(self)[key]
        start = self._start(target)
        allocation.touched[start // LINE : -(-(start + target.nbytes) // LINE)] = True
        allocation.board.counts["bytes written"] += target.nbytes
        super().__setitem__(key, value)

    def __getitem__(self, key):
        self._live()
        return super().__getitem__(key)

    def flush(self):
        self._live().board.synchronise("flush", self.allocation, self.allocation.write_back)

    def invalidate(self):
        self._live().board.synchronise("invalidate", self.allocation, self.allocation.invalidate)

    def freebuffer(self):
        if self.owns:
            board = self._live().board
            with board.lock:
                assert not board.uses(self.allocation), "a buffer was freed under a job"
                board.allocations.remove(self.allocation)
            self.allocation.seen[:], self.owns = 0xDD, False

    def _live(self):
        assert self.allocation in self.allocation.board.allocations, "a freed buffer was used"
        return self.allocation

    def _start(self, view):
        return view.ctypes.data - self.allocation.seen.ctypes.data


class Board:
    """``counts`` has bytes and calls. The ``skipped``-th flush or invalidate does nothing.

    ``tamper(name, value)`` gives what a register reads as, until the FPGA is programmed again.
    """

    def __init__(self, pool_bytes=1 << 22, base=0x7800_0000):
        self.dram = np.random.default_rng(0).integers(1, 256, pool_bytes, np.uint8)
        self.base, self.allocations, self.counts = base, [], Counter()
        self.synchronised, self.skipped, self.written = [], None, []
        self.tamper, self.timeout_cycles, self.after_job = None, None, None
        self.clocks, self.loaded_mhz, self.rails = SimpleNamespace(fclk0_mhz=50), 99.999, RAILS
        self.simulator, self.answers, self.cores = None, True, 1
        self.jobs = {}
        """By core, the allocations that a job uses, until its end has been read."""
        self._attachment, self.lock = ExitStack(), threading.RLock()
        self.spans, self.in_use, self.qos = [], [], []
        """The latest job's regions and their allocations, and each job's `qos` register."""
        self.ps = SimpleNamespace(CPU_ARCH="aarch64")
        self.afis = {
            address + offset: value
            for ports in AFIS.values()
            for address, values in ports.items()
            for offset, value in zip((0, 0x14), values, strict=True)
        }

    def module(self, file):
        """What `import pynq` gives."""
        module = ModuleType("pynq")
        vars(module).update(self.api(), __file__=str(file))
        return module

    def api(self):
        return {
            "Overlay": self._overlay,
            "Bitstream": SimpleNamespace(download=lambda _, parser: self._program(parser.path)),
            "MMIO": self._mmio,
            "Clocks": self.clocks,
            "ps": self.ps,
            "allocate": self._allocate,
            "get_rails": self._get_rails,
        }

    @property
    def running(self):
        return bool(self.jobs)

    def is_busy(self, core=None):
        if core is None:
            return any(map(self.is_busy, range(self.cores)))
        with self.lock:
            status = self.simulator.read(core * BANK_BYTES + REGISTERS["status"].offset)
        return bool(REGISTERS["status"].layout.unpack(status)["busy"])

    def uses(self, allocation):
        return any(allocation in used and self.is_busy(core) for core, used in self.jobs.items())

    def synchronise(self, kind, allocation, action):
        if len(self.synchronised) != self.skipped:
            action()
        self.synchronised.append(kind)
        self.counts[f"bytes to {kind}"] += len(allocation.dram)

    def _overlay(self, bitfile_name, download=True):
        if not isinstance(bitfile_name, str):
            raise TypeError("Bitstream name has to be a string.")
        path = Path(bitfile_name)
        cells = {
            cell.get("INSTANCE"): {"type": cell.get("VLNV"), "phys_addr": int(cell.get("BASE"), 16)}
            for cell in ElementTree.parse(path.with_suffix(".hwh")).getroot()
        }
        overlay = SimpleNamespace(ip_dict=cells, download=lambda: self._download(path))
        overlay.parser = SimpleNamespace(path=path)
        if download:
            overlay.download()
        return overlay

    def _download(self, path):
        self.clocks.fclk0_mhz = self.loaded_mhz
        self._program(path)

    def _program(self, path):
        data = path.read_bytes()
        held = json.loads(data[data.index(b'{"config"') :])
        self._attachment.close()
        self.simulator = Simulator(config_from_dict(held["config"]), Path(held["library"]))
        self._locked_mhz, self.tamper, self.jobs = self.clocks.fclk0_mhz, None, {}
        self.cores = held["config"]["cores"]
        self._locked_at = time.monotonic() + LOCK_SECONDS
        self.counts["downloads"] += 1

    def _mmio(self, base_addr, length=4):
        if base_addr in AFIS[self.ps.CPU_ARCH]:
            return SimpleNamespace(
                read=lambda offset: self.afis[base_addr + offset],
                write=lambda offset, data: self.afis.update({base_addr + offset: data}),
            )
        assert base_addr == CONTROL_ADDRESS, "an access to an address with no slave hangs the board"

        def access(offset):
            if offset % 4:
                raise MemoryError("Unaligned access: offset must be multiple of 4.")
            assert offset < length
            assert time.monotonic() >= self._locked_at, "the design is in reset, and never answers"
            assert self.clocks.fclk0_mhz == self._locked_mhz, "the MMCM may have lost its lock"
            self.simulator.pause(ACCESS_CYCLES)
            return NAMES[offset % BANK_BYTES]

        def read(offset=0):
            with self.lock:
                name, value = access(offset), self.simulator.read(offset)
                core = offset // BANK_BYTES
                if core in self.jobs and name == "jobs_ended" and not self.is_busy(core):
                    self._end_job(core)
            return self.tamper(name, value) if self.tamper else value

        def write(offset, data):
            if type(data) is not int:
                raise ValueError("Data type must be int or bytes.")
            with self.lock:
                self.written.append(name := access(offset))
                if name == "job":
                    self._start_job(offset // BANK_BYTES, (data - self.base) % (1 << 32))
                self.simulator.write(offset, data)

        return SimpleNamespace(read=read, write=write)

    def _start_job(self, core, offset):
        words = self.dram[offset:][4 * DESCRIPTOR.words : DESCRIPTOR_BYTES].reshape(
            -1, 4 * REGION.words
        )
        regions = (REGION.unpack(int.from_bytes(row.tobytes(), "little")) for row in words)
        self.spans = [(x["base"] - self.base, x["size_bytes"]) for x in regions if x["size_bytes"]]
        head = self.dram[offset:][: 4 * DESCRIPTOR.words].tobytes()
        code = DESCRIPTOR.unpack(int.from_bytes(head, "little"))["code_address"] - self.base
        starts = [offset, code, *(start for start, _ in self.spans)]
        bank = core * BANK_BYTES
        self.qos.append(self.simulator.read(bank + REGISTERS["qos"].offset))
        if not self.is_busy():
            self._attachment.close()
            dram = self.dram if self.answers else self.dram[:0]
            self._attachment.enter_context(self.simulator.attached(dram, self.base))
        timeout_cycles = self.timeout_cycles or 1 << 20
        self.simulator.write(bank + REGISTERS["timeout_cycles"].offset, timeout_cycles)
        self.in_use = [x for x in self.allocations if any(map(x.holds, starts))]
        self.jobs[core] = self.in_use

    def _end_job(self, core):
        for allocation in self.jobs.pop(core):  # Another thread may be writing the rest.
            allocation.write_back()
        if self.after_job:
            self.after_job()

    def _allocate(self, shape, dtype="u4", cacheable=0):
        size, offset = int(np.prod(shape)) * np.dtype(dtype).itemsize, 0
        for taken in sorted(self.allocations, key=lambda allocation: allocation.offset):
            if offset + size <= taken.offset:
                break
            offset = taken.offset + len(taken.dram)
        if not 0 < size <= len(self.dram) - offset:
            raise RuntimeError("Allocate failed: 4294967295")
        self.allocations.append(allocation := Allocation(self, offset, size, cacheable))
        self.counts["allocations"] += 1
        buffer = allocation.seen[:size].view(dtype).reshape(shape).view(Buffer)
        buffer.allocation, buffer.owns = allocation, True
        return buffer

    def _get_rails(self):
        board = self

        class Sensor:
            def __init__(self, watts):
                self.watts = watts

            @property
            def value(self):
                return self.watts[board.running]

        rails = {name: SimpleNamespace(power=Sensor(watts)) for name, watts in self.rails.items()}
        return rails | {"temp1": SimpleNamespace(power=None)}
