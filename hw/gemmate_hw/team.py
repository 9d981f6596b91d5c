"""A job of several cores: the first leads it, and borrows the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring

from .control import Control
from .core.core import Core
from .spec.geometry import Geometry, Stage
from .spec.registers import Cause
from .spec.timing import DEADLOCK_CYCLES


def add_team(
    m: Module, geometry: Geometry, controls: Sequence[Control], cores: Sequence[Core]
) -> None:
    """Join each core to its control block. The first block sees its job's cores as one.

    Followers stay out of reset until the job ends, since a token may still ask how far they got.
    What passes from one core to another goes through a register, as they may lie far apart.
    """
    for control, core in zip(controls, cores, strict=True):
        wiring.connect(m, control.core, core.control)
    if len(cores) == 1:
        return

    def passed(value: Any, name: str) -> Any:
        held = Signal.like(value, name=name)
        m.d.sync += held.eq(value)
        return held

    leader, first = controls[0], cores[0]
    running, seen = ~leader.core_reset, leader.core
    members: list[Value] = [running]
    stopped, busy, resting, silent = [], [], [], first.control.silent
    for index in range(1, len(cores)):
        control, core, loan = controls[index], cores[index].control, controls[index].loan
        needed = running & (first.team.followers >= index)
        member = needed & loan.wanted & loan.lent
        members.append(member)
        m.d.sync += loan.wanted.eq(needed)
        m.d.comb += [
            loan.job.eq(seen.job),
            loan.halt.eq(seen.halt),
            loan.timeout_cycles.eq(seen.timeout_cycles),
            loan.qos.eq(leader.qos),
            loan.cycles.eq(leader.cycles),
            cores[index].team.follows.eq(loan.lent),
            control.core.silent.eq(Mux(loan.lent, 0, core.silent)),
        ]
        silent |= passed(Mux(member, core.silent, 0), f"silent{index}")
        stopped.append(passed(seen.halt & (~loan.lent | core.halt & core.quiet), f"stopped{index}"))
        busy.append(needed & ~passed(member & core.closing, f"finished{index}"))
        resting.append(~needed | passed(member & ~core.busy.any(), f"resting{index}"))
        fault = passed(core.fault, f"fault{index}")
        stage = passed(core.fault_stage, f"fault_stage{index}")
        with m.If(passed(member, f"member{index}") & (fault.cause != Cause.NONE)):
            m.d.comb += [
                seen.fault.eq(fault),
                seen.fault_stage.eq(stage),
                seen.fault_core.eq(index),
            ]
    m.d.comb += [
        seen.silent.eq(silent),
        seen.quiet.eq(first.control.quiet & Cat(stopped).all()),
        first.team.others_busy.eq(Cat(busy).any()),
    ]

    # A core that runs a job of its own shows the others nothing.
    shown = [
        passed(Mux(member, Cat(core.control.retired), 0), f"retired{index}")
        for index, (core, member) in enumerate(zip(cores, members, strict=True))
    ]
    for index, core in enumerate(cores):
        peers = (shown[geometry.peer_core(index, peer)] for peer in range(1, len(cores)))
        m.d.comb += Cat(core.team.peers).eq(Cat(peers))

    waits = running & ~first.control.closing & ~first.control.busy.any() & Cat(resting).all()
    rested_cycles = Signal(range(DEADLOCK_CYCLES + 1))
    m.d.sync += rested_cycles.eq(Mux(waits, rested_cycles + 1, 0))
    with m.If(passed(rested_cycles == DEADLOCK_CYCLES, "deadlock")):
        m.d.comb += [
            seen.fault.eq(seen.fault.shape().const({"cause": Cause.DEADLOCK})),
            seen.fault_stage.eq(Stage.FETCH),
            seen.fault_core.eq(0),
        ]
