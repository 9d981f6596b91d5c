"""What ``make coverage`` rests on: the test plan, the cover statements, and reading counts."""

import re

from configs import THREE_CORES, TINY
from gemmate.tools.programs import VERILATOR, require
from tb import ROOT
from tb.coverage.bins import hit_by, job_bins
from tb.coverage.events import event_bins, with_covers
from tb.coverage.points import lines_hit, read_points, reasons_for
from tb.formal.proofs import PROOFS
from tb.run import BLOCK_BENCHES, CORES_BENCH, TOP_BENCHES
from tb.run import tests_of as cocotb_tests_of
from tb.stress.extremes import extreme_job
from tb.stress.suite import directed_tests
from tb.watched import watched_sources


def plan_column(index):
    page = (ROOT / "docs" / "verification.md").read_text(encoding="utf-8")
    plan = page.partition("## Test plan")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in plan.splitlines() if line.startswith("|")]
    return {name for row in rows for name in re.findall(r"`(.+?)`", row[index])}


def test_the_plan_cites_every_group_of_bins_and_no_other():
    assert plan_column(5) == {name.split(":")[0] for name in (*job_bins(TINY), *event_bins(TINY))}


def test_the_plan_cites_every_directed_test_and_only_tests_that_exist():
    directed = {test.__name__ for test in directed_tests(THREE_CORES)}
    assert plan_column(3) == directed | {"random_programs", "pinned_cycles"}
    benches = (*TOP_BENCHES, CORES_BENCH, *BLOCK_BENCHES)
    tests = {f"{bench}.{test}" for bench in benches for test in cocotb_tests_of(bench)}
    assert plan_column(4) <= {*benches, *tests, *PROOFS}


def test_one_stream_reaches_every_limit_of_every_field():
    limits = {name for name in job_bins(TINY) if name.startswith(("field", "encoding", "stride"))}
    assert limits and not limits - hit_by(extreme_job(TINY))


def test_every_cover_statement_names_real_signals(tmp_path):
    wrapper, export = watched_sources(TINY)
    (tmp_path / wrapper.name).write_text(with_covers(wrapper.read_text(), TINY))
    options = ["--lint-only", "--coverage-user", "-Wno-lint", "--top-module", wrapper.stem]
    assert "%" not in require(VERILATOR).run([*options, wrapper.name, export], folder=tmp_path)


def test_a_line_counts_only_if_all_its_branches_ran_in_some_instance(tmp_path):
    def point(line, label, spans, instance, hits):
        keys = {"f": "top.v", "l": line, "t": "branch", "o": label, "S": spans, "h": instance}
        return (
            "C '" + "".join(f"\x01{key}\x02{value}" for key, value in keys.items()) + f"' {hits}\n"
        )

    counts = [(2, "if", "2-3", "a", 0), (2, "if", "2-3", "b", 5), (2, "else", "2,5", "a", 0)]
    (tmp_path / "c.dat").write_text("".join(point(*count) for count in counts))
    assert lines_hit(list(read_points(tmp_path / "c.dat")), "top.v") == {
        2: False,
        3: True,
        5: False,
    }


def test_a_reason_holds_only_in_its_own_module():
    line = "  if (previous == 1'h0) begin\n"
    reasons = reasons_for(f"module x_reader0 (\n{line}module x_reader1 (\n{line}", [2, 4])
    assert reasons[2] and not reasons[4]
