"""The attributes from which Vivado learns the top's buses, clock, reset and interrupt."""

from __future__ import annotations

from amaranth.lib import wiring

from ..spec.geometry import (
    CLOCK_PIN,
    CONTROL_PORT,
    INTERRUPT_PIN,
    Geometry,
    Stage,
    memory_port_name,
)
from ..spec.memory import PORT_BURSTS
from .netlist import pin_name

Parameters = dict[str, str | int]


def pin_attributes(top: wiring.Signature, geometry: Geometry) -> dict[str, dict[str, str]]:
    """The attributes of each pin. An interface's parameters go on its first.

    None gives a frequency, which a block design then takes from the clock that it connects.
    """
    attributes: dict[str, dict[str, str]] = {}

    def describe(kind: str, name: str, roles: dict[str, str], parameters: Parameters) -> None:
        for pin, role in roles.items():
            attributes[pin] = {"X_INTERFACE_INFO": f"xilinx.com:{kind}:1.0 {name} {role}"}
        listed = ", ".join(f"{key} {value}" for key, value in parameters.items())
        attributes[next(iter(roles))]["X_INTERFACE_PARAMETER"] = listed

    buses = _buses(geometry)
    for bus, parameters in buses.items():
        members = top.members[bus].signature.members
        widths = {"ADDR_WIDTH": "araddr", "DATA_WIDTH": "rdata", "ID_WIDTH": "arid"}
        parameters |= {key: members[pin].shape for key, pin in widths.items() if pin in members}
        roles = {pin_name((bus, member)): member.upper() for member in members}
        describe("interface:aximm", bus, roles, parameters)

    reset, polarity = geometry.reset_pin, f"ACTIVE_{geometry.config.reset_polarity.upper()}"
    clocked: Parameters = {"ASSOCIATED_BUSIF": ":".join(buses), "ASSOCIATED_RESET": reset}
    describe("signal:clock", CLOCK_PIN, {CLOCK_PIN: "CLK"}, clocked)
    describe("signal:reset", reset, {reset: "RST"}, {"POLARITY": polarity})
    level: Parameters = {"SENSITIVITY": "LEVEL_HIGH"}
    describe("signal:interrupt", INTERRUPT_PIN, {INTERRUPT_PIN: "INTERRUPT"}, level)
    return attributes


def _buses(geometry: Geometry) -> dict[str, Parameters]:
    buses: dict[str, Parameters] = {CONTROL_PORT: _traffic("AXI4LITE", reads=1, writes=1, beats=1)}
    for index, stages in enumerate(geometry.port_stages):
        buses[memory_port_name(index)] = _traffic(
            "AXI4",
            reads=PORT_BURSTS * (stages != (Stage.STORE,)),
            writes=PORT_BURSTS * (Stage.STORE in stages),
            beats=geometry.burst_beats,
        )
    return buses


def _traffic(protocol: str, *, reads: int, writes: int, beats: int) -> Parameters:
    """A bus with so many bursts in flight. An interconnect builds nothing for an unused half."""
    mode = "READ_WRITE" if reads and writes else "READ_ONLY" if reads else "WRITE_ONLY"
    counts = {"NUM_READ_OUTSTANDING": reads, "NUM_WRITE_OUTSTANDING": writes}
    return {
        "PROTOCOL": protocol,
        "READ_WRITE_MODE": mode,
        **{key: count for key, count in counts.items() if count},
        "MAX_BURST_LENGTH": beats,
        "SUPPORTS_NARROW_BURST": 0,
    }
