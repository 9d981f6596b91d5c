"""What ``make mutate`` rests on: its mutants, their switch, and its ledger."""

import ast

import pytest

from tb.mutation.draw import draw
from tb.mutation.equivalent import EQUIVALENT
from tb.mutation.hunt import UNMUTATED, Hunt
from tb.mutation.ledger import Ledger
from tb.mutation.mutants import operands_and_formulas, sites_of, with_operands
from tb.stress.faults import full_job_queue


@pytest.fixture(scope="module")
def drawn():
    return draw(1, 1, r"earlier \+ 1 \+ 1$")


def test_each_kind_of_expression_has_its_mutants():
    sites = [
        operands_and_formulas(n) for _, n in sites_of(ast.parse("Mux(p < q, ~r, (s + t).any())"))
    ]
    mutants = [with_operands(formula, operands) for operands, some in sites for formula in some]
    assert mutants == [
        "~r",
        "(s + t).any()",
        "p >= q",
        "p <= q",
        "r",
        "(s + t).all()",
        "s + t + 1",
        "s",
    ]


def test_the_equivalent_mutants_still_exist(drawn):
    assert set(EQUIVALENT) <= set(drawn.population)


def test_a_test_fails_only_with_the_mutant_switched_on(drawn):
    assert drawn.mutants[0].name.endswith("earlier + 1 -> earlier + 1 + 1")
    full_job_queue(Hunt(drawn).hardware(UNMUTATED))
    assert Hunt(drawn).catcher(1, rig_only=True) == "rig full_job_queue"


def test_a_run_resumes_and_tries_survivors_again_on_other_tests(tmp_path):
    ledger = Ledger(tmp_path, rig_only=True)
    ledger.add("caught", "rig a_test")
    ledger.add("survivor", None)
    [path] = tmp_path.iterdir()
    path.write_text(path.read_text() + '\n["cut sho')
    assert Ledger(tmp_path, rig_only=True).verdicts == {"caught": "rig a_test", "survivor": None}
    Ledger(tmp_path, rig_only=False).add("later", "proof a_proof")
    assert list(Ledger(tmp_path, rig_only=False).verdicts) == ["caught", "later"]
