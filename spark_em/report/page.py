"""A fit as one HTML page. It runs no script, fetches nothing, and escapes all user text."""

import base64
import io
from collections.abc import Sequence
from html import escape

lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from spark_em.core.fit_record import FitRecord
from spark_em.core.tables import Table
from spark_em.report.summary import build_header_lines, format_row

#: Images have more pixels than they occupy on the page, so they stay sharp on dense displays.
_IMAGE_DPI = 130
_CSS_PIXELS_PER_INCH = 90

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.05rem; margin: 1.6rem 0 .3rem } p { margin: .2rem 0 }
.warning { color: #a40000; font-weight: 600 }
img { max-width: 100%; margin-top: 1.2rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
tr > :first-child { text-align: left; padding-left: 0 }
</style>"""


def render_page(record: FitRecord, attachments: Sequence[Table | Figure]) -> str:
    """Return a complete HTML document around the result of `render_fragment`."""
    title = escape(record.settings.kind.replace("-", " ").capitalize())
    head = [_HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>"]
    return "\n".join([*head, render_fragment(record, attachments), "</html>\n"])


def render_fragment(record: FitRecord, attachments: Sequence[Table | Figure] = ()) -> str:
    """Return the summary without a style sheet, as a notebook displays it.

    `attachments` appear above the tables of parameters. Figures among them are closed.
    """
    elements = [f"<p><code>{escape(repr(record.settings))}</code></p>"]
    for line in build_header_lines(record):
        attribute = ' class="warning"' if line.is_warning else ""
        elements.append(f"<p{attribute}>{escape(line.text)}</p>")
    for item in (*attachments, *record.describe_params()):
        elements.append(_render_table(item) if isinstance(item, Table) else _render_figure(item))
    return "\n".join(elements)


def _render_table(table: Table) -> str:
    table = table.truncate_rows()
    header = _render_row("th", table.header)
    body = "".join(_render_row("td", row) for row in table.rows)
    return f"<h2>{escape(table.title)}</h2>\n<div><table>\n{header}{body}</table></div>"


def _render_row(tag: str, row: Sequence[object]) -> str:
    elements = "".join(f"<{tag}>{escape(text)}</{tag}>" for text in format_row(row))
    return f"<tr>{elements}</tr>\n"


def _render_figure(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_IMAGE_DPI)
    pyplot.close(figure)
    alt_text = "; ".join(f"{axes.get_ylabel()} against {axes.get_xlabel()}" for axes in figure.axes)
    width = figure.get_figwidth() * _CSS_PIXELS_PER_INCH
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img alt="{escape(alt_text)}" width="{width:.0f}" src="{source}">'
