"""A seeded sample of the mutation test. Collecting its mutants also shows that no sound kernel is reported."""

import random

import pytest
from harmless import WITNESSES
from mutants import FAILURES, Mutant, collect, evidence, excuse, judge, outcome, witness_for
from workloads import examples, library

from warploom.errors import Span
from warploom.gemm.plans import LOOPS


def loop_of(workload):
    return workload.name.split(",")[0]


def own_kernels():
    """That example runs the library's kernels, whose mutants may need the library's workloads as witnesses."""
    return [each for each in examples() if not each.name.endswith("own_epilogue.py")]


def some_loops():
    """All the workloads of each, since a mutant may be reported in only one."""
    return [each for each in library() if loop_of(each) in ("Quantizing", "Staggered", "Rescaling", "Direct")]


def test_every_main_loop_has_a_workload():
    assert {loop.__name__ for loop in LOOPS} <= set(map(loop_of, library()))


@pytest.mark.parametrize("workloads", [own_kernels, some_loops])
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


def test_another_kernel_speaks_only_for_its_own_change_line_and_calls():
    mutant = Mutant("Derived", Span(__file__, 1, Span(__file__, 2)), "no sync")
    twin = mutant._replace(kernel="Base")
    assert excuse(mutant, [twin])
    assert not excuse(mutant, [twin._replace(change="no arrival"), twin._replace(span=Span(__file__, 1))])
    assert not excuse(mutant._replace(span=None), [twin._replace(span=None)])
