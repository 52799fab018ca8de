import copy

import pytest
import torch

import ortmodule
from ortmodule.legacy import merge_activation_summary
from ortmodule.legacy.subscribers import GlobalSubscriberManager, StatisticsSubscriber, inspect_activation
from small_models import Program


@pytest.fixture(autouse=True)
def no_subscribers(monkeypatch):
    monkeypatch.setattr(GlobalSubscriberManager, "subscribers", [])


def statistics(file):
    fields = dict(line.split(": ") for line in file.read_text().splitlines()[1:])
    return [float(fields[name]) for name in ("size", "min", "max", "mean", "std", "nan", "neg", "pos")]


def test_a_wrapped_run_writes_what_an_eager_one_does(tmp_path):
    eager = Program(lambda m, x: {"y": m.head(inspect_activation("../mine", m.features(x)))})
    wrapped, x = ortmodule.ORTModule(copy.deepcopy(eager)), torch.randn(4, 6)
    for name, model in ("pt", eager), ("ort", wrapped):
        GlobalSubscriberManager.subscribers = []
        GlobalSubscriberManager.subscribe(model, [StatisticsSubscriber(tmp_path / name, 1, 2, bucket_size=5)])
        for step in range(3):
            model(x + step)["y"].square().sum().backward()
    assert len(ortmodule.explain(wrapped).graphs) == 1
    torch.testing.assert_close(wrapped.body.weight.grad, eager.body.weight.grad)

    def listed(run, step):
        return (tmp_path / run / f"step_{step}" / "order.txt").read_text().split()

    assert listed("ort", 0) == listed("ort", 2) == ["..%2Fmine_forward", "..%2Fmine_backward"]
    assert listed("ort", 1) == listed("pt", 1) and len(listed("pt", 1)) == 8
    for name in listed("pt", 1):
        ours, theirs = (statistics(tmp_path / run / "step_1" / name) for run in ("ort", "pt"))
        assert ours == pytest.approx(theirs, abs=1e-5)
    y = torch.nn.functional.linear(x + 1, eager.body.weight, eager.body.bias).detach()
    expected = [32, y.min(), y.max(), y.mean(), y.std(), 0, (y < 0).sum(), (y > 0).sum()]
    assert statistics(tmp_path / "ort/step_1/Linear_1_0th_output_forward") == pytest.approx(
        list(map(float, expected)), abs=1e-5
    )

    arguments = [f"--{name}_dir={tmp_path / name}" for name in ("pt", "ort", "output")]
    merge_activation_summary.main(arguments)
    assert (tmp_path / "output/merge_ort/step_1.txt").read_text().count("first values") == 8
    with pytest.raises(SystemExit):
        merge_activation_summary.main(arguments)
    merge_activation_summary.main([*arguments, "--overwrite"])


def test_an_existing_folder_is_kept_unless_overridden(tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    with pytest.raises(FileExistsError):
        StatisticsSubscriber(folder)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="working directory"):
        patch.chdir(folder)
        StatisticsSubscriber(folder, override_output_dir=True)
    StatisticsSubscriber(folder, override_output_dir=True)
    assert not folder.exists()


def test_inspecting_needs_a_subscriber():
    with pytest.raises(RuntimeError, match="subscribe"):
        inspect_activation("x", torch.ones(1))
