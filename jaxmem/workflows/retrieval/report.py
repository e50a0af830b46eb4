"""Report sections of a retrieval run: Hit@k tables and their notes."""

from jaxmem.artifacts.report.summary import format_count_notes
from jaxmem.runs.report_sections import Metrics, MetricsTable, ReportSections

METHOD_LABELS = {
    "tfidf": "TF-IDF (untrained)",
    "bm25": "BM25 (untrained)",
    "dense": "Dense search (untrained)",
    "bm25_queries": "BM25 with the training queries",
    "dense_head": "Dense with a trained head",
    "tuned": "Fine-tuned bi-encoder",
    "tuned_reranked": "Fine-tuned bi-encoder, reranked",
    "generated": "jaxmem, generated",
    "default": "jaxmem, default",
}
ENTRY_SUBSET_LABELS = {"added": "entries added later", "built": "the entries of the build"}


def build_tables(metrics: Metrics) -> list[MetricsTable]:
    """Build one table per held-out split, test first, and one per entry subset of that split."""
    tables = []
    for split in ("test", "dev"):
        if results := metrics.get("evaluate", {}).get(split):
            tables.append(_build_hit_table(results, f"held-out {split} queries"))
            for subset, label in ENTRY_SUBSET_LABELS.items():
                if subset in results:
                    tables.append(_build_hit_table(results[subset], f"of those, for {label}"))
    return tables


def _build_hit_table(results: Metrics, description: str) -> MetricsTable:
    columns = [name.capitalize() for name in results["methods"]["generated"]]
    rows = {METHOD_LABELS[method]: list(hit_rates.values()) for method, hit_rates in results["methods"].items()}
    return MetricsTable(f"{results['queries']:,} {description}", columns, rows)


def build_notes(metrics: Metrics) -> list[str]:
    evaluation = metrics.get("evaluate", {})
    notes = []
    for split in ("dev", "test"):
        counts = evaluation.get(split, {}).get("cut", {})
        notes += format_count_notes({f"{split} {name.replace('_', ' ')} truncated": counts[name] for name in counts})
    if "fusion" in evaluation:
        notes.append("Default mode's weights were fitted on dev, so its dev metrics are slightly optimistic.")
    results = evaluation.get("test") or evaluation.get("dev", {})
    methods = results.get("methods", {})
    if "dense_head" in methods and "tuned" not in methods and evaluation["bank_revision"]:
        notes.append("The bank has been written to: evaluate.tune_again = true adds the fine-tuned baseline.")
    if abstention := results.get("abstention"):
        notes.append(
            f"With --min-probability 0.5, {abstention['answered']:.0%} of the queries are answered, "
            f"{abstention['right_when_answered']:.0%} of those correctly; with their entries removed, "
            f"{abstention['silent_without_entry']:.0%} would get no hit."
        )
    if "index" in metrics and not metrics["index"]["practised"]:
        notes.append("There are no training queries, so the model learned from the entries' texts alone.")
    return notes


REPORT_SECTIONS = ReportSections(
    build_tables,
    build_notes,
    example_noun="queries",
    results_title="Retrieval",
    results_caption=(
        "Hit@k is the fraction of queries whose experience is among the first k hits. Untrained methods never see "
        "the training queries. Generated is the model's beam search alone; default fuses it with search by content."
    ),
    highlighted_rows={METHOD_LABELS["generated"], METHOD_LABELS["default"]},
    headline_count=2,
)
