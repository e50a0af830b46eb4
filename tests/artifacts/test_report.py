from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmem
from jaxmem.artifacts.report import run_report
from jaxmem.artifacts.report.bank_view import RevisionDiff
from jaxmem.memory.bank import NewEntry
from jaxmem.memory.journal import Journal, Played
from jaxmem.sid.space import SidSpace
from tests import adversarial_texts


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_bytes().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count_class(self, class_name):
        return sum(attributes.get("class") == class_name for _, attributes in self.tags)


@pytest.fixture
def run(tmp_path):
    run_directory = tmp_path / "<i>run"
    adversarial_texts.create_bank(run_directory / "bank.sqlite").close()
    (run_directory / "episodes" / "grpo").mkdir(parents=True)
    for step in (1, 10):
        (run_directory / "episodes" / "grpo" / f"{step:06}.txt").write_text(
            f"sample {step}. {adversarial_texts.TEXTS[0]}"
        )
    return run_directory


def test_report_escapes_texts_and_has_no_external_links(run, command):
    assert command("report", run, "--history")[0] == 0
    page = ParsedPage(run / "report.html")
    assert all(text in page.text for text in [*adversarial_texts.TEXTS, "<i>run", "sample 10."])
    assert "sample 1." not in page.text
    tags = [tag for tag, _ in page.tags]
    assert tags.count("script") == 1 and not {"img", "i"} & set(tags) and {"ins", "del"} < set(tags)
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in page.tags)
    assert (page.count_class("branch"), page.count_class("leaf")) == (3, 9)


@pytest.mark.parametrize("new_text", ["Ask the on-call engineer.", ""])
def test_report_omits_replaced_text_unless_history_is_requested(tmp_path, new_text):
    secret = "The password is xylophone."
    entries = [NewEntry((0, 0), secret), NewEntry((0, 1), "Rotate the logs.")]
    (tmp_path / "episodes" / "grpo").mkdir(parents=True)
    (tmp_path / "episodes" / "grpo" / "000001.txt").write_text(f"Guidance: {secret}")
    with jaxmem.Bank.create(tmp_path / "bank.sqlite", SidSpace((2, 2)), entries) as bank:
        Journal(bank).record(Played("s", 0, "t", "q", secret, secret, [((0, 0), 1)], None, None))
        bank.put((0, 0), new_text, note=f"Removed: {secret}")
    text = ParsedPage(jaxmem.report_run(tmp_path)).text
    assert "xylophone" not in text and "Rotate the logs." in text and new_text in text
    assert secret in ParsedPage(jaxmem.report_run(tmp_path, history=True)).text


def test_large_bank_is_subsampled_with_note(run, monkeypatch, tmp_path):
    monkeypatch.setattr(run_report, "MAX_ENTRIES", 2)
    monkeypatch.setattr(run_report, "MAX_REVISIONS", 1)
    page = ParsedPage(jaxmem.report_run(run, tmp_path / "part.html", history=True))
    assert page.count_class("leaf") == 3 and "3 of 8 entries" in page.text and "1 of the 9 SIDs" in page.text


def test_report_rejects_non_html_output_and_missing_run(run, command, tmp_path):
    assert command("report", run, "--out", run / "bank.sqlite")[0] == command("report", tmp_path)[0] == 2


@settings(derandomize=True, max_examples=50)
@given(st.text("ab \n.\u6570"), st.text("ab \n.\u6570"))
def test_word_diff_reconstructs_both_texts(before, after):
    spans = list(RevisionDiff(before, after, 2, "now", "", None, 0, 0).compute_word_diff())
    assert "".join(text for tag, text in spans if tag != "insert") == before
    assert "".join(text for tag, text in spans if tag != "delete") == after
