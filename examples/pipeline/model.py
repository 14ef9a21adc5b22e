"""Kernel ridge regression with a Gaussian kernel, as a classifier of points labelled -1 or 1."""

import csv
import math


def read(name):
    with open(f"inputs/data/{name}.csv", newline="") as file:
        return [((float(x), float(y)), int(label)) for x, y, label in csv.reader(file)]


def kernel(a, b, gamma):
    return math.exp(-gamma * math.dist(a, b) ** 2)


def fit(examples, gamma, ridge):
    """Solve (K + ridge I) weights = labels by elimination. The matrix is positive definite, so no row is swapped."""
    points = [point for point, _ in examples]
    rows = [[*(kernel(a, b, gamma) + ridge * (a is b) for b in points), label] for a, label in examples]
    for at in range(len(rows)):
        pivot = [each / rows[at][at] for each in rows[at]]
        rows = [[each - row[at] * other for each, other in zip(row, pivot, strict=True)] for row in rows]
        rows[at] = pivot
    return {"gamma": gamma, "ridge": ridge, "points": points, "weights": [row[-1] for row in rows]}


def predict(model, point):
    pairs = zip(model["weights"], model["points"], strict=True)
    return sum(weight * kernel(point, other, model["gamma"]) for weight, other in pairs)


def squared_error(model, examples):
    return sum((predict(model, point) - label) ** 2 for point, label in examples) / len(examples)


def accuracy(model, examples):
    return sum(predict(model, point) * label > 0 for point, label in examples) / len(examples)
