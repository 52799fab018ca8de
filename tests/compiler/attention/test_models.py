"""Attention is found in torch's own layers and in Transformers' models."""

import pytest
import torch
import transformers as hf
from torch import nn

import ortmodule
from ortmodule_kernels import attention
from parity import assert_parity, randint, randn, train_step

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 16}
DECODER = {**SMALL, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
MODELS = {
    "bert": lambda: hf.BertConfig(**SMALL),
    "gpt2": lambda: hf.GPT2Config(**SMALL, use_cache=False),
    "llama": lambda: hf.LlamaConfig(**DECODER),
    "gemma2": lambda: hf.Gemma2Config(**DECODER, sliding_window=3, attn_logit_softcapping=0.5),
    "t5": lambda: hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=4, use_cache=False),
    "bloom": lambda: hf.BloomConfig(**SMALL, use_cache=False),
    "opt": lambda: hf.OPTConfig(**SMALL, ffn_dim=16, use_cache=False),
    "gpt_neo": lambda: hf.GPTNeoConfig(**SMALL, attention_types=[[["local"], 1]], window_size=3, use_cache=False),
}


def operators_after_training(model, run, **tolerance):
    net = ortmodule.ORTModule(model)
    assert_parity(lambda _: net, model, run, **tolerance)
    return [node.op_type for graph in ortmodule.explain(net).graphs for node in graph.graph.node]


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("gemma2", "eager"),
        ("t5", "sdpa"),
        *(pytest.param(name, "eager", marks=pytest.mark.sweep) for name in MODELS if name != "gemma2"),
        *(pytest.param(name, "sdpa", marks=pytest.mark.sweep) for name in ("bert", "gpt2", "llama", "opt")),
    ],
)
def test_transformers(name, implementation):
    def run(net):
        inputs = {
            "input_ids": randint(50, 2, 6),
            "attention_mask": (torch.arange(6) >= torch.tensor([[0], [2]])).long(),
        }
        yield train_step(net, **inputs, **({"decoder_input_ids": randint(50, 2, 4)} if name == "t5" else {}))

    model = hf.AutoModel.from_config(MODELS[name](), attn_implementation=implementation).eval()
    operators = operators_after_training(model, run, atol=1e-4)
    assert "Softmax" not in operators
    assert operators.count("Attention") == (3 if name == "t5" else 1)


@pytest.mark.sweep
def test_biases_reach_the_kernels_along_their_keys_and_no_larger_than_need_be(monkeypatch):
    def forward(q, k, v, bias, *others, forward=attention.forward, **spans):
        biases.append(bias)
        return forward(q, k, v, bias, *others, **spans)

    biases, ids = [], randint(50, 2, 6)
    monkeypatch.setattr(attention, "forward", forward)
    net = ortmodule.ORTModule(hf.AutoModel.from_config(MODELS["t5"](), attn_implementation="sdpa"))
    net(input_ids=ids, attention_mask=(ids > 9).long(), decoder_input_ids=ids[:, :4])
    assert [(bias.shape[1], bias.stride(3)) for bias in biases] == [(4, 1), (4, 1), (1, 1)]


class SelfAttention(nn.Module):
    def __init__(self, need_weights, returns_weights):
        super().__init__()
        self.layer = nn.MultiheadAttention(16, 2, batch_first=True)
        self.need_weights, self.returns_weights = need_weights, returns_weights

    def forward(self, x, padding):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        y, weights = self.layer(x, x, x, padding, self.need_weights, future)
        return (y, weights) if self.returns_weights else y


@pytest.mark.parametrize(("need_weights", "returns_weights"), [(False, False), (True, False), (True, True)])
def test_multihead_attention(need_weights, returns_weights):
    def run(net):
        yield train_step(net, randn(3, 5, 16), torch.arange(5) > torch.tensor([[4], [2], [1]]))

    operators = operators_after_training(SelfAttention(need_weights, returns_weights), run)
    assert ("Softmax" in operators, "Attention" in operators) == (returns_weights, not returns_weights)
