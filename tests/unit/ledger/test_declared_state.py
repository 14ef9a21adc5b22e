import json
import random
from pathlib import Path

import pytest

from berth_core.errors import InputError, RefusedError
from berth_core.queue.limit_parsing import read_amounts
from berth_ledger.audit import Author
from berth_ledger.sharing import declared, limit_changes, limits, pools
from berth_ledger.sharing.limits import LimitKind
from berth_runtime.config.schema import Pool
from berth_submit.state_file import MAX_BYTES, MAX_LIMITS, read_state_file

EXAMPLE = Path(__file__).parents[3] / "examples/teams.yaml"
POOLS = ("default", "gpu")
ROOT = Author("root", reason="the plan")


def read(text):
    return read_state_file(text.encode(), "teams.yaml", POOLS)


def in_force(transaction, pool):
    return {kind: limits.in_force(transaction, kind, pool).records for kind in LimitKind}


def entries(transaction):
    return transaction.value("SELECT count(*) FROM audit")


@pytest.fixture
def books(books):
    books.write(pools.store, [Pool(name=name) for name in POOLS], "default")
    return books


def test_the_example_is_applied_and_no_part_of_it_removes_a_limit(books):
    text = EXAMPLE.read_text()
    assert len(books.write(declared.apply, read(text), ROOT, False)) == 10
    whole = books.read(in_force, "default")
    assert whole[LimitKind.QUOTA]["vision"] == {"cpu": 128_000, "nvidia.com/gpu": 8}
    lines = text.splitlines(keepends=True)
    for count in range(len(lines)):
        with pytest.raises((InputError, RefusedError)):
            books.write(declared.apply, read("".join(lines[:count]).replace("active", "paused")), ROOT, False)
    assert (books.read(in_force, "default"), books.read(pools.state, "default").name) == (whole, "ACTIVE")


def test_a_pool_matches_the_file_whatever_was_set_before_and_a_repeat_changes_nothing(books):
    chance = random.Random(1)
    choices = {"cpu": ["500m", 2], "gpu": [0.5, 1, 1.5], "memory": ["1Gi", 2**30, "2G"]}

    def amounts(least=0):
        return {name: chance.choice(choices[name]) for name in chance.sample(sorted(choices), chance.randint(least, 3))}

    def users():
        return {user: amounts() for user in chance.sample(["default", "ada", "bo"], chance.randint(0, 3))}

    def one_round(transaction):
        for _ in range(3):
            kind, pool = chance.choice(list(LimitKind)), chance.choice(["", *POOLS])
            change = limit_changes.Change(kind, pool, chance.choice(["ada", "bo"]), "cy")
            limit_changes.merge(transaction, change, read_amounts(amounts(1)))
        pool = {"state": chance.choice(["active", "paused"]), "quotas": users(), "shares": users()}
        wanted = read(json.dumps({"pools": {"default": pool | {"wholePoolQuota": amounts()}}}))
        other, foretold = in_force(transaction, "gpu"), declared.compare(transaction, wanted)
        before = entries(transaction)

        assert declared.apply(transaction, wanted, ROOT, True) == foretold
        expected = {kind: {k: v for k, v in each.items() if v} for kind, each in wanted["default"].limits.items()}
        assert (in_force(transaction, "default"), in_force(transaction, "gpu")) == (expected, other)
        counted = transaction.value("SELECT has_quotas FROM pools WHERE name = 'default'")
        assert counted == bool(expected[LimitKind.QUOTA])
        assert pools.state(transaction, "default").name.lower() == pool["state"]
        assert (noted := entries(transaction)) == before + len({each[:3] for each in foretold})
        assert (declared.apply(transaction, wanted, ROOT, False), entries(transaction)) == ([], noted)

    for _ in range(15):
        books.write(one_round)


def test_names_that_look_like_other_values_stay_names():
    wanted = read("\ufeffpools:\r\n  gpu:\r\n    quotas: {no: &a {count: 1}, 007: *a, 1.10: *a, null: *a}\r\n")
    assert list(wanted["gpu"].limits[LimitKind.QUOTA]) == ["no", "007", "1.10", "null"]


def test_an_error_names_the_place_and_the_remedy():
    many = ", ".join(f"u{number}: {{}}" for number in range(MAX_LIMITS + 1))
    errors = {
        "# nothing": "teams.yaml is empty",
        "pools: {}": "it names no pool",
        "pools: {gpu: {}}\n---\npools: {}": "has 2 documents",
        "pool: {}": 'no key "pool"; did you mean "pools"?',
        "pools: [{name: gpu}]": "pools: this is a list; write a mapping",
        "pools: {gpus: {}}": 'pools: there is no pool "gpus"; did you mean "gpu"?',
        "pools: {gpu: {quota: {}}}": 'pools.gpu: there is no key "quota"; did you mean "quotas"?',
        "pools: {gpu: {state: off}}": "pools.gpu.state: false is no state; use active, paused, stopped",
        "pools:\n gpu:\n  quotas:": "pools.gpu.quotas: it has no value. Is the file cut short?",
        "pools:\n gpu:\n  quotas:\n   a: {}\n   a: {}": 'line 5: the key "a" appears twice',
        "pools: {gpu: {quotas: {a: {mem: 1}}}}": 'quotas.a: "mem" is not a resource; did you mean "memory"?',
        "pools: {gpu: {wholePoolQuota: {memory: 1GB}}}": 'wholePoolQuota: memory: "1GB" is not a quantity',
        "pools: {gpu: {quotas: {a: {cpu: yes}}}}": "cpu: true is not a quantity",
        "pools: {gpu: {quotas: {'': {cpu: 1}}}}": "a user's name takes",
        "pools: {gpu: {shares: {a: {gpu: 0}}}}": "shares.a: a share must be above 0",
        f"pools: {{gpu: {{quotas: {{{many}}}}}}}": "a file may have 5,000 limits",
        " " * (MAX_BYTES + 1): "larger than 1 MiB",
    }
    for text, words in errors.items():
        with pytest.raises(InputError) as caught:
            read(text)
        assert words in str(caught.value)
