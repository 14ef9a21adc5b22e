"""Kubernetes' syntax for names and labels. Each check returns its argument, or raises InputError."""

import functools
import re

from berth_core.error_text import describe
from berth_core.errors import InputError

_PART = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_DNS_LABEL = re.compile(_PART)
_DNS_NAME = re.compile(rf"{_PART}(?:\.{_PART})*")
_WORD = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_WORD_RULE = 'up to 63 letters, digits, "-", "_" and ".", with a letter or digit at each end'
_DNS_RULE = "lower-case letters, digits and {}, with a letter or digit at each end"


def check_dns_label(name: str) -> str:
    """For containers and namespaces."""
    if len(name) > 63 or not _DNS_LABEL.fullmatch(name):
        raise InputError(f"{describe(name)} is not a valid name; use up to 63 " + _DNS_RULE.format('"-"'))
    return name


def check_dns_name(name: str) -> str:
    """For pods."""
    if not _is_dns_name(name):
        raise InputError(f"{describe(name)} is not a valid name; use up to 253 " + _DNS_RULE.format('"-" or "."'))
    return name


@functools.lru_cache(maxsize=4096)
def check_label_key(key: str) -> str:
    prefix, slash, word = key.rpartition("/")
    if not _WORD.fullmatch(word) or (slash and not _is_dns_name(prefix)):
        raise InputError(
            f'{describe(key)} is not a valid key; use {_WORD_RULE}, after an optional prefix such as "example.com/"'
        )
    return key


def check_label_value(value: str) -> str:
    if value and not _WORD.fullmatch(value):
        raise InputError(f"{describe(value)} is not a valid label value; use {_WORD_RULE}")
    return value


def _is_dns_name(name: str) -> bool:
    return len(name) <= 253 and _DNS_NAME.fullmatch(name) is not None
