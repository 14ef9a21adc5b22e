"""The labels on location and battery, which keep the names that the Vela scheduler gave them."""

import re
from collections.abc import Callable
from typing import NamedTuple

from berth_core.error_text import describe
from berth_core.errors import InputError

PREFIX = "polaris-slo-cloud.github.io/"
# On nodes.
LOCATION = PREFIX + "geo-location"
BATTERY_LEVEL = PREFIX + "battery.level"
BATTERY_CAPACITY = PREFIX + "battery.capacity-mah"
# On jobs.
TARGET_LOCATION = PREFIX + "geo-location.target-location"
MAX_DISTANCE = PREFIX + "geo-location.max-distance-km"
MIN_BATTERY_LEVEL = PREFIX + "battery.min-level"
MIN_BATTERY_CAPACITY = PREFIX + "battery.min-capacity-mah"

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_AMOUNT = re.compile(_NUMBER)
_LOCATION = re.compile(rf"(-?{_NUMBER})_(-?{_NUMBER})")


class Location(NamedTuple):
    latitude: float
    longitude: float


def parse_location(text: str) -> Location:
    match = _LOCATION.fullmatch(text)
    if not match or abs(float(match[1])) > 90 or abs(float(match[2])) > 180:
        raise InputError(f"{describe(text)} is not a location; write LATITUDE_LONGITUDE in degrees, such as 48.2_16.4")
    return Location(float(match[1]), float(match[2]))


def parse_distance(text: str) -> float:
    if not _AMOUNT.fullmatch(text) or float(text) == 0:
        raise InputError(f"{describe(text)} is not a distance; write kilometres above 0, such as 25")
    return float(text)


def parse_battery_level(text: str) -> float:
    if not _AMOUNT.fullmatch(text) or float(text) > 100:
        raise InputError(f"{describe(text)} is not a battery level; write a number from 0 to 100")
    return float(text)


def parse_battery_capacity(text: str) -> float:
    if not _AMOUNT.fullmatch(text):
        raise InputError(f"{describe(text)} is not a battery capacity; write a number of mAh, such as 4000")
    return float(text)


JOB_LABEL_PARSERS: dict[str, Callable[[str], object]] = {
    TARGET_LOCATION: parse_location,
    MAX_DISTANCE: parse_distance,
    MIN_BATTERY_LEVEL: parse_battery_level,
    MIN_BATTERY_CAPACITY: parse_battery_capacity,
}
