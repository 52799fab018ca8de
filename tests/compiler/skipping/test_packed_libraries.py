"""Transformers' models are packed as they are, on either side of padding and with either spelling of attention."""

import copy

import pytest
import torch
import transformers as hf

from ortmodule import ORTModule, explain
from parity import heavy_nodes

pytestmark = pytest.mark.usefixtures("pack_at_any_size")

SIZES = dict(vocab_size=1100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
BERT = dict(SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
DECODER = dict(SIZES, num_key_value_heads=2, head_dim=8, use_cache=False, pad_token_id=0)
T5 = dict(vocab_size=1100, d_model=32, d_ff=64, d_kv=8, num_heads=4, num_layers=2, dropout_rate=0.0, use_cache=False)
GPT2 = dict(SIZES, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
DISTILBERT = dict(vocab_size=1100, dim=32, hidden_dim=64, n_layers=2, n_heads=4, dropout=0.0, attention_dropout=0.0)
LOSS, ZEROS = {"outputs": ["loss"]}, {"zero_padding": True}

# A class, its configuration, and the wrapper's settings.
MODELS = {
    "bert classifier": ("BertForSequenceClassification", BERT, {}),
    "llama": ("LlamaForCausalLM", DECODER, LOSS),
    "bert embedder": ("BertModel", BERT, ZEROS),
    "bert tagger": ("BertForTokenClassification", BERT, LOSS),
    "masked bert": ("BertForMaskedLM", BERT, LOSS),
    "distilbert classifier": ("DistilBertForSequenceClassification", dict(DISTILBERT, seq_classif_dropout=0.0), {}),
    "modernbert classifier": (
        "ModernBertForSequenceClassification",
        dict(SIZES, local_attention=4, pad_token_id=0),
        {},
    ),
    "llama with zeros": ("LlamaForCausalLM", DECODER, ZEROS),
    "llama classifier": ("LlamaForSequenceClassification", DECODER, {}),
    "mistral": ("MistralForCausalLM", dict(DECODER, sliding_window=4), LOSS),
    "qwen3": ("Qwen3ForCausalLM", DECODER, LOSS),
    "gemma2": ("Gemma2ForCausalLM", dict(DECODER, sliding_window=4), LOSS),
    "gpt2": ("GPT2LMHeadModel", GPT2, LOSS),
    "neox": ("GPTNeoXForCausalLM", dict(SIZES, use_cache=False), LOSS),
    "t5": ("T5ForConditionalGeneration", dict(T5, decoder_start_token_id=0), LOSS),
}
QUICK = [("llama", "sdpa")]
CASES = [
    (name, spelling) for name in MODELS for spelling in ("sdpa", "eager") if (name, spelling) != ("gemma2", "sdpa")
]


def batch_for(kind, step):
    rng = torch.Generator().manual_seed(step)
    mask = torch.arange(11 + step) < torch.randint(2, 12, (4, 1), generator=rng)
    mask = mask.flip(1) if step % 2 else mask
    ids = torch.randint(1, 1100, mask.shape, generator=rng) * mask
    labels = (ids % 2 if "Token" in kind else ids).masked_fill(~mask, -100)
    labels = torch.tensor([0, 1, 1, 0]) if "Sequence" in kind else labels[:, 2:].clone() if "T5" in kind else labels
    return {"input_ids": ids, "attention_mask": mask.long()} | (
        {"labels": labels} if "For" in kind or "LM" in kind else {}
    )


@pytest.mark.parametrize(
    ("name", "spelling"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.sweep) for case in CASES]
)
def test_they_train_as_in_eager(name, spelling):
    kind, options, settings = MODELS[name]
    build = getattr(hf, kind)
    model = build(build.config_class(**options, attn_implementation=spelling)).train()
    net = ORTModule(copy.deepcopy(model), **settings)
    for step in range(4):
        batch, found = batch_for(kind, step), []
        for each in model, net:
            each.zero_grad()
            first = each(**batch)[0]
            loss = (first * batch["attention_mask"][..., None]).sin().mean() if first.dim() else first
            loss.backward()
            found.append([loss, [weight.grad for weight in each.parameters()]])
        assert not heavy_nodes(loss)
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    report = explain(net)
    assert "packed_rows" in report.rewrites and report.skipped.skipped > 0.1 * report.skipped.asked
