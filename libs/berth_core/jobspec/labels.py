"""Checks labels, on a job and in its node selector."""

from berth_core.error_text import nearest
from berth_core.jobspec.annotations import ANNOTATIONS
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, child, mapping, parsed
from berth_core.model import Labels
from berth_core.syntax.edge_labels import JOB_LABEL_PARSERS, MAX_DISTANCE, PREFIX, TARGET_LOCATION
from berth_core.syntax.labels import check_label_key, check_label_value

MAX_LABELS = 256


def read_labels(value: object, path: str) -> Labels:
    if value is None:
        return ()
    fields = mapping(value, path)
    if len(fields) > MAX_LABELS:
        raise FieldError(path, f"it has {len(fields):,} labels, and the limit is {MAX_LABELS}")
    labels = []
    for key, content in fields.items():
        at = child(path, key)
        parsed(key, at, check_label_key)
        # A southern latitude starts with "-", which no other label may.
        labels.append((key, parsed(content, at, str if key == TARGET_LOCATION else check_label_value)))
    return tuple(sorted(labels))


def read_job_labels(value: object, path: str, review: Review) -> Labels:
    """Also check the labels that plugins read, so that no plugin meets one that it cannot."""
    labels = read_labels(value, path)
    for key, content in labels:
        if key in ANNOTATIONS:
            raise FieldError(child(path, key), "Berth reads this setting from annotations, not labels; move it there")
        if parse := JOB_LABEL_PARSERS.get(key):
            parsed(content, child(path, key), parse)
        elif key.startswith(PREFIX):
            known = [label.removeprefix(PREFIX) for label in JOB_LABEL_PARSERS]
            if guess := nearest(key.removeprefix(PREFIX), known):
                review.warnings.append(f"the label {key} has no effect on a job; did you mean {PREFIX}{guess}?")
        if key == MAX_DISTANCE and TARGET_LOCATION not in dict(labels):
            review.warnings.append(f"the label {key} has no effect without {TARGET_LOCATION}")
    return labels
