"""Keeps the fuzzer's targets working, without atheris."""

import pytest

from berth_core.errors import InputError
from tests.fuzz.mutation import TreeMutator, literals
from tests.fuzz.target import ROOT, Target, accepted, document_in
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_most_of_its_seeds_and_survives_them_cut_short(name):
    target = TARGETS[name]
    assert sum(map(target.accepts, target.seeds)) > len(target.seeds) / 2
    for seed in target.seeds:
        target.accepts(seed[: len(seed) // 2])
    assert all(any(ROOT.glob(source)) for source in target.sources)


def test_a_refusal_of_what_was_accepted_is_a_finding():
    def read(_):
        with accepted():
            raise InputError("no")

    with pytest.raises(AssertionError, match="is now refused"):
        Target(read, [], (), False).accepts(b"")


def test_a_file_that_lands_outside_its_folder_is_a_finding(monkeypatch):
    monkeypatch.setattr("berth_runtime.archives.index._check_entry", lambda entry: entry)
    with pytest.raises(AssertionError, match="landed outside"):
        TARGETS["archives"].accepts(b'[{"kind": "file", "path": "../b"}]')


def test_mutated_documents_differ_and_most_are_still_documents():
    target = TARGETS["apply_files"]
    mutate = TreeMutator(target.seeds, literals(target.sources), lambda data, size: data[:size])
    mutants = {mutate(target.seeds[0], 8192, seed) for seed in range(50)}
    assert sum(map(Target(document_in, [], (), True).accepts, mutants)) > 30
