"""``gemmate selftest``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from gemmate.api.backends import PYNQ
from gemmate.api.device import backend_of, open_device
from gemmate.flows.measures import arrays_text
from gemmate.flows.selftest import Step, self_test
from gemmate_hw.spec.config import config_to_dict
from gemmate_hw.spec.errors import GemmateError

from .bare import config_of
from .text import print_json, print_line

_ROW = "{:<23}{:>11}{:>11}  {}"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="NAME|URL",
        default=PYNQ,
        help="pynq (this board, the default), an agent's URL, or verilator.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def run(options: Namespace) -> None:
    say = (lambda _: None) if options.json else print_line
    with open_device(options.device, config_of(options), bitstream=options.bitstream) as device:
        backend, config, steps = backend_of(device), device.config, []
        simulated, pending = backend.kind != PYNQ, self_test(device)
        place = "in simulation" if simulated else f"on the {backend.board or PYNQ} board"
        say(f"{arrays_text(config).capitalize()} at {config.clock_mhz:g} MHz, {place}")
        say(_ROW.format("Step", "Cycles", "Predicted", "").rstrip())
        for step in pending:
            steps.append(step)
            say(_row(step))
    failed = [step.name for step in steps if step.failure]
    if options.json:
        print_json(
            {
                "device": options.device,
                "simulated": simulated,
                "board": backend.board,
                "config": config_to_dict(config),
                "steps": [asdict(step) for step in steps],
                "passed": not failed,
            }
        )
    if failed:
        raise GemmateError(f"the self-test failed: {', '.join(failed)}")
    say("Passed: every output equals the golden device's")


def _row(step: Step) -> str:
    if step.failure:
        return _ROW.format(step.name, "", "", f"FAILED: {step.failure}")
    predicted = "" if step.predicted_cycles is None else f"{step.predicted_cycles:,}"
    return _ROW.format(step.name, f"{step.cycles:,}", predicted, "exact")
