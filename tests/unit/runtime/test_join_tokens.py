import re
import textwrap

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from berth_core.errors import InputError
from berth_runtime.rpc.channel_options import cluster_host
from berth_runtime.rpc.issuing import issue_for_cluster, issuer_of, new_key
from berth_runtime.rpc.join_tokens import JoinToken, new_secret, read_join_token

KEY = new_key().public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
TOKEN = JoinToken("east", new_secret(), issuer_of(issue_for_cluster("east", KEY)), "localhost")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_is_read_however_it_was_saved(tmp_path, encoding):
    assert re.fullmatch(r"[A-Za-z0-9._-]+", TOKEN.encode())
    (tmp_path / "token").write_bytes("\r\n".join([*textwrap.wrap(TOKEN.encode(), 72), ""]).encode(encoding))
    assert read_join_token(tmp_path / "token") == TOKEN


def test_a_token_that_is_cut_short_or_of_another_kind_is_refused_without_being_shown(tmp_path):
    text = TOKEN.encode()
    for bad in [*(text[:length] for length in (*range(0, len(text), 37), -1)), text.replace("cluster", "host", 1)]:
        (tmp_path / "token").write_text(bad)
        with pytest.raises(InputError, match="berth clusters invite") as caught:
            read_join_token(tmp_path / "token")
        assert text[14:30] not in str(caught.value)


def test_clusters_whose_names_dns_would_confuse_have_distinct_hosts():
    hosts = {cluster_host(name) for name in ("a.b", "a-b", "a_b", "A.b", "a..b", "x" * 63)}
    assert len(hosts) == 6
    assert all(re.fullmatch(r"[a-z0-9]{1,63}\.cluster\.berth\.internal", host) for host in hosts)


def test_what_is_not_a_key_gets_no_certificate():
    with pytest.raises(InputError, match="P-256"):
        issue_for_cluster("east", KEY[:-1])
