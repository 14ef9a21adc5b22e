"""Changes a document as a tree, since few changes to its bytes get past its syntax."""

import ast
import collections
import json
import random

from berth_core.errors import InputError
from berth_core.syntax.yaml_json import load_documents
from tests.fuzz.target import ROOT

_NUMBERS = [0, 1, -1, 2, 1000, 65536, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64, 10**400, 0.5, -0.0, 1e308, 1e-320]
ODD_TEXTS = ["", " ", "\n", "\0", "..", "/", "~", "[", "²", "٣", "İ", "\u2028", "nan", "inf", "1e999", "9" * 20]
_LONG_TEXTS = ["9" * 400, "9" * 4400, "a" * 300]
_OTHERS = [None, True, False, [], {}, [None], [[]], [{}], {"": None}]


def literals(sources):
    """Return the short texts in these modules, among which are the keys and keywords that they look for."""
    words = set()
    for source in sources:
        paths = list(ROOT.glob(source))
        assert paths, f"there is no module at {source}"
        for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 400:
                parts = node.value.split()
                # A sentence is a message, but a list of names in camel case is a schema.
                if len(parts) == 1 or any(part[0].islower() and not part.islower() for part in parts):
                    words.update(part for part in parts if len(part) < 60)
    return sorted(words)


class TreeMutator:
    def __init__(self, seeds, words, mutate_bytes):
        self.accepted = collections.deque(seeds, maxlen=1000)  # The latest such inputs.
        self._seeds = seeds
        self._words = words
        self._mutate_bytes = mutate_bytes
        self._parts = [(key, parent[key]) for seed in seeds for parent, key in _places(_load(seed))]

    def __call__(self, data, max_size, seed):
        dice = random.Random(seed)
        # Most of a corpus is refused at its first fault, and a second one would never be reached.
        data = dice.choice((data, dice.choice(self._seeds), dice.choice(self.accepted)))
        documents = _load(data)
        if not documents or dice.random() < 0.1:
            return self._mutate_bytes(data, max_size)
        for _ in range(dice.choice((1, 1, 2, 3))):
            if places := list(_places(documents)):
                self._change(dice, *dice.choice(places))
        return "\n---\n".join(json.dumps(each, ensure_ascii=False) for each in documents).encode()[:max_size]

    def _change(self, dice, parent, key):
        value, (other_key, other) = parent[key], dice.choice(self._parts)
        match dice.randrange(10):
            case 0:
                del parent[key]
            case 1:
                parent[key] = _copy(dice.choice(dice.choice((_NUMBERS, ODD_TEXTS, _OTHERS))))
            case 2:
                parent[key] = _copy(dice.choice([part for name, part in self._parts if name == key] or [other]))
            case 3 if isinstance(parent, list):
                parent.insert(dice.randrange(len(parent) + 1), _copy(value))
            case 3:
                parent[str(other_key)] = _copy(other)
            case 4 if isinstance(parent, dict):
                parent[dice.choice(self._words)] = _copy(dice.choice((value, other, *_OTHERS[:3], 1, "1")))
            case 5 if isinstance(parent, dict):
                parent[self._text(dice, key)] = parent.pop(key)
            case _ if isinstance(value, str):
                parent[key] = self._text(dice, value)
            case _ if isinstance(value, int | float):
                parent[key] = not value if isinstance(value, bool) else dice.choice(_NUMBERS)
            case _:
                parent[key] = _copy(other)

    def _text(self, dice, text):
        if dice.random() < 0.4:
            return self._mutate_bytes(text.encode() or b"a", len(text.encode()) + 32).decode(errors="ignore")
        word = dice.choice(dice.choice((self._words, self._words, ODD_TEXTS + _LONG_TEXTS)))
        start, end = sorted(dice.randint(0, len(text)) for _ in range(2))
        return dice.choice((word, text[:start] + word + text[end:]))


def _load(data):
    try:
        return _copy(load_documents(data, "input"))
    except InputError:
        return []


def _copy(value):
    return json.loads(json.dumps(value, default=str))


def _places(parent):
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        yield parent, key
        if isinstance(value, dict | list):
            yield from _places(value)
