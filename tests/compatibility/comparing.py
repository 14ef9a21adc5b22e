"""What counts as a break. Each function returns one line for each break, and none for an addition."""

from collections import defaultdict


def surface_breaks(released, today):
    """Compare two parts of what `probes.surface` prints."""
    assert released, "nothing was found in the release, so nothing would be compared"
    breaks = []
    for name, before in released.items():
        now = today.get(name)
        if now is None:
            if before["within"] in today or not before["within"]:
                breaks.append(f"{name} is gone")
            continue
        for fact, value in before["fixed"].items():
            if now["fixed"].get(fact) != value:
                breaks.append(f"{name} has changed its {fact} from {value} to {now['fixed'].get(fact)}")
        if now["accepts"] is not None:
            lost = ["any value"] if before["accepts"] is None else set(before["accepts"]) - set(now["accepts"])
            breaks += [f"{name} no longer allows {each}" for each in sorted(lost)]
        for limit, value in now["limits"].items():
            if value < before["limits"].get(limit, float("inf")):
                breaks.append(f"{name} has a tighter {limit}")
    for name, now in today.items():
        was_optional = not released[name]["required"] if name in released else now["within"] in released
        if now["required"] and was_optional:
            breaks.append(f"{name} is now required")
    return breaks


def field_breaks(released, today):
    """Compare the paths and types of the fields in two sets of JSON answers."""
    breaks = []
    for step, answer in released.items():
        if "error" in answer:  # An older release lacks some commands.
            continue
        if "error" in today[step]:
            breaks.append(f"{step} fails: {today[step]['error']}")
            continue
        now = _types_by_path(today[step])
        for path, types in _types_by_path(answer).items():
            if path not in now:
                breaks.append(f"{step}: {path} is gone")
            elif types != {"null"} and now[path] - {"null"} != types - {"null"}:
                breaks.append(f"{step}: {path} was {' or '.join(sorted(types))}, not {' or '.join(sorted(now[path]))}")
    return breaks


def _types_by_path(answer):
    names = {dict: "an object", list: "an array", str: "text", bool: "a boolean", type(None): "null"}
    types = defaultdict(set)
    pending = [("", answer)]
    for path, value in pending:
        types[path].add(names.get(type(value), "a number"))
        if isinstance(value, dict):
            pending += [(f"{path}.{key}".lstrip("."), each) for key, each in value.items()]
        elif isinstance(value, list):
            pending += [(f"{path}[]", each) for each in value]
    return types


def value_breaks(released, today, path=""):
    """Compare two JSON values. Only an object may have gained something."""
    if isinstance(released, dict) and isinstance(today, dict):
        breaks = []
        for key, value in released.items():
            place = f"{path}/{key}".lstrip("/")
            breaks += value_breaks(value, today[key], place) if key in today else [f"{place} is gone"]
        return breaks
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        pairs = enumerate(zip(released, today, strict=True))
        return [line for index, pair in pairs for line in value_breaks(*pair, f"{path}/{index}")]
    return [] if released == today else [f"{path} was {released!r}, not {today!r}"]
