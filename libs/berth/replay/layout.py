"""The parts of a report: one HTML page that loads nothing and runs nothing."""

import html
from collections.abc import Mapping, Sequence
from importlib.resources import files

from berth.cli.output import harmless
from berth.replay.plots import swatch


def document(title: str, facts: Mapping[str, str], results: str, notes: Sequence[str], style: str = "") -> str:
    items = "".join(f"<li>{text(note[:1].upper() + note[1:])}</li>" for note in notes)
    ending = f'<h2>Notes</h2>\n<ul class="aside">{items}</ul>' if notes else ""
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Berth replay of {text(title)}</title>
<style>{files("berth.replay").joinpath("page.css").read_text(encoding="utf-8")}{style}</style>
</head>
<body>
<h1>Berth replay</h1>
<dl>{"".join(f"<dt>{name}</dt><dd>{text(fact)}</dd>" for name, fact in facts.items())}</dl>
<h2>Results</h2>
{results}
{ending}
</body>
</html>
"""


def gpu_count(gpus: float) -> str:
    return f"{gpus:,.3f}".rstrip("0").removesuffix(".")


def amounts(gpus: float, cpus: float) -> str:
    whole_cpus = f"{cpus:,.1f}".removesuffix(".0")
    return f"{gpu_count(gpus)} GPU{'s' * (gpus != 1)} and {whole_cpus} CPU{'s' * (whole_cpus != '1')}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, swatches: bool = True) -> str:
    body = ""
    for index, (name, *cells) in enumerate(rows):
        figures = (f'<td data-label="{label}">{text(cell)}</td>' for label, cell in zip(header[1:], cells, strict=True))
        body += f'<tr><th scope="row">{swatch(index) if swatches else ""}{text(name)}</th>{"".join(figures)}</tr>\n'
    head = "".join(f'<th scope="col">{label}</th>' for label in header)
    return f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table>"


def legend(names: Sequence[str]) -> str:
    items = "".join(f"<li>{swatch(index)}{text(name)}</li>" for index, name in enumerate(names))
    return f'<ul class="legend">{items}</ul>'


def text(words: str) -> str:
    return html.escape(harmless(words))
