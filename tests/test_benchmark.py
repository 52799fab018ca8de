"""`make benchmark`: what it resumes, and what it writes. Nothing is timed here."""

import json
import sys
import time
from pathlib import Path

import pytest
import torch

import ortmodule

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import compare
import measure
import pages
from jobs import ALL_WORKLOADS


def results_of(ours, theirs):
    parts = {"speed": ("ortmodule", ours), "compile": ("compile", theirs)}
    return {"machine": "a CPU"} | {
        part: {model: {rival: row} for model, row in rows.items()} for part, (rival, rows) in parts.items()
    }


def test_each_workload_has_a_place_in_the_tables():
    assert sorted(compare.WORKLOADS) == sorted(ALL_WORKLOADS)


def test_the_headline_leaves_out_the_models_apart_and_says_what_is_missing():
    ours = {model: {"speedup": 2.0} for model in pages.MODELS} | {"vit": {"speedup": 1.0}, "t5": {"speedup": 4.0}}
    theirs = {"vit": {"speedup": 1.5}, "mamba": {"error": "stopped", "limit": 90}, "lstm": {"error": "no"}}
    found = pages.blocks(results_of(ours | {"long_attention": {"speedup": 99.0}}, theirs))
    found = {name: text.replace("\N{MULTIPLICATION SIGN}", "") for name, text in found.items()}
    assert "| **2.00** | **1.50 (1 of 18)** |" in found["headline"]
    assert "measured on | 1.00 | 1.50 |" in found["headline"] and "| Highest | 4.00 `t5` |" in found["headline"]
    for row in "2.00 | over 90 s", "2.00 | failed", "99.00 | not measured":
        assert row in found["speed"]
    assert found["memory"] == "Not measured."


def test_the_pages_have_a_block_for_each_table_and_keep_their_prose(tmp_path):
    results, copies = results_of({"vit": {"speedup": 7.77}}, {}), [tmp_path / page.name for page in pages.PAGES]
    for page, copy in zip(pages.PAGES, copies):
        copy.write_text(page.read_text())
    pages.write(results, copies)
    readme, performance = (copy.read_text() for copy in copies)
    assert "7.77" in readme and "## Method" in performance
    assert all(block in performance for block in pages.blocks(results).values())


def test_a_run_saves_each_result_and_the_next_goes_on(tmp_path, monkeypatch, capsys):
    def measured(part, workload, names, args):
        with (tmp_path / "calls").open("a") as calls:
            print(workload, file=calls)
        time.sleep(60 * (workload == "t5"))
        return {name: {"speedup": 2.5 / (workload != "gpt2")} for name in names}

    monkeypatch.setattr(compare, "measured", measured)
    monkeypatch.setattr(compare, "SLOW_IMPORTS", ())
    options = ["--parts", "speed", "--folder", str(tmp_path), "--print"]
    compare.main(["vit", "gpt2", *options])
    compare.main(["vit", "gpt2", "t5", "--limit", "0.5", *options])
    compare.main(["--minutes", "0", *options])
    assert (tmp_path / "calls").read_text().replace("t5", "").split() == ["gpt2", "vit"]  # t5 may be stopped sooner
    saved = json.loads((tmp_path / "results.json").read_text())["speed"]
    assert saved["t5"]["ortmodule"]["limit"] == 0.5 and "error" in saved["gpt2"]["ortmodule"]
    assert "| `vit` | not measured | 2.50" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="another machine or depth"):
        compare.main(["--depth", "1", *options])


def test_products_can_be_turned_off():
    rival = measure.Rival("no-products", torch.nn.Linear(256, 256), lambda net, x: net(x).sum(), measure.Options())
    rival.step(torch.randn(256, 256))
    assert {kernel for name, kernel in ortmodule.explain(rival.net).kernels if name == "matmul"} == {"aten"}
