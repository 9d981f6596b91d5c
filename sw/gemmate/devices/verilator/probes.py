"""The few signals of the RTL that tell what each stage and port does in each cycle."""

from __future__ import annotations

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import QUEUES


def public_signals(config: Config) -> str:
    """The Verilator control file that lets the harness read them."""
    lines = ["`verilator_config"]
    for path in _paths(config):
        *scopes, name = path.split(".")
        module = "_".join([config.module_prefix, *scopes])
        lines.append(f'public_flat_rd -module "{module}" -var "{name}"')
    return "".join(f"{line}\n" for line in lines)


def _paths(config: Config) -> list[str]:
    """Each is a register, or follows from registers alone."""
    events = ["cycles", "fetch_busy_cycles", "fetch_stall_cycles"]
    for port in range(config.memory_ports):
        events += [f"port{port}_read_beats", f"port{port}_write_beats"]
    paths = [f"control.{event}_event" for event in events]
    for queue in QUEUES:
        scope = f"core.{queue.name.lower()}_queue"
        paths += [f"{scope}.issued", f"{scope}.retired", f"{scope}.waiting"]
    return [*paths, "core.compute.sequencer.nest.o_valid", "core.compute.sequencer.nest.o_ready"]
