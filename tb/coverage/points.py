"""Reading Verilator's coverage data, and the reasons why some lines can never run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

UNREACHABLE = {
    ("", r"if \(wake\) begin end"): "an empty statement, which starts `always @*` in Icarus",
    ("", r"default: ;"): "the default of a `case` that lists every value",
    ("_nest", r"if \(o_payload\[0\]\)|o_payload\[0\] <= instruction|next_trip0 <= 16'h1;"): (
        "a restart of the outermost loop, whose end is the instruction's"
    ),
    ("_control", r"port\d_(read|write)_beats"): "the counter of a direction that no stage uses",
    (
        "_control",
        r"if \((joins|loan_lent)|loan_lent \?|^ {6}(loan_lent|core_(job|reset|halt)) <="
        r"|qos <= 1'h0",
    ): "a loan, and no core can borrow the first",
    ("_walker", r"s2_run_buffer == "): "the size of a foreign buffer, which fetch refuses first",
    ("_fetch", r"fault\[3:0\] = .* : 4'h0;"): "no cause, under the test that there is one",
    ("_reader0", r"previous == 1'h0"): "the turn of a second client, where there is only one",
    (
        "_reader0_beats",
        r"full \? spare",
    ): "back-pressure from fetch, which has room for all it asks",
}
"""Lines that no stimulus can reach: the end of a module's name, a pattern, and the reason."""


@dataclass(frozen=True)
class Point:
    """A block, a branch or a cover statement. ``kind`` is ``"user"`` for the last."""

    kind: str
    file: str
    label: str
    lines: tuple[int, ...]
    hits: int


def read_points(path: Path) -> Iterator[Point]:
    for keys, hits in re.findall(r"^C '(.*)' (\d+)$", path.read_text(encoding="utf-8"), re.M):
        point = dict(pair.split("\x02") for pair in keys.split("\x01")[1:])
        spans = [span.partition("-") for span in point.get("S", point["l"]).split(",")]
        lines = [n for first, _, last in spans for n in range(int(first), int(last or first) + 1)]
        yield Point(point["t"], point["f"], point["o"], tuple(lines), int(hits))


def lines_hit(points: list[Point], file: str) -> dict[int, bool]:
    """For each line that has a point: whether every one of its points was hit, in some instance."""
    hits: dict[tuple[str, tuple[int, ...]], int] = defaultdict(int)
    for point in points:
        if point.file == file and point.kind != "user":
            hits[point.label, point.lines] += point.hits
    lines: dict[int, bool] = defaultdict(lambda: True)
    for (_, numbers), count in hits.items():
        for number in numbers:
            lines[number] &= count > 0
    return dict(lines)


def reasons_for(verilog: str, numbers: Iterable[int]) -> dict[int, str | None]:
    """Why each of some lines cannot be reached, where that is known."""
    lines, module, modules = verilog.splitlines(), "", []
    for line in lines:
        modules.append(module := line.split()[1] if line.startswith("module ") else module)

    def reason(at: int) -> str | None:
        for (end, pattern), why in UNREACHABLE.items():
            if modules[at].endswith(end) and re.search(pattern, lines[at]):
                return why
        return None

    return {number: reason(number - 1) for number in numbers}
