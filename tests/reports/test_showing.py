"""A report outside the terminal's `print`: at the end of a script, and in a notebook."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import ortmodule
from ortmodule.__main__ import main

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, torch, ortmodule
from neighbour import WIDTH

def train():
    ortmodule.ORTModule(torch.nn.Linear(WIDTH, 2))(torch.randn(3, WIDTH)).sum().backward()
    ortmodule.ORTFunction(torch.sin)
    assert ortmodule.verify(torch.nn.Linear(WIDTH, 2), torch.randn(3, WIDTH))  # whose copies are not the script's

if __name__ == "__main__":
    print(sys.argv[1:])
    train()
    sys.exit(3)
"""


def test_report_runs_a_script_as_it_is_and_explains_wrappers_that_are_gone(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("WIDTH = 4")
    arguments = ["--help", "--", "a b"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "kernels")))}
    command = [sys.executable, "-m", "ortmodule", "report", tmp_path / "train.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    given, module, function = done.stdout.split("\n\n")
    assert given == str(arguments) and module.startswith("Linear: 100% of the matrix work ran in 1 graph")
    assert function.startswith("sin: nothing has been captured")


def test_report_refuses_a_missing_script(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ortmodule", "report", "absent.py"])
    with pytest.raises(SystemExit):
        main()
    assert "there is no file absent.py" in capsys.readouterr().err


def test_a_notebook_shows_the_summary_and_the_programs_and_names_stay_text():
    net = ortmodule.ORTModule(type("<b>Net</b> & co", (torch.nn.Linear,), {})(4, 2))
    net(torch.randn(3, 4)).sum().backward()
    report = ortmodule.explain(net)
    page = ElementTree.fromstring(report._repr_html_().replace("<br>", "\n"))
    assert page.find("p/b").text == str(report).splitlines()[0]
    assert {row[0].text: row[1].text for row in page.iter("tr")}["Fallbacks"] == "none"
    assert [block.text for block in page.iter("pre")] == report.programs
