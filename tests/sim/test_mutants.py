"""A seeded sample of the mutation test. Collecting its mutants also shows that no sound kernel is reported."""

import random

import pytest
from harmless import reason_for
from mutants import FAILURES, Mutant, collect, judge
from workloads import examples, library

from warploom.errors import Span


@pytest.mark.parametrize("workloads", [examples, lambda: library(shortlists=False)], ids=["examples", "library"])
def test_mutants_are_reported_or_harmless(workloads):
    trials, errors = collect(workloads())
    assert not errors, errors[0]
    assert len(trials) >= 100
    verdicts = {str(mutant): judge(mutant, trials[mutant]) for mutant in random.Random(0).sample(list(trials), 30)}
    assert not {mutant: verdict for mutant, verdict in verdicts.items() if verdict in FAILURES}
    assert {"RaceError", "DeadlockError"} <= set(verdicts.values())


def test_a_reason_does_not_excuse_other_lines():
    assert reason_for(str(Mutant("HopperGemm", None, "no sync")))
    assert not reason_for(str(Mutant("HopperGemm", Span(__file__, 1), "no sync")))
