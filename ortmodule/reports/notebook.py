"""A report as HTML, for a notebook. Names, paths and code are the user's, so all text is escaped."""

from collections.abc import Sequence
from html import escape

Section = tuple[str, list[str]]  # a title and its lines

_CELL = 'style="text-align: left; vertical-align: top"'


def as_html(verdict: str, sections: Sequence[Section], programs: Sequence[str]) -> str:
    rows = [
        f"<tr><th {_CELL}>{escape(title)}</th><td {_CELL}>{'<br>'.join(map(escape, lines))}</td></tr>"
        for title, lines in sections
    ]
    folded = [
        f"<details><summary>Program {number}</summary><pre>{escape(program)}</pre></details>"
        for number, program in enumerate(programs, 1)
    ]
    # The classes keep Jupyter from reading text between dollar signs as a formula.
    body = f"<p><b>{escape(verdict)}</b></p><table>{''.join(rows)}</table>{''.join(folded)}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
