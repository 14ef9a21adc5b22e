"""The audit trail in the ledger, on both databases."""

import pytest

from berth_ledger import audit, clusters
from berth_ledger.audit import Author, Wanted
from berth_ledger.jobs import audit_entries, cancels
from berth_runtime.rpc.identity import Caller, SignIn
from berth_submit.sign_in.entries import note_sign_in, noting_sign_ins

OPS = Author("ops", token="default", reason="it's 100% due?")


def trail(books, **wanted):
    return books.read(audit.page, Wanted(**wanted), 0, 100)


def test_an_entry_stands_or_falls_with_its_act(books):
    def cordon(transaction, fails):
        def look():
            return {"cordoned": str(clusters.has_cordon(transaction, "east", "n"))}

        with audit.change(transaction, OPS, "node.cordon", "east/n", look):
            clusters.set_cordon(transaction, "east", "n", True)
        if fails:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        books.write(cordon, True)
    assert (trail(books), books.read(clusters.cordons, "east")) == ([], set())
    for _ in range(2):
        books.write(cordon, False)
    (entry,) = trail(books, user="ops", action="node", target="east/n", until=2e10)
    assert (entry.id, entry.author, entry.before, entry.after) == (1, OPS, {"cordoned": "False"}, {"cordoned": "True"})
    assert trail(books, since=entry.time + 1) == trail(books, until=entry.time) == trail(books, action="%") == []


def test_a_cancel_is_noted_for_each_other_owner_and_outlasts_the_jobs(books):
    ids = [
        *books.submit(3, owner="ada"),
        *books.submit(owner="ops"),
        *books.submit(owner="ada"),
        *books.submit(owner="bo"),
    ]
    for _ in range(2):
        books.write(audit_entries.before_cancel, OPS, ids)
        books.write(cancels.cancel, ids, "ops", "")
    books.write(lambda transaction: transaction.execute("DELETE FROM jobs"))
    assert sorted(entry.target for entry in trail(books)) == ["ada/1-3,5", "bo/6"]


def test_a_sign_in_is_noted_once_however_many_tokens_and_submits_follow(books):
    async def person(token):
        name, session, _ = token.split("/")
        return Caller("vision", person=name, sign_in=SignIn(("vision",), name, print, session, token))

    for token in ("ada/a/1", "ada/a/1", "ada/a/2", "ada/b/3", "bo//1", "bo//2"):
        books.run(noting_sign_ins(books.ledger, person)(token))
    assert [entry.target for entry in trail(books)] == ["ada", "ada", "bo"]
    for token in ("ada/b/3", "bo//1", "bo//3"):  # As "berth login" reports them.
        books.write(note_sign_in, books.run(person(token)))
    assert [entry.target for entry in trail(books)] == ["ada", "ada", "bo", "bo"]


def test_the_trail_is_paged_from_its_newest_entry(books):
    for target in "ababa":
        books.write(audit.note, OPS, "pool.set-state", target)
    wanted = Wanted(target="a", newest_first=True)
    assert [[entry.id for entry in books.read(audit.page, wanted, after, 2)] for after in (0, 3)] == [[5, 3], [1]]


def test_cordons_are_paged_with_a_whole_cluster_before_its_nodes(books):
    every = [("east", ""), ("east", "b"), ("west", "a")]
    for cluster, node in reversed(every):
        books.write(clusters.set_cordon, cluster, node, True)
    assert books.read(clusters.cordons_after, "", "", 2) == every[:2]
    assert books.read(clusters.cordons_after, "east", "", 5) == every[1:]
