"""Functional bins that only the hardware can see: conditions on its signals, in a cycle.

Those inside a core are the first core's.
"""

from __future__ import annotations

import re
from itertools import permutations

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import (
    AXI_PAGE_BYTES,
    CLOCK_PIN,
    CONTROL_PORT,
    PORT_STAGES,
    QUEUES,
    Geometry,
    Stage,
    log2,
    memory_port_name,
)
from gemmate_hw.spec.memory import PORT_BURSTS

from ..watched import INSTANCE

_CORE, _CONTROL = f"{INSTANCE}.core", f"{INSTANCE}.control"


def event_bins(config: Config) -> dict[str, str]:
    """Each bin's Verilog expression, in the scope of the watched module."""
    groups = {
        "bus": _buses(config),
        "control": _control(),
        "queue": _queues(),
        "contention": _contention(config),
        "arithmetic": _arithmetic(),
    }
    return {f"{group}: {case}": x for group, cases in groups.items() for case, x in cases.items()}


def label_of(name: str) -> str:
    return re.sub(r"\W+", "_", name)


def with_covers(wrapper: str, config: Config) -> str:
    """The watched module's text, with a cover statement for each bin."""
    covers = "".join(
        f"  {label_of(name)}: cover property (@(posedge {CLOCK_PIN}) {condition});\n"
        for name, condition in event_bins(config).items()
    )
    return wrapper.replace("endmodule", f"{covers}endmodule", 1)


def _buses(config: Config) -> dict[str, str]:
    geometry, bins = Geometry(config), {}
    beat_bits = f"[{log2(AXI_PAGE_BYTES) - 1}:{log2(geometry.bus_bytes)}]"
    last_beat = AXI_PAGE_BYTES // geometry.bus_bytes - 1
    resetting = f"{geometry.reset_pin} == {geometry.reset_level}"
    for index, stages in enumerate(geometry.port_stages):
        port, cases = memory_port_name(index), {}
        ways = {"ar": ("r", "reads")} if set(stages) - {Stage.STORE} else {}
        ways |= {"aw": ("b", "writes")} if Stage.STORE in stages else {}
        open_bursts = f"rules.{port}_rules.open"
        for a, (answer, plural) in ways.items():
            cases |= {
                f"{a} stalled": f"@{a}valid & ~@{a}ready",
                f"{a} of one beat": f"@{a}valid & @{a}len == 0",
                f"{a} of the most beats": f"@{a}valid & @{a}len == {geometry.burst_beats - 1}",
                f"{a} ends a page": f"@{a}valid & @{a}addr{beat_bits} + @{a}len == {last_beat}",
                f"{a} held while halted": f"@{a}valid & ~@{a}ready & {_CORE}.control_halt",
                f"{answer} while halted": f"@{answer}valid & {_CORE}.control_halt",
                f"{a} offered at a reset": f"@{a}valid & {resetting}",
            }
            if stages != (Stage.FETCH,):  # It asks for less, and takes all that it has asked for.
                cases[f"most {plural} open"] = f"{open_bursts}_{plural} == {PORT_BURSTS}"
        if "ar" in ways:
            cases |= {
                "error inside a burst": "@rvalid & @rresp[1] & ~@rlast",
                "error on a last beat": "@rvalid & @rresp[1] & @rlast",
            }
        if Stage.LOAD in stages:
            cases["r stalled"] = "@rvalid & ~@rready"
        if "aw" in ways:
            cases |= {
                "w stalled": "@wvalid & ~@wready",
                "w before its aw": f"@wvalid & @wready & ~@awready & {open_bursts}_writes == 0",
                "w with one strobe": "@wvalid & $onehot(@wstrb)",
                "w with every strobe": "@wvalid & &@wstrb",
            }
        bins |= {f"{port} {case}": x.replace("@", f"{port}_") for case, x in cases.items()}
    return bins


