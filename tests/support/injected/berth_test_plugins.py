"""Plugins that let a test steer scores and conflicts from labels."""

from berth.plugins import Filter, Rejection, Reserve, Score


class Grade(Score):
    static = True

    def score(self, shape, nodes):
        return nodes.label("grade").map(lambda grade: float(grade or 0), float)


class Contested(Filter):
    """As a commit plugin, it finds a conflict on every node whose grade is at least the job's `contested` label."""

    def filter(self, shape, nodes):
        lowest = float(dict(shape.rules.labels).get("contested", "inf"))
        yield Rejection(nodes.label("grade").map(lambda grade: float(grade or 0) >= lowest), "are contested")


class Diary(Reserve):
    def __init__(self, config):
        self._path = config["path"]

    def reserve(self, candidate):
        self._write("reserve", candidate)

    def unreserve(self, candidate):
        self._write("unreserve", candidate)

    def _write(self, verb, candidate):
        with open(self._path, "a") as diary:
            diary.write(f"{candidate.job_id} {verb} {candidate.node}\n")
