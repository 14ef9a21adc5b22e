"""What people type on one line: selectors, quantities, durations and patterns."""

import math

from berth._files.ignore_files import IgnoreFile
from berth.cli.jobs.moments import parse_since, parse_until
from berth.cli.options import parse_duration
from berth.supervisor.ports import split_address
from berth_core.model import CPU, MEMORY
from berth_core.syntax.edge_labels import JOB_LABEL_PARSERS
from berth_core.syntax.globs import Globs
from berth_core.syntax.host_rules import parse_constraints, parse_fitness
from berth_core.syntax.name_patterns import NamePattern, stem
from berth_core.syntax.node_files import parse_taint
from berth_core.syntax.quantities import MAX_AMOUNT, format_amount, format_gpus, parse_gpus, parse_quantity
from berth_core.syntax.selector_templates import fill_selector
from berth_core.syntax.selectors import matches, parse_selector
from tests.fuzz.target import accepted, as_text, each_of, target

_SYNTAX = "libs/berth_core/syntax"
_LABELS = {"zone": "a", "cores": "8"}
_WRITTEN = {
    "In": "{} in ({})",
    "NotIn": "{} notin ({})",
    "Gt": "{}>{}",
    "Lt": "{}<{}",
    "Exists": "{}",
    "DoesNotExist": "!{}",
}


@target(
    [
        "zone in (a,b),!spot,example.com/tier!=gold",
        "cores>4,cores<16,zone==a,disk notin (hdd)",
        '{{ $z := index .labels "zone" }}{{- if $z }}zone={{ $z }}{{ else }}plan={{ .plan }}{{ end -}}',
        "{{/* a */}}{{ with .labels.cores }}cores in ({{ . }}){{ end }}",
    ],
    f"{_SYNTAX}/selector*.py",
)
def selectors(data):
    selector = fill_selector(as_text(data), {".plan": "small"}, _LABELS)
    matches(selector, _LABELS)
    with accepted():
        written = ",".join(_WRITTEN[each.operator].format(each.key, ",".join(each.values)) for each in selector)
        assert parse_selector(written) == selector


@target(["500m", "1.5Gi", "2e3", "+.25", "9223372036854775807", "3 GB"], f"{_SYNTAX}/quantities.py")
def quantities(data):
    text = as_text(data)
    for resource in (MEMORY, CPU, "example.com/widget"):
        amount = parse_quantity(resource, text)
        with accepted():
            assert 0 <= amount <= MAX_AMOUNT
            assert parse_quantity(resource, format_amount(resource, amount)) == amount
    gpus = parse_gpus(text)
    with accepted():
        assert parse_gpus(format_gpus(gpus)) == gpus


@target(
    ["90", "1h30m", ".5s250ms", "30d", "2026-03-01", "2026-03-01T14:30+02:00", "9:30", "0001-01-02T00:00Z"],
    "libs/berth/cli/jobs/moments.py",
    "libs/berth/cli/options.py",
)
def durations(data):
    def duration(text):
        assert 0 <= parse_duration(text) < math.inf

    each_of(as_text(data), duration, lambda text: parse_since(text).timestamp(), parse_until)


@target(
    [
        "UniqueHostAttr(set=db, attribute=zone), ExclusiveHost",
        "BalancedHostAttr(set=a, expected=3), HostAttrValue(value=x)",
        "bin-pack(cpu, network)",
        "team=ml:NoSchedule",
        "48.2_-16.4",
        "[::1]:7443",
    ],
    f"{_SYNTAX}/host_rules.py",
)
def host_rules(data):
    parsers = parse_constraints, parse_fitness, parse_taint, *JOB_LABEL_PARSERS.values()
    each_of(as_text(data), *parsers, lambda text: split_address(text, "--listen"))


@target(["out/a.pt\nout/**/*.pt", "run-12\nrun-[0-9]?", "a[b\n*[[]*", "x/y\n./[!a-c]/*"], f"{_SYNTAX}/globs.py")
def patterns(data):
    """A name, and then a pattern."""
    name, _, glob = as_text(data).partition("\n")
    pattern = NamePattern(glob)
    if pattern.matches(name):
        assert pattern.may_be_among(f"\n{name}\n")
        assert pattern.may_be_among_stems(stem(f"\n{name}\n"))
    Globs([glob])(name.encode())


@target(
    [
        "a/b.log\n*.log\n!keep/**/x\n/build/\n# a\n",
        "a b\n\\#a\\ \n[[:alpha:]]?[!0-9]\n**/c/**\n",
        f"{'a' * 100}\n*a*a*a*a*a*a*b\n",
        f"{'a/' * 50}a\n**/a/**/b\n",
    ],
    "libs/berth/_files/ignore_files.py",
)
def ignore_files(data):
    """A path, and then the file."""
    path, _, content = data.partition(b"\n")
    rules = IgnoreFile(content, b"")
    rules.ignores(path[:255], False)
    rules.ignores(path[:255], True)
    rules.brings_back_within(path[:255])
