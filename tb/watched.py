# amaranth: UnusedElaboratable=no
"""The exported Verilog, untouched, in a module that adds the AXI rules to each of its buses."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from amaranth import Module, Shape
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from gemmate.tools.cache import cache_folder, digest, ensure
from gemmate.tools.verilog import verilog_file
from gemmate_hw import Accelerator
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import CLOCK_PIN, Geometry
from gemmate_hw.verilog import convert

from . import axi_rules
from .axi_rules import RULES, AxiRules

INSTANCE = "accelerator"
_VERDICTS = {"broken": Out(len(RULES)), "idle": Out(1)}


def top_signature(config: Config) -> wiring.Signature:
    return Accelerator(config).signature


def with_verdicts(signature: wiring.Signature) -> wiring.Signature:
    """The same members, but each AXI bus among them also has ``broken`` and ``idle``."""
    buses = buses_of(signature).items()
    watched = {name: Out(wiring.Signature({**bus.members, **_VERDICTS})) for name, bus in buses}
    return wiring.Signature({**signature.members, **watched})


def buses_of(signature: wiring.Signature) -> dict[str, wiring.Signature]:
    """The members that are AXI buses, or halves of one."""
    return {
        name: member.signature
        for name, member in signature.members.items()
        if member.is_signature and {"arvalid", "awvalid"} & set(member.signature.members)
    }


def add_rules(m: Module, name: str, rules: AxiRules, bus: Any) -> None:
    """Have ``rules`` watch ``bus``, and drive its verdicts."""
    m.submodules[f"{name}_rules"] = rules
    m.d.comb += [*rules.watch(bus), bus.broken.eq(rules.broken), bus.idle.eq(rules.idle)]


def watched_sources(config: Config, export: Path | None = None) -> list[Path]:
    """The wrapper's file, named after its module, and then the export's.

    The wrapper has the export's pins. For each bus it also has the outputs ``<bus>_broken`` and
    ``<bus>_idle`` of :class:`AxiRules`.
    """
    name = f"Watched_{config.module_prefix}"  # No prefix has a capital.

    def write(folder: Path) -> None:
        (folder / f"{name}.v").write_text(_wrapper(config, name), encoding="utf-8")

    own = verilog_file(config)  # Its folder is named after all that shapes the hardware.
    key = digest(own.parent.name, *(Path(f).read_bytes() for f in (__file__, axi_rules.__file__)))
    return [ensure(cache_folder() / "verilog" / key, write) / f"{name}.v", export or own]


class _Checkers(wiring.Component):
    def __init__(self, config: Config) -> None:
        self._rules = {
            name: AxiRules(bus, Geometry(config))
            for name, bus in buses_of(top_signature(config)).items()
        }
        members = {}
        for name, rules in self._rules.items():
            pins = dict(rules.signature.members["bus"].signature.members)
            members[name] = Out(wiring.Signature(pins | _VERDICTS))
        super().__init__(members)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        for name, rules in self._rules.items():
            add_rules(m, name, rules, getattr(self, name))
        return m


def _wrapper(config: Config, name: str) -> str:
    checkers, checkers_name = _Checkers(config), f"{name}_rules"
    shared = dict.fromkeys((CLOCK_PIN, Geometry(config).reset_pin), In(1))
    own, watching = (shared | _pins(s) for s in (top_signature(config), checkers.signature))
    ports = [
        f"{'in' if pin.flow is In else 'out'}put wire [{Shape.cast(pin.shape).width - 1}:0] {key}"
        for key, pin in (watching | own).items()
    ]

    def instance(module: str, label: str, pins: dict[str, Any]) -> str:
        return f"  {module} {label} ({', '.join(f'.{pin}({pin})' for pin in pins)});"

    lines = [
        f"module {name} (",
        ",\n".join(f"  {port.replace('[0:0] ', '')}" for port in ports),
        ");",
        instance(config.module_prefix, INSTANCE, own),
        instance(checkers_name, "rules", watching),
        "endmodule",
    ]
    return "\n".join([*lines, convert(checkers, config, name=checkers_name)])


def _pins(signature: wiring.Signature) -> dict[str, Any]:
    leaves = signature.members.flatten()
    return {"_".join(path): member for path, member in leaves if member.is_port}
