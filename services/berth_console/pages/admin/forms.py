"""The page that every change goes through: it says what will happen, takes a reason, and shows errors in place."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

import typer
from aiohttp import web

from berth.cli.options import parse_duration
from berth_console.api import RefusalError
from berth_console.routing import Done, action, page, render
from berth_console.visit import Visit

PAGE_SIZE = 100


class Field(NamedTuple):
    name: str
    label: str = ""
    hint: str = ""
    type: str = "text"  # Or checkbox, textarea or hidden. With choices, it is a menu.
    value: str = ""
    required: bool = False
    choices: Sequence[str] = ()
    cue: str = ""  # A pattern for the API's refusals that are about it, since those do not name a field.


_REASON = Field("reason", "Reason", "It goes in the audit trail.", cue="^the reason must")


class Outcome(NamedTuple):
    """What is shown in the reply itself, since a redirect would have to carry it in an address or a cookie."""

    heading: str
    secret: str = ""
    advice: str = ""
    command: str = ""
    warnings: Sequence[str] = ()


class Typed(dict[str, str]):
    """What was typed. A field that was not sent is empty."""

    def __missing__(self, name: str) -> str:
        return ""

    def seconds(self, name: str) -> float | None:
        try:
            return parse_duration(self[name]) if self[name] else None
        except typer.BadParameter as error:
            raise FieldError(name, error.message) from None

    def count(self, name: str) -> int:
        text = self[name]
        if text and not (text.isdecimal() and len(text) < 10 and int(text)):
            raise FieldError(name, "write a whole number from 1 to 999999999, or leave it empty")
        return int(text or 0)

    def words(self, name: str) -> list[str]:
        return self[name].replace(",", " ").split()

    def pairs(self, name: str) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for word in self.words(name):
            key, equals, value = word.partition("=")
            if not equals or key in pairs:
                raise FieldError(name, f'write "{key}" once, as {key}=VALUE')
            pairs[key] = value
        return pairs


class FieldError(RefusalError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(400, message)
        self.field = field


class Form(NamedTuple):
    heading: str
    explanation: str
    button: str  # Empty if there is nothing to do.
    back: str
    run: Callable[[Typed], Awaitable[Done | Outcome]]
    fields: Sequence[Field] = ()
    danger: bool = False


Describe = Callable[[Visit, Typed], Awaitable[Form]]


def change(path: str) -> Callable[[Describe], Describe]:
    """Serve a form and its sending. The function gets the address's query, which names what is to change."""

    def add(describe: Describe) -> Describe:
        @page(path, "admin/form.html")
        async def show(visit: Visit) -> Mapping[str, Any]:
            return _shown(await describe(visit, query_of(visit)))

        @action(path)
        async def send(visit: Visit, sent: Any) -> Done | web.Response:
            form = await describe(visit, query_of(visit))
            texts = {name: text for name, text in sent.items() if isinstance(text, str)}
            lines = {field.name for field in form.fields if field.type == "textarea"}  # Their indentation counts.
            typed = Typed({name: text if name in lines else text.strip() for name, text in texts.items()})
            try:
                result = await form.run(typed)
            except RefusalError as error:
                return render(visit, "admin/form.html", _shown(form, typed, error), error.status)
            if isinstance(result, Done):
                return result
            return render(visit, "admin/outcome.html", {"outcome": result, "back": form.back})

        return describe

    return add


def _shown(form: Form, typed: Typed | None = None, error: RefusalError | None = None) -> Mapping[str, Any]:
    fields, faulty = [*form.fields, _REASON] if form.button else [], ""
    if isinstance(error, FieldError):
        faulty = error.field
    elif error and error.status in (400, 404, 409):
        faulty = next((each.name for each in fields if each.cue and re.search(each.cue, str(error))), "")
    return {"form": form, "fields": fields, "typed": typed, "error": error, "faulty": faulty}


def query_of(visit: Visit) -> Typed:
    return Typed({name: text.strip() for name, text in visit.request.query.items()})


def address(path: str, **query: str) -> str:
    return f"{path}?{urlencode(query)}"
