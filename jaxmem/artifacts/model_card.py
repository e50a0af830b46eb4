"""An export's model card. All its metrics come from the run's metrics.json."""

import re
from typing import Any, NamedTuple

import jinja2

from jaxmem.artifacts.report.formatting import format_metric
from jaxmem.artifacts.report.summary import build_summary_notes
from jaxmem.runs.report_sections import Metrics, ReportSections
from jaxmem.version import VERSION


class BankSummary(NamedTuple):
    """What the model card states about the exported bank."""

    entry_count: int
    revision: int
    digest: str
    has_history: bool
    has_index: bool


def render_model_card(
    name: str, metrics: Metrics, sections: ReportSections, bank: BankSummary | None, **template_variables: Any
) -> str:
    loader, undefined = jinja2.PackageLoader("jaxmem.artifacts", ""), jinja2.StrictUndefined
    environment = jinja2.Environment(loader=loader, undefined=undefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"escape_markdown": _escape_markdown, "format_metric": format_metric}
    evaluation = metrics.get("evaluate", {})
    return environment.get_template("model_card.md.jinja").render(
        name=name,
        version=VERSION,
        data=metrics.get("data", {}),
        example_noun=sections.example_noun,
        tables=sections.build_tables(metrics),
        notes=build_summary_notes(metrics, sections) if metrics else [],
        bank=bank,
        evaluated_revision=evaluation.get("bank_revision", metrics.get("evolve", {}).get("bank_revision", 0)),
        evaluated_digest=evaluation.get("bank_digest"),
        **template_variables,
    )


def _escape_markdown(text: str) -> str:
    """Escape user-supplied text so that it cannot render as HTML, a link or a table delimiter."""
    return re.sub(r"[\\`*<>\[\]|&]", r"\\\g<0>", " ".join(text.split()))
