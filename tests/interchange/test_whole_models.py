"""The long checks: the benchmark models' round trip, a model too large to run, and a sample of ONNX's own cases."""

import random
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf

import ortmodule
from onnx_files import run_in_onnxruntime

ROOT = Path(__file__).parents[2]
WORKLOADS = runpy.run_path(str(ROOT / "benchmarks/workloads.py"))["WORKLOADS"]
CUTS = {"num_hidden_layers": 1, "n_layer": 1, "num_layers": 1, "depths": [1, 1, 1, 1]}


def train(model, batch, loss_of):
    """One step. Gives the loss."""
    model.zero_grad()
    loss = loss_of(model(**batch))
    loss.backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    return loss.detach()


@pytest.mark.sweep
@pytest.mark.parametrize("name", WORKLOADS)
def test_round_trip(name, wrap, tmp_path, monkeypatch):
    def shallow(config):
        return lambda **options: config(**{key: CUTS.get(key, value) for key, value in options.items()})

    for config in ("BertConfig", "GPT2Config", "LlamaConfig", "T5Config", "ViTConfig", "ResNetConfig"):
        monkeypatch.setattr(hf, config, shallow(getattr(hf, config)))
    (model, full_batch), path = WORKLOADS[name](), tmp_path / "model.onnx"

    def batch(step, rows):
        return {
            key: (x if x.dim() in (1, 4) else x[:, : 64 + step])[:rows].clone() for key, x in full_batch(step).items()
        }

    def answered(step, rows):
        found = batch(step, rows)
        if "input_ids" in found and found["labels"].dim() == 2:  # the cut may have left no label
            found["labels"][:, 1] = 7
        return found

    train(wrap(model.train()), answered(0, 2), lambda output: output["loss"])
    with warnings.catch_warnings(action="ignore"):
        ortmodule.export(model, (), path, answered(0, 2))
    other = answered(1, 3)
    expected = model.eval()(**other)
    for key, y in run_in_onnxruntime(path, other).items():
        torch.testing.assert_close(y, expected[key].detach(), atol=2e-4, rtol=1e-3)

    imported = ortmodule.from_onnx(path)
    before = train(imported, other, lambda output: output[0] if isinstance(output, tuple) else output)
    torch.testing.assert_close(before, expected["loss"].detach(), atol=2e-4, rtol=1e-3)
    model.zero_grad()
    expected["loss"].backward()
    for key, parameter in imported.named_parameters():
        if (gradient := model.get_parameter(key).grad) is not None:
            assert (parameter.grad - gradient).norm() <= 5e-3 * gradient.norm() + 1e-5, key
    has_attention = name not in ("resnet", "tiny_mlp")
    assert ("attention" in ortmodule.explain(imported).rewrites) == has_attention

    ortmodule.export(imported, (), path, other)
    assert run_in_onnxruntime(path, other)["loss"] < before


WHISPER = """
import torch, transformers as hf, ortmodule
sides = {f"{side}_{key}": value for side in ("encoder", "decoder")
         for key, value in dict(layers=32, attention_heads=20, ffn_dim=5120).items()}
config = hf.WhisperConfig(d_model=1280, num_mel_bins=128, use_cache=False, **sides)
with torch.device("meta"):
    model = hf.WhisperForConditionalGeneration(config)
    batch = dict(input_features=torch.empty(8, 128, 3000), decoder_input_ids=torch.empty(8, 448, dtype=torch.long))
wrapper = ortmodule.ORTModule(model.eval())
assert wrapper(**batch).logits.requires_grad
report = ortmodule.explain(wrapper)
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]  # ru_maxrss would inherit the parent's peak
print(model.num_parameters(), report.rewrites.count("attention"), peak)
"""


@pytest.mark.sweep
def test_whisper_large_is_captured_and_planned_on_the_meta_device():
    script = f"import sys; sys.path[:0] = {sys.path!r}\n{WHISPER}"
    parameters, attentions, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", script]).split()[-3:])
    print(f"{parameters:,} parameters in {kilobytes / 2**20:.2f} GB")
    assert parameters > 1.5e9 and attentions == 96 and kilobytes < 2 * 2**20


@pytest.mark.sweep
@pytest.mark.parametrize("example", ["finetune_onnx", "custom_operator", "custom_kernel"])
def test_examples(example, monkeypatch):
    monkeypatch.setattr("ortmodule.operators.contests.CANDIDATES", {})
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"))


def test_a_sample_of_onnxs_own_cases(tmp_path):
    conformance = runpy.run_path(str(ROOT / "scripts/conformance.py"))
    cases = random.Random(0).sample(conformance["load_cases"](), 200)
    verdicts = [conformance["run_case"](case, tmp_path, eager=index >= 15) for index, case in enumerate(cases)]
    assert not [(case.name, why) for case, (verdict, why) in zip(cases, verdicts) if verdict == "wrong"]
    assert sum(verdict == "right" for verdict, _ in verdicts) > 0.85 * len(cases)
