import re

import pages
import pytest

import terrace
from terrace.cli.main import main


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return pages.written(tmp_path_factory.mktemp("page"), pages.LAYERS, "--arch", "avx2")


def from_line(listing, line):
    pairs = zip(listing["text"].split("\n"), listing["origins"], strict=True)
    return "\n".join(text for text, origin in pairs if origin == line)


def test_a_matmul_is_followed_through_every_pass_to_its_kernel(page):
    data = pages.data_of(page)
    listings = [stage["listing"] for stage in data["stages"] if stage["listing"]]
    assert 5 < len(listings) < len(data["stages"])
    assert all(from_line(listing, pages.FIRST) for listing in listings)
    (kernel,) = (k["forms"] for k in data["code"] if k["module"].startswith("contract"))
    assert "vector.contract" in from_line(kernel["MLIR"], pages.FIRST)
    assert "define " in kernel["LLVM IR"]["text"]
    assert "vfmadd" in kernel["Assembly"]["text"]


def test_a_later_layer_is_paired_with_the_first_op_by_op(page):
    twins = pages.data_of(page)["twins"]
    assert twins == {str(pages.SECOND): [pages.FIRST], str(pages.SECOND_ABS): [pages.FIRST_ABS]}


def test_layers_that_differ_are_not_paired_though_they_pack_alike(tmp_path):
    text = pages.LAYERS.replace("%b = linalg.abs", "%b = linalg.negf")
    assert pages.data_of(pages.written(tmp_path, text, "--arch", "avx2"))["twins"] == {}


def test_the_lifetimes_add_up_to_the_peak(page):
    memory = pages.data_of(page)["report"]["memory"]

    def alive(step):
        return sum(
            b["bytes"] for b in memory["buffers"] if b["first_step"] <= step <= b["last_step"]
        )

    steps = [buffer["first_step"] for buffer in memory["buffers"]]
    assert max(map(alive, steps)) == alive(memory["peak_step"]) == memory["peak_bytes"] > 0
    assert {b["offset"] is None for b in memory["buffers"] if b["kept_in"] == "arena"} == {False}
    assert pages.INSERT in [buffer["line"] for buffer in memory["buffers"]]


def test_the_page_is_the_same_each_time_and_refers_to_no_other_file(page):
    before = page.read_text()
    assert pages.written(page.parent, pages.LAYERS, "--arch", "avx2").read_text() == before
    assert not re.search(r"\b(src|href)=|url\(|@import", before)


def test_a_program_adds_nothing_to_the_markup(page, tmp_path):
    def markup(path):
        return re.sub(r'(<script id="data"[^>]*>)[\w+/=]*', r"\1", path.read_text())

    other = pages.written(tmp_path, pages.WITH_MARKUP, "--target", "cuda", name=pages.MARKUP_FILE)
    assert markup(other) == markup(page)
    data = pages.data_of(other)
    assert data["report"]["entry"] == pages.MARKUP
    assert ".entry" in data["code"][0]["forms"]["PTX"]["text"]


def test_a_saved_program_shows_the_source_lines_that_it_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    terrace.compile(terrace.parse(pages.LAYERS), target="reference").save("p.terrace")
    assert main(["explain", "p.terrace", "--html", "p.html"]) == 0
    data = pages.data_of(tmp_path / "p.html")
    assert "%u = tensor.insert" in from_line(data["source"], pages.INSERT)
    assert "tensor.insert" in from_line(data["stages"][0]["listing"], pages.INSERT)


def test_after_prints_the_ir_even_of_a_pass_that_changed_nothing(tmp_path, capsys):
    (source := tmp_path / "p.mlir").write_text(pages.WITH_MARKUP)
    for name, wanted in ("decompose", "linalg.abs"), ("one-shot-bufferize", "memref.store"):
        assert main(["explain", str(source), "--after", name]) == 0
        assert wanted in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--html p.mlir", "would overwrite p.mlir"),
        ("--html nowhere/p.html", "there is no folder nowhere"),
        ("--after tiles", "choose one of parse, "),
    ],
)
def test_a_wrong_request_is_refused(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (source := tmp_path / "p.mlir").write_text(pages.WITH_MARKUP)
    assert main(["explain", "p.mlir", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert source.read_text() == pages.WITH_MARKUP
