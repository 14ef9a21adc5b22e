import pytest

from berth.supervisor.resolve import read_config


@pytest.mark.parametrize(
    ("text", "names"), [("pools: []", ["local"]), ("clusters: []", ["local"]), ("defaultCluster: false", [])]
)
def test_a_file_that_names_no_cluster_gets_this_machine_unless_it_declines(tmp_path, text, names):
    (file := tmp_path / "berth.yaml").write_text(text)
    assert [cluster.name for cluster in read_config(file).clusters] == names
