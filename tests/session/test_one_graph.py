"""One graph serves a run, and `explain` says why another was needed."""

import pytest
import torch
import transformers as hf

from ortmodule import ORTModule, explain
from ortmodule.session import session
from parity import assert_parity, randn, train_step
from small_models import Program


def test_a_fine_tune_has_one_graph_for_training_and_one_for_evaluation(tmp_path, monkeypatch):
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 50}
    net = ORTModule(hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**sizes)))

    def collate(lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return {"input_ids": torch.randint(50, mask.shape), "attention_mask": mask, "labels": mask[:, 2]}

    batches = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 5, "remove_unused_columns": False}
    options = hf.TrainingArguments(tmp_path, num_train_epochs=2, eval_strategy="epoch", report_to=[], **batches)
    traces = []
    monkeypatch.setattr(session, "export", lambda *given, export=session.export: traces.append(1) or export(*given))
    hf.Trainer(net, options, collate, list(range(4, 18)), list(range(4, 17))).train()
    report = explain(net)
    assert len(report.graphs) == len(traces) == 2 and not report.graph_breaks, report


def test_sizes_stay_fixed_where_symbolic_ones_would_end_the_graph():
    wrappers = []
    model = Program(lambda m, x: m.features(x) * divmod(len(x), 3)[0] + round(len(x), -1))
    assert_parity(
        lambda m: wrappers.append(ORTModule(m)) or wrappers[0], model, lambda net: [train_step(net, randn(7, 6))]
    )
    report = explain(wrappers[0])
    assert len(report.graphs) == 1 and not report.graph_breaks and "static sizes" in str(report)


def sets_flag(m, x):
    if m.flag is None:
        m.flag = 2 if x.dim() == 2 else 3
    return m.features(x) * m.flag


def reads_flag_before(m, x):
    gain = 5 if m.flag is None else 1
    if m.flag is None:
        m.flag = 2
    return m.features(x) * gain


def sets_more(m, x):
    if m.flag is None:
        m.flag, m.count = 2, m.count + 1
    return m.features(x) * m.count


def sets_another_owner_too(m, x):
    if m.flag is None:
        m.flag = 2
        m.body.flag = 4
    return m.features(x) * m.body.flag


def sets_flag_by_a_call(m, x):
    if m.flag is None:
        m.flag = "a".upper()
    return m.features(x) * len(m.flag)


@pytest.mark.parametrize("forward", [sets_flag, reads_flag_before, sets_more, sets_another_owner_too])
def test_a_flag_that_a_call_sets(forward):
    def run(net):
        for flag in (None, 2, None, 2, 7, True):
            net.flag, net.body.flag = flag, 1
            yield train_step(net, randn(4, 6)), net.flag, net.count

    (model := Program(forward)).count = 1
    assert_parity(ORTModule, model, run)


def test_two_traces_share_one_graph():
    (model := Program(sets_flag_by_a_call)).flag = None
    net = ORTModule(model)
    for _ in range(2):
        net(randn(4, 6))
    assert len(explain(net).graphs) == 1


def masked(m, x, mask=None):
    return m.features(x) * (m.gain if m.training else 1) * (1 if mask is None else mask)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda net, x: net(x, mask=x[:, :1]), "mask` was None and is now a tensor"),
        (lambda net, x: net.eval()(x, mask=None), "training` was True and is now False"),
        (lambda net, x: torch.no_grad()(net)(x, mask=None), "the gradient mode changed"),
        (lambda net, x: net(x[:1], mask=None), "the graph before needed `2 <= "),
        (
            lambda net, x: net(x.requires_grad_(), mask=None),
            "tensor [?, 6] and is now a float32 tensor [?, 6] with a grad",
        ),
    ],
)
def test_explain_says_why_a_graph_is_new(change, why):
    (model := Program(masked)).gain = 2
    (net := ORTModule(model))(randn(4, 6), mask=None)
    change(net, randn(4, 6))
    first, second = (report := explain(net)).compilations
    assert not first.why and why in second.why and second.seconds > 0
    assert "New because   graph 2: " in str(report) and "compiled in" in str(report)
