"""A seeded sample of the mutation test. Collecting its mutants also shows that no sound kernel is reported."""

import random

import pytest
from harmless import WITNESSES
from mutants import FAILURES, Mutant, collect, evidence, judge, outcome, witness_for
from workloads import examples, library

from warploom.errors import Span


@pytest.mark.parametrize("workloads", [examples, lambda: library(every_kind=False)], ids=["examples", "library"])
def test_mutants_are_reported_or_harmless(workloads):
    trials, errors = collect(workloads())
    assert not errors, errors[0]
    assert len(trials) >= 100
    verdicts = {
        str(mutant): judge(mutant, outcome(trials[mutant])) for mutant in random.Random(0).sample(list(trials), 30)
    }
    assert not {mutant: verdict for mutant, verdict in verdicts.items() if verdict in FAILURES}
    assert {"RaceError", "DeadlockError"} <= set(verdicts.values())


@pytest.mark.parametrize("witness", WITNESSES, ids=lambda witness: witness.need)
def test_a_witness_needs_its_line(witness):
    assert evidence(witness)


def test_a_witness_speaks_only_for_its_own_change_line_and_calls():
    witness = next(witness for witness in WITNESSES if "ring.release(previous)" in witness.lines)
    [mutant] = evidence(witness)
    assert witness_for(mutant._replace(kernel="Another")) is witness
    assert not witness_for(mutant._replace(change="no barrier wait"))
    assert not witness_for(mutant._replace(span=Span(mutant.span.file, mutant.span.line, Span(__file__, 1))))
    assert not witness_for(Mutant("Another", Span(__file__, 1), "no sync"))
