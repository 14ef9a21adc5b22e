"""The shape of the source tree. Which folder may import which is in pyproject.toml."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
GENERATED = ROOT / "libs/berth_api"
MOST_MODULES = 25


def test_no_source_folder_has_more_than_25_modules():
    modules = [path for top in ("libs", "services") for path in (ROOT / top).rglob("*.py") if path.stem != "__init__"]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in modules if not path.is_relative_to(GENERATED))
    assert "libs/berth_core" in counts
    crowded = {folder: count for folder, count in counts.items() if count > MOST_MODULES}
    assert not crowded, "group these folders' modules by subject"
