"""Reads the findings of `berth doctor`."""

import asyncio
import json

from berth.doctor.examination import examine
from berth_api.v1.status_pb2 import Verdict


class Report:
    def __init__(self, rows):
        self.rows = rows

    @classmethod
    def of_command(cls, mesh, *arguments, env=None):
        result = mesh.cli("doctor", "-o", "json", *arguments, env=env, check=False)
        report = cls(json.loads(result.stdout))
        assert (result.returncode, result.stderr) == (1 if report.all("fault") else 0, "")
        return report

    @classmethod
    def of_file(cls, folder, config, **options):
        """The command's work, without the time that its process takes to start."""
        (folder / "checked.yaml").write_text(json.dumps(config, default=str))
        checks = asyncio.run(examine(folder / "checked.yaml", folder / "state", **options))
        rows = [{key: getattr(each, key) for key in ("subject", "topic", "message", "verdict")} for each in checks]
        return cls([row | {"verdict": Verdict.Name(row["verdict"])[8:].lower()} for row in rows])

    def all(self, verdict, topic=None, subject=""):
        rows = (row for row in self.rows if row["verdict"] == verdict and row["subject"].startswith(subject))
        return [row["message"] for row in rows if topic in (None, row["topic"])]

    def one(self, verdict, topic, subject=""):
        found = self.all(verdict, topic, subject)
        assert len(found) == 1, self.rows
        return found[0]
