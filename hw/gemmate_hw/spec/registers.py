"""The control port's registers, and the causes of a fault."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum

from .bitfields import WORD_BITS, WORD_BYTES, Field, Format
from .geometry import MAX_CORES, PORT_STAGES, QUEUES, Stage

CONTROL_ADDRESS_BITS = 12
BANK_BYTES = (1 << CONTROL_ADDRESS_BITS) // MAX_CORES
"""Each core has a copy of the registers, its *bank*. They lie this far apart."""
MAGIC = int.from_bytes(b"GMMT", "big")
JOB_QUEUE_DEPTH = 8
MARK_DEPTH = 512
DEFAULT_TIMEOUT_CYCLES = 1 << 20
"""3 ms at 333 MHz: far longer than a busy DRAM takes, or the slowest simulated one."""
QOS_BITS = 4
MAX_QOS = (1 << QOS_BITS) - 1


class Cause(IntEnum):
    """Why a job stopped."""

    NONE = 0
    DESCRIPTOR = 1
    FINGERPRINT = 2
    ILLEGAL = 3
    TOKEN = 4
    REGION = 5
    BUFFER = 6
    SLVERR = 7
    DECERR = 8
    ABORT = 9
    TIMEOUT = 10
    FULL = 11
    DEADLOCK = 12


CAUSES = {
    Cause.NONE: "no fault",
    Cause.DESCRIPTOR: (
        "the job descriptor has a wrong version, too many cores, or a misplaced address"
    ),
    Cause.FINGERPRINT: "the job was built for other hardware",
    Cause.ILLEGAL: "an illegal instruction",
    Cause.TOKEN: "a token that can never be met",
    Cause.REGION: "a transfer outside its region",
    Cause.BUFFER: "an access outside a buffer",
    Cause.SLVERR: "the memory answered SLVERR",
    Cause.DECERR: "the memory answered DECERR",
    Cause.ABORT: "the host aborted the job",
    Cause.TIMEOUT: "a memory port does not answer",
    Cause.FULL: "the job queue was full, so a job was refused",
    Cause.DEADLOCK: "the job's cores all wait for each other",
}

STATUS = Format(
    (
        Field("busy", 1, "A job is running or queued", bool),
        Field("full", 1, "The job queue is full", bool),
        Field("fault", 1, "A job stopped on a fault; no other starts until it is cleared", bool),
        Field("refused", 1, "The full queue refused a job; the others go on", bool),
        Field("silent", max(PORT_STAGES), "A bit for each memory port that is past its timeout"),
        Field("lent", 1, "The core works on a job of core 0's", bool),
    )
)
COMMAND = Format(
    (
        Field("abort", 1, "Stop the oldest job that has work left, once its open bursts end", bool),
        Field("clear", 1, "Clear the fault", bool),
        Field("clear_refused", 1, "Clear `status.refused`", bool),
    )
)
IRQ = Format(
    (
        Field("done", 1, "A job has ended, well or not", bool),
        Field("timeout", 1, "A memory port has passed its timeout", bool),
    )
)
FAULT = Format(
    (
        Field("cause", 8, "What happened", Cause),
        Field("stage", 8, "Where", Stage),
        Field("core", 8, "In which of the job's cores, counted from its first"),
    )
)
QOS = Format(
    tuple(
        Field(f"port{port}", QOS_BITS, f"`ARQOS` and `AWQOS` of port {port}")
        for port in range(max(PORT_STAGES))
    )
)


class Access(Enum):
    READ = "read"
    WRITE = "write"
    BOTH = "read, write"


@dataclass(frozen=True)
class Register:
    """32 bits at ``offset`` bytes."""

    name: str
    offset: int
    access: Access
    doc: str
    format: Format | None = None

    @property
    def layout(self) -> Format:
        """Its fields. A plain number is one field, named as the register is."""
        return self.format or Format((Field(self.name, WORD_BITS, self.doc),))


def _counters() -> dict[str, str]:
    counters = {}
    for stage in Stage:
        name = stage.name.lower()
        held = "for room in a queue" if stage is Stage.FETCH else "idle, for a token"
        counters[f"{name}_busy_cycles"] = f"Cycles in which {name} had work in hand"
        counters[f"{name}_stall_cycles"] = f"Cycles in which {name} waited {held}"
    for port in range(max(PORT_STAGES)):
        counters[f"port{port}_read_bytes"] = f"Bytes in the beats that port {port} read"
        counters[f"port{port}_write_bytes"] = f"Bytes in the beats that port {port} wrote"
    return counters


COUNTERS = _counters()
"""Registers that start from 0 with each job, and wrap at 32 bits."""


def _registers() -> dict[str, Register]:
    read, write, both = Access.READ, Access.WRITE, Access.BOTH
    rows: list[tuple[str, Access, str, Format | None]] = [
        ("magic", read, f"0x{MAGIC:08X}", None),
        ("fingerprint", read, "Identifies the config and the encoding", None),
        ("status", read, "State of the job queue", STATUS),
        ("command", write, "Write a 1 to act", COMMAND),
        ("job", write, "Queue the descriptor at this address; SLVERR if the queue is full", None),
        ("job_high", both, "The upper half of the address in later writes to `job`", None),
        ("jobs_queued", read, "Jobs accepted since reset", None),
        ("jobs_ended", read, "Jobs ended since reset, in order, well or not", None),
        ("irq_enable", both, "Events that drive `interrupt` high", IRQ),
        ("irq_status", both, "Events that have happened; write a 1 to clear", IRQ),
        ("fault", read, "The fault that has not been cleared", FAULT),
        ("fault_index", read, "Its instruction, counted in that queue (fetch: the stream)", None),
        ("timeout_cycles", both, "How long a memory port may be silent; 0 for ever", None),
        ("qos", both, "Each memory port's priority. A job keeps what it started with", QOS),
        ("cycles_low", read, "Cycles of the latest job, from its start to its end", None),
        ("cycles_high", read, "The upper half of that", None),
        ("marks", read, f"Marks of the latest job not yet read; {MARK_DEPTH} are kept", None),
        ("mark", read, "Takes the oldest mark: `cycles_low` when its store retired", None),
    ]
    for queue in QUEUES:
        name = queue.name.lower()
        rows.append((f"{name}_retired", read, f"Instructions that {name} has retired so far", None))
    rows += [(name, read, doc, None) for name, doc in COUNTERS.items()]
    return {
        name: Register(name, index * WORD_BYTES, access, doc, layout)
        for index, (name, access, doc, layout) in enumerate(rows)
    }


REGISTERS = _registers()
