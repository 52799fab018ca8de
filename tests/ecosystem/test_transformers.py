"""Transformers' Trainer, PEFT and generation give eager's losses and weights."""

import copy

import peft
import pytest
import torch
import transformers as hf

from ortmodule import ORTModule, explain


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes))


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))


def dataset():
    rows = torch.randint(32, (16, 7), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row.masked_fill(row < 8, -100), "unused": "text"} for row in rows]


def fit(model, folder, resume=None, **options):
    arguments = hf.TrainingArguments(
        folder,
        **{"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
        | {"logging_steps": 1, "disable_tqdm": True, "report_to": [], "use_cpu": True}
        | options,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=dataset(), eval_dataset=dataset())
    trainer.train(resume_from_checkpoint=resume)
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trained_alike(net, model, tolerance=1e-5):
    torch.testing.assert_close(net.state_dict(), model.state_dict(), rtol=tolerance, atol=tolerance)
    assert any(node.op_type == "YieldOp" for graph in explain(net).graphs for node in graph.graph.node)


def test_train_evaluate_save_and_resume(tmp_path):
    model, net = language_model(), ORTModule(language_model())
    eager, expected = fit(model, tmp_path / "eager", gradient_accumulation_steps=2)
    trainer, losses = fit(net, tmp_path / "ours", gradient_accumulation_steps=2)
    assert losses == pytest.approx(expected, abs=2e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(eager.evaluate()["eval_loss"], abs=1e-5)
    assert_trained_alike(net, model)

    trainer.save_model(tmp_path / "final")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_trained_alike(net, loaded, 0)

    resumed = ORTModule(language_model())
    fit(resumed, tmp_path / "resumed", tmp_path / "ours" / "checkpoint-2", gradient_accumulation_steps=2)
    assert_trained_alike(resumed, model)


@pytest.mark.parametrize(
    ("prepare", "options", "tolerance"),
    [
        pytest.param(lambda model: model, {"bf16": True}, 5e-3, marks=pytest.mark.sweep),
        (lambda model: model, {"gradient_checkpointing": True}, 1e-5),
        pytest.param(with_lora, {"gradient_checkpointing": True}, 1e-5, marks=pytest.mark.sweep),
    ],
    ids=["bf16", "checkpointing", "lora with checkpointing"],
)
def test_trainer_options(tmp_path, prepare, options, tolerance):
    model, net = prepare(language_model()), ORTModule(prepare(language_model()))
    _, expected = fit(model, tmp_path / "eager", **options)
    _, losses = fit(net, tmp_path / "ours", **options)
    assert losses == pytest.approx(expected, abs=20 * tolerance)
    assert_trained_alike(net, model, tolerance)


@pytest.mark.parametrize("wrap_first", [pytest.param(True, marks=pytest.mark.sweep), False])
def test_lora_trains_switches_off_saves_and_merges(tmp_path, wrap_first):
    model = with_lora(language_model())
    net = with_lora(ORTModule(language_model())) if wrap_first else ORTModule(with_lora(language_model()))
    assert fit(net, tmp_path / "ours")[1] == pytest.approx(fit(model, tmp_path / "eager")[1], abs=2e-4)
    assert_trained_alike(net, model)
    assert (tmp_path / "ours" / "checkpoint-4" / "adapter_model.safetensors").exists()

    ids = torch.arange(6)[None]
    with net.disable_adapter():
        torch.testing.assert_close(net(ids).logits, language_model()(ids).logits)
    torch.testing.assert_close(net.merge_and_unload()(ids).logits, model(ids).logits)


def test_generate_compiles_nothing():
    model = language_model().eval()
    net, prompt = ORTModule(copy.deepcopy(model)), torch.arange(3, 7)[None]
    assert torch.equal(net.generate(prompt, max_new_tokens=8), model.generate(prompt, max_new_tokens=8))
    assert not explain(net).graphs and not explain(net).fallbacks


def test_output_class_with_cache_and_hidden_states():
    model = language_model()
    ids = torch.arange(6)[None]
    found, expected = (own(ids, labels=ids, output_hidden_states=True) for own in (ORTModule(model), model))
    assert type(found) is type(expected) and type(found.past_key_values) is type(expected.past_key_values)
    torch.testing.assert_close(found.past_key_values.layers[0].keys, expected.past_key_values.layers[0].keys)
    torch.testing.assert_close(*(torch.autograd.grad(own.loss, own.hidden_states) for own in (found, expected)))
