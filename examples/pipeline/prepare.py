"""Draws noisy points from two spirals, and splits them for training, validation and testing."""

import csv
import math
import random

rng = random.Random(7)
for name, count in (("train", 150), ("validation", 100), ("test", 100)):
    with open(f"{name}.csv", "w", newline="") as file:
        for _ in range(count):
            label, radius = rng.choice((-1, 1)), rng.uniform(0.2, 2)
            x, y = (label * radius * wave(4 * radius) + rng.gauss(0, 0.12) for wave in (math.cos, math.sin))
            csv.writer(file).writerow((x, y, label))
    print(f"{name}.csv has {count} points")
