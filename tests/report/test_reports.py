import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from markdown_it import MarkdownIt

from support import corpus
from support.cli import ckpt
from support.small_models import Net, saved

HOSTILE = (
    "<img src=x onerror=alert(1)>|[a](b) ![c](d) *e* _f_ `g` &amp; \\ www.example.test http://h.test \x1b[31m\n# i"
)
SPELLED = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")
OUR_TAGS = {
    *("html", "head", "meta", "title", "style", "body", "footer", "div", "h1", "h2", "p", "pre", "code", "strong"),
    *("dl", "dt", "dd", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"),
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.attributes = set(), [], set()
        content = path.read_text(encoding="utf-8")
        self.feed(MarkdownIt().enable("table").render(content) if path.suffix == ".md" else content)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def sides(tmp_path):
    state = Net().state_dict()
    tuned = {name: tensor + ("layers.0" not in name) for name, tensor in state.items()}
    return saved(tmp_path / "a.pt", state | {HOSTILE: torch.ones(7)}), saved(tmp_path / "b.pt", tuned)


@pytest.mark.parametrize("suffix", ["md", "html"])
@pytest.mark.parametrize("command", ["diff-state", "load-mismatch", "inspect"])
def test_names_stay_text(sides, tmp_path, command, suffix):
    report = tmp_path / f"report.{suffix}"
    if command == "inspect":
        ckpt(command, sides[0], "--stats", "--report", report).expect(0)
    else:
        assert "\x1b" not in ckpt(command, *sides, "--report", report).expect(1).out
    page = Page(report)
    assert SPELLED in page.texts
    assert page.tags <= OUR_TAGS
    assert not page.attributes & {"src", "href", "onerror"}


def test_a_report_has_the_verdict_and_the_chart_and_is_reproducible(sides, tmp_path):
    reports = [tmp_path / name for name in ("r.md", "r.html", "again.html")]
    found = ckpt("diff-state", *sides, "--json", *(f"--report={each}" for each in reports[:2])).expect(1).json
    for report in reports[:2]:
        texts = "".join(Page(report).texts)
        assert all(each["message"] in texts for each in found["verdicts"][1:])
        assert "Drift by layer" in texts
    assert "█" * 30 in reports[0].read_text(encoding="utf-8")
    ckpt("diff-state", *sides, "--report", reports[2], "--jobs", 1).expect(1)
    assert reports[1].read_bytes() == reports[2].read_bytes()


def test_a_damaged_checkpoint_is_reported(tmp_path):
    run = corpus.copy_of("z3-bf16-w3", tmp_path)
    ckpt("inspect", run, "--verify", "--all", "--report", tmp_path / "good.md").expect(0)
    assert "Verified." in Page(tmp_path / "good.md").texts
    corpus.only(run, "*rank_1*optim_states.pt").unlink()
    ckpt("inspect", run, "--report", tmp_path / "bad.md").expect(1)
    assert "Damaged: 1 problem." in Page(tmp_path / "bad.md").texts


def test_where_a_report_may_not_go(sides, tmp_path):
    run = corpus.copy_of("z2-fp32-w1", tmp_path)
    (tmp_path / "old.md").write_text("old")
    named_as_a_report = shutil.copy(sides[0], tmp_path / "weights.html")
    before = corpus.snapshot(tmp_path)
    for report, flags, kind in [
        (tmp_path / "r.pdf", [], "usage"),
        (tmp_path / "old.md", [], "exists"),
        (run / "global_step3" / "r.md", ["--force"], "inside-tag"),
        (named_as_a_report, ["--force"], "output-is-input"),
    ]:
        result = ckpt("diff-state", named_as_a_report, sides[1], "--report", report, "--json", *flags)
        assert result.expect(2).kinds("error") == [kind]
    assert corpus.snapshot(tmp_path) == before
    ckpt("diff-state", *sides, "--report", tmp_path / "old.md", "--force").expect(1)
    assert (tmp_path / "old.md").read_text(encoding="utf-8").startswith("# ckpt diff-state")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_the_page(sides, tmp_path):
    ckpt("diff-state", *sides, "--report", tmp_path / "r.html").expect(1)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    done = subprocess.run(["chromium", *flags, (tmp_path / "r.html").as_uri()], capture_output=True, timeout=120)
    (tmp_path / "dom.html").write_bytes(done.stdout)
    page = Page(tmp_path / "dom.html")
    assert SPELLED in page.texts
    assert page.tags <= OUR_TAGS


def test_conversions_and_restores_are_reported(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    assert ckpt("convert-zero", run, tmp_path / "out.pt", "--quiet", "--report", tmp_path / "c.MD").expect(0).out == ""
    assert "all CRCs match" in "".join(Page(tmp_path / "c.MD").texts)
    corpus.only(run / "global_step10", "*rank_1*").unlink()
    printed = ckpt("restore", run, "--print-path", "--report", tmp_path / "r.HTML").expect(0).out
    page = Page(tmp_path / "r.HTML")
    assert {"Passed over", f" {printed.strip()}"} <= set(page.texts)
    assert page.tags <= OUR_TAGS
    for report in ("", tmp_path / "c.MD"):
        refused = ckpt("convert-zero", run, tmp_path / "new.pt", "--tag", "best", "--report", report, "--json")
        assert refused.expect(2).kinds("error") == ["exists" if report else "usage"]
    assert not (tmp_path / "new.pt").exists()
