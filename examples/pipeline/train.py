"""Trains one model: train.py GAMMA RIDGE."""

import json
import sys
from pathlib import Path

from model import fit, read, squared_error

gamma, ridge = map(float, sys.argv[1:])
model = fit(read("train"), gamma, ridge)
model["validation_error"] = squared_error(model, read("validation"))
Path("model.json").write_text(json.dumps(model))
print(f"validation error {model['validation_error']:.3f}")
