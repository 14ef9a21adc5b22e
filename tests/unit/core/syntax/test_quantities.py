from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth_core.errors import InputError
from berth_core.syntax.quantities import MAX_AMOUNT, format_amount, parse_quantity

CPU = [("100m", 100), ("0.1", 100), (".5", 500), ("5.", 5000), ("0.1m", 1), ("100u", 1), ("1.0005", 1001)]
CPU += [("2.007", 2007), (2.007, 2007), (2, 2000), (Decimal("1.00000000000000000001"), 1001), ("+1", 1000), ("-0", 0)]
MEMORY = [("1k", 1000), ("1Ki", 1024), ("1e3", 1000), ("1E3", 1000), ("1E", 10**18), ("1.5Gi", 1610612736)]
MEMORY += [
    ("400M", 400_000_000),
    ("400m", 1),
    ("8Ei", MAX_AMOUNT),
    ("1e99999999999", MAX_AMOUNT),
    ("1e-99999999999", 1),
]
INVALID = ["", "1K", "1ki", "1KB", "1Gb", "1 Gi", "1e", "1e1.5", "1e3Ki", "1_000", "NaN", ".", "1\n", "\u0663"]


@pytest.mark.parametrize(("value", "millicores"), CPU)
def test_cpu_is_rounded_up_to_millicores(value, millicores):
    assert parse_quantity("cpu", value) == millicores


@pytest.mark.parametrize(("value", "amount"), MEMORY)
def test_memory_is_rounded_up_to_bytes(value, amount):
    assert parse_quantity("memory", value) == amount


@pytest.mark.parametrize("value", [*INVALID, True, None, [1], float("inf")])
def test_invalid_quantities_are_refused(value):
    with pytest.raises(InputError, match="is not a quantity"):
        parse_quantity("memory", value)


@pytest.mark.parametrize("value", ["-1", -1, "-1n"])
def test_negative_quantities_are_refused(value):
    with pytest.raises(InputError, match="is negative"):
        parse_quantity("cpu", value)


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 16Gi"):
        parse_quantity("memory", "16 GB")


@pytest.mark.parametrize(
    ("resource", "amount", "text"),
    [
        ("cpu", 500, "500m"),
        ("cpu", 4000, "4"),
        ("memory", 53220 * 2**20, "53220Mi"),
        ("memory", 2**34, "16Gi"),
        ("memory", 400_000_000, "400M"),
        ("memory", 0, "0"),
        ("nvidia.com/gpu", 1024, "1024"),
    ],
)
def test_amounts_are_written_as_people_write_them(resource, amount, text):
    assert format_amount(resource, amount) == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(["cpu", "memory", "pods"]), st.integers(0, MAX_AMOUNT))
def test_a_formatted_amount_reads_back_exactly(resource, amount):
    assert parse_quantity(resource, format_amount(resource, amount)) == amount