def _control() -> dict[str, str]:
    bus = {
        "address before data": "@awready == 0 & @wready & ~@wvalid",
        "data before address": "@wready == 0 & @awready & ~@awvalid",
        "b stalled": "@bvalid & ~@bready",
        "r stalled": "@rvalid & ~@rready",
        "write refused": "@bvalid & @bresp[1]",
        "read refused": "@rvalid & @rresp[1]",
    }
    return {case: x.replace("@", f"{CONTROL_PORT}_") for case, x in bus.items()} | {
        "jobs back to back": f"{_CONTROL}.ends & {_CONTROL}.jobs_o_valid",
        "abort with bursts open": f"{_CONTROL}.aborting & ~{_CONTROL}.core_quiet",
        "abort with none open": f"{_CONTROL}.aborting & {_CONTROL}.core_quiet",
        "abort as the job closes": f"{_CONTROL}.aborting & {_CONTROL}.core_closing",
    }


def _queues() -> dict[str, str]:
    names = {queue: queue.name.lower() for queue in QUEUES}
    full = {f"{name} instructions": f"{name}_queue.i" for name in names.values()}
    bins = {f"{case} full": f"{_CORE}.{x}_valid & ~{_CORE}.{x}_ready" for case, x in full.items()}
    for queue, other in permutations(QUEUES, 2):
        held = f"{_CORE}.{names[queue]}_queue"
        bins[f"{names[queue]} held for {names[other]}"] = (
            f"{held}.stalled & {held}.waiting[{int(other)}]"
        )
    for name in ("load", "weights"):
        bins[f"{name} pieces full"] = f"~{_CORE}.{name}.pieces_i_ready & ~{_CONTROL}.core_reset"
    for name in ("beats", "bursts"):
        bins[f"writer {name} full"] = f"{_CORE}.writer.i_valid & ~{_CORE}.writer.{name}_i_ready"
    return bins


def _contention(config: Config) -> dict[str, str]:
    held = "@nest_o_valid & ~@nest_o_ready"
    steps = {
        "slices still leaving": f"{held} & @drain_blocked",
        "sum not yet written": f"{held} & ~@drain_blocked & ~@raw_blocked",
        "raw sum behind the epilogue": f"{held} & ~@drain_blocked & ~@acc_blocked",
        "no gap between instructions": "@nest_o_valid & @i_valid & @i_ready",
    }
    bins = {case: x.replace("@", f"{_CORE}.compute.sequencer.") for case, x in steps.items()}
    for buffer in ("input", "acc"):
        writes = [f"{_CORE}.{buffer}_buffer.write{index}_valid" for index in range(2)]
        bins[f"two writers at the {buffer} buffer"] = " & ".join(writes)
    for index, stages in enumerate(PORT_STAGES[len(Geometry(config).core_ports[0])]):
        clients = range(len(set(stages) - {Stage.STORE}))
        for winner, loser in permutations(clients, 2):
            won, lost = (f"{_CORE}.reader{index}.clients_{at}_bursts" for at in (winner, loser))
            bins[f"client {winner} beats {loser} on port {index}"] = (
                f"{won}_valid & {won}_ready & {lost}_valid"
            )
    return bins


def _arithmetic() -> dict[str, str]:
    """In the first lane, of a slice that is on its way to the output buffer."""
    writeback = f"{_CORE}.compute.writeback"
    cases = {
        "tie to even, down": (6, "@even_d7 & @s2_half & ~@s2_sticky & ~@s2_floor[0]"),
        "tie to even, up": (6, "@even_d7 & @s2_half & ~@s2_sticky & @s2_floor[0]"),
        "tie rounded up": (6, "~@even_d7 & @s2_half & ~@s2_sticky"),
        "overflow upward": (5, "@s1_overflow & ~@s1_sign"),
        "overflow downward": (5, "@s1_overflow & @s1_sign"),
        "clamped high": (7, "$signed(@level) > $signed(@high_d8)"),
        "clamped low": (7, "$signed(@level) < $signed(@low_d8)"),
        "clamps crossed": (7, "$signed(@low_d8) > $signed(@high_d8)"),
    }
    lane = f"{writeback}.epilogue.rescale.lane0."
    return {
        case: f"{writeback}.writes_line[{stage}] & ({condition.replace('@', lane)})"
        for case, (stage, condition) in cases.items()
    }
