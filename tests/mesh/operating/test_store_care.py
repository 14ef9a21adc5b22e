"""Backing up, losing, restoring and moving the store, as an operator does."""

import json
import shutil

import pytest

import berth
from tests.support.doctor import Report
from tests.support.mesh import Mesh
from tests.support.s3 import shared_s3


def test_a_store_is_backed_up_lost_and_restored_into_a_bucket(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "input").write_text("data")
    folder = tmp_path / "state/store"
    with Mesh(tmp_path, {"store": {"folder": folder, "keepFree": 0}}, ledger="sqlite") as mesh:
        client = mesh.client()
        spec = berth.JobSpec(["cp", "input", "output"], upload=project, keep=["output"])
        job = client.wait(client.submit(spec), timeout=60)
        assert "copied the store" in mesh.cli("backup", "monday.db").stdout
        mesh.cli("backup", "--ledger-only", "small.db")
        assert [path.name for path in tmp_path.glob("*.store")] == ["monday.db.store"]

        shutil.rmtree(folder)
        assert "it was emptied" in Report.of_command(mesh).one("fault", "store")
        with pytest.raises(berth.BerthError, match="is not the one that holds"):
            client.submit(spec)
        with pytest.raises(berth.BerthError, match="is not the one that holds"):
            client.download(job.id, to=tmp_path / "results")
        assert client.wait(client.submit(berth.JobSpec(["true"])), timeout=60).state == "succeeded"

        mesh.config = {"store": (bucket := shared_s3().new_store())}
        mesh.up_arguments()
        reloaded = mesh.cli("reload", check=False)
        assert "store" in reloaded.stdout + reloaded.stderr
        assert "bucket" not in json.loads((mesh.state_dir / "mesh.yaml").read_text())["store"]
        mesh.down()
        for name in ("ledger.db", "ledger.db-wal", "ledger.db-shm"):
            (mesh.state_dir / name).unlink(missing_ok=True)
        shutil.copy(tmp_path / "monday.db", mesh.state_dir / "ledger.db")
        objects, copy = shared_s3().objects(bucket), tmp_path / "monday.db.store"
        for file in filter(lambda path: path.is_file(), copy.rglob("*")):
            objects.put(str(file.relative_to(copy)), file.read_bytes())
        mesh.up()
        mesh.client().download(job.id, to=tmp_path / "results")
        assert (tmp_path / "results/output").read_text() == "data"
        report = Report.of_command(mesh)
        assert (len(report.all("ok", "store")), report.all("fault")) == (2, [])
        assert "was not copied" in mesh.cli("backup", "tuesday.db").stderr
        assert all(shared_s3().secret not in text for text in (str(report.rows), mesh.log("submit")))


def test_the_doctor_checks_a_store_that_no_submit_uses_yet(tmp_path):
    store = shared_s3().new_store()
    assert "takes writes" in Report.of_file(tmp_path, {"store": store}).one("ok", "store")
    assert list(shared_s3().objects(store).list().collect()) == []
    report = Report.of_file(tmp_path, {"store": store | {"bucket": "s3://absent"}})
    assert report.one("fault", "store").startswith("the store's bucket s3://absent cannot be used")
    assert "is full" in Report.of_file(tmp_path, {"store": {"keepFree": "1Ei"}}).one("fault", "store")
    (tmp_path / "file").touch()
    assert "not a folder" in Report.of_file(tmp_path, {"store": {"folder": "file/in"}}).one("fault", "store")
