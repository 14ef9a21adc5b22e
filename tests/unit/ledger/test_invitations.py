"""Join tokens and clusters' certificates in both kinds of ledger, on a clock that the tests set."""

import asyncio
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from berth_api.v1.status_pb2 import VERDICT_OK, VERDICT_WARNING
from berth_core.errors import RefusedError
from berth_ledger import invitations
from berth_ledger.jobs import runs
from berth_runtime.rpc.issuing import certificate_digest, issue_for_cluster, new_key
from berth_submit.checks import check_invitation


def certificate(key=None, **options):
    public = (key or new_key()).public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return issue_for_cluster("east", public, **options)


def later(books, seconds, work, *arguments):
    def then(transaction):
        transaction.now += seconds
        return work(transaction, *arguments)

    return books.write(then)


def invite(books, secret):
    books.write(lambda each: invitations.invite(each, "east", secret, labels={}, pool="", by="ada", seconds=600))


def refusal(books, work, *arguments, after=0):
    with pytest.raises(RefusedError) as caught:
        later(books, after, work, *arguments)
    return caught.value.reason


def listed(books):
    return {each.cluster: each.certificates for each in books.write(invitations.served)}


def state(books, after=0):
    found = later(books, after, invitations.find, ["east"])["east"]
    return found.state, found.has_lapsed


def test_a_token_is_refused_for_its_own_reason_and_a_refusal_does_not_spend_it(books):
    key = new_key()
    first, enrol = certificate(key), invitations.enrol
    invite(books, b"replaced")
    invite(books, b"secret")
    assert (state(books), state(books, after=601)) == (("invited", False), ("expired", True))
    assert refusal(books, enrol, b"replaced", "east", first) == "JOIN_TOKEN_UNKNOWN"
    assert refusal(books, enrol, b"secret", "west", first) == "JOIN_TOKEN_FOR_ANOTHER"
    assert refusal(books, enrol, b"secret", "east", first, after=601) == "JOIN_TOKEN_EXPIRED"

    assert books.write(enrol, b"secret", "east", first) == first
    assert later(books, 601, enrol, b"secret", "east", certificate(key)) == first  # Its answer had been lost.
    assert refusal(books, enrol, b"secret", "east", certificate()) == "JOIN_TOKEN_USED"
    assert (state(books, after=601), state(books, after=31 * 86_400)) == (("joined", False), ("joined", True))
    with pytest.raises(RefusedError, match="revoke east"):
        invite(books, b"another")
    assert listed(books) == {"east": (first,)}


def test_of_agents_that_race_for_one_token_one_joins(books):
    async def race():
        calls = [books.ledger.write(invitations.enrol, b"secret", "east", certificate()) for _ in range(6)]
        return await asyncio.gather(*calls, return_exceptions=True)

    invite(books, b"secret")
    (winner,) = [each for each in books.run(race()) if not isinstance(each, RefusedError)]
    assert listed(books) == {"east": (winner,)}


def test_the_certificate_in_use_stays_good_until_its_successor_is_used(books):
    first, lost, second = certificate(lifetime=timedelta(hours=1)), certificate(), certificate()
    invite(books, b"secret")
    books.write(invitations.enrol, b"secret", "east", first)
    books.write(invitations.renew, certificate_digest(first), lost)
    later(books, -3600, invitations.renew, certificate_digest(first), second)
    books.write(invitations.confirm, certificate_digest(first))
    assert listed(books) == {"east": (first, second)}
    assert state(books, after=7200) == ("joined", False)

    assert books.write(invitations.confirm, certificate_digest(second)) == "east"
    assert listed(books) == {"east": (second,)}
    assert refusal(books, invitations.renew, certificate_digest(first), certificate()) == "CLUSTER_REVOKED"


def test_revoking_ends_token_and_certificate_for_good_and_keeps_the_runs(books):
    chain = certificate()
    assert refusal(books, invitations.revoke, "east") == "NO_SUCH_CLUSTER"
    invite(books, b"secret")
    books.write(invitations.revoke, "east")
    assert refusal(books, invitations.enrol, b"secret", "east", chain) == "CLUSTER_REVOKED"
    assert listed(books) == {}

    invite(books, b"second")
    books.write(invitations.enrol, b"second", "east", chain)
    books.write(runs.record, runs.Reserved("main", 1, "east", 10, books.submit(1), ["n"], ["uid"]))
    books.write(invitations.revoke, "east")
    assert (listed(books), state(books)[0]) == ({"east": ()}, "revoked")
    assert refusal(books, invitations.enrol, b"second", "east", chain) == "CLUSTER_REVOKED"
    invite(books, b"third")
    assert refusal(books, invitations.confirm, certificate_digest(chain)) == "CLUSTER_REVOKED"


def test_doctor_warns_of_a_certificate_near_its_expiry_until_it_is_renewed(books):
    def verdicts():
        checks = check_invitation(books.write(invitations.find, ["east"])["east"], [])
        return [each.verdict for each in checks if each.topic == "certificate"]

    invite(books, b"secret")
    chain = books.write(invitations.enrol, b"secret", "east", certificate(lifetime=timedelta(days=6)))
    assert verdicts() == [VERDICT_WARNING]
    books.write(invitations.renew, certificate_digest(chain), certificate())
    assert verdicts() == [VERDICT_OK]
