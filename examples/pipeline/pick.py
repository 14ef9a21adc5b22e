"""Picks the model with the least validation error, and tests it on points that played no part in the choice."""

import json
from pathlib import Path

from model import accuracy, read

models = [json.loads(path.read_text()) for path in Path("inputs/models").glob("*/model.json")]
best = min(models, key=lambda model: model["validation_error"])
best["test_accuracy"] = accuracy(best, read("test"))
Path("best.json").write_text(json.dumps(best))
print(f"best of {len(models)}: gamma={best['gamma']:g} ridge={best['ridge']:g}, accuracy {best['test_accuracy']:.0%}")
