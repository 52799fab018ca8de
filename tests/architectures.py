"""Published architectures at small sizes. As a script, it trains each like eager and writes the table of models."""

import copy
import functools
import sys
import warnings
from pathlib import Path

import timm
import torch
import torchvision
import transformers as hf

from ortmodule import ORTModule, explain

VOCABULARY = 96
SMALL = {
    ("hidden_size", "n_embd", "d_model", "embedding_size", "word_embed_proj_dim", "pooler_hidden_size"): 32,
    ("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"): 48,
    ("moe_intermediate_size", "attention_hidden_size"): 32,
    ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"): 1,
    ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"): 4,
    ("num_key_value_heads", "num_experts_per_tok"): 2,
    ("num_local_experts", "num_experts", "rotary_dim", "sliding_window", "state_size"): 4,
    ("head_dim", "d_kv"): 8,
    ("vocab_size",): VOCABULARY,
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"): 1,
    ("use_cache",): False,
}


def from_transformers(auto, kind, **special):
    defaults = hf.AutoConfig.for_model(kind)
    stored = {defaults.attribute_map.get(name, name): size for names, size in SMALL.items() for name in names}
    sizes = {name: size for name, size in stored.items() if name in vars(defaults)}
    return auto.from_config(hf.AutoConfig.for_model(kind, **sizes | special))


def text(step):
    ids = torch.randint(2, VOCABULARY, (2 + step % 2, 9 + step))
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return (), {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(step, side=64):
    return (torch.randn(2 + step, 3, side, side),), {}


def waves(step):
    return (torch.randn(2, 400 + 40 * step),), {}


def spectra(step):
    return (torch.randn(2, 80, 20),), {"labels": torch.randint(2, VOCABULARY, (2, 5 + step))}


def sequences(step):
    return (torch.randn(5 + step, 2, 6),), {}


def _family(name, auto, batch, kinds):
    return {kind: (name, functools.partial(from_transformers, auto, kind, **own), batch) for kind, own in kinds.items()}


def _plain(kinds):
    return {kind: {} for kind in kinds.split()}


CAUSAL, SEQ2SEQ, VISION = hf.AutoModelForCausalLM, hf.AutoModelForSeq2SeqLM, hf.AutoModelForImageClassification
WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4), "num_conv_pos_embeddings": 16}
WAVES |= {"apply_spec_augment": False, "layerdrop": 0.0, "num_feat_extract_layers": 2}
PATCHES = {"image_size": 64, "patch_size": 16}
ARCHITECTURES = {
    **_family("Text encoder", hf.AutoModelForMaskedLM, text, _plain("bert roberta distilbert albert electra")),
    **_family("Text encoder", hf.AutoModelForMaskedLM, text, _plain("deberta-v2 mpnet modernbert")),
    **_family("Text decoder", CAUSAL, text, _plain("gpt2 llama mistral qwen2 qwen3 gemma2 phi phi3 olmo2")),
    **_family("Text decoder", CAUSAL, text, _plain("opt bloom falcon gpt_neox gptj gpt_bigcode")),
    **_family("Mixture of experts", CAUSAL, text, _plain("mixtral qwen3_moe")),
    **_family("State space", CAUSAL, text, _plain("mamba")),
    **_family("Recurrent", CAUSAL, text, {"rwkv": {"num_hidden_layers": 2}}),
    **_family("Encoder-decoder", SEQ2SEQ, text, {"t5": {"decoder_start_token_id": 1}} | _plain("bart pegasus")),
    **_family("Vision", VISION, images, {"vit": PATCHES, "beit": PATCHES, "dinov2": PATCHES}),
    **_family("Audio", hf.AutoModel, waves, {"wav2vec2": WAVES, "hubert": WAVES}),
    **_family("Audio", hf.AutoModelForSpeechSeq2Seq, spectra, {"whisper": {"max_source_positions": 10}}),
    **{
        f"timm {kind}": ("Vision", functools.partial(timm.create_model, f"test_{kind}", num_classes=5), images)
        for kind in ("resnet", "efficientnet", "convnext", "nfnet", "mambaout")
    },
    "torchvision squeezenet": ("Vision", functools.partial(torchvision.models.squeezenet1_1, num_classes=5), images),
    "torchvision swin": (
        "Vision",
        functools.partial(torchvision.models.SwinTransformer, [4, 4], 16, [2], [2], [4, 4], num_classes=5),
        images,
    ),
    "torch LSTM": ("Recurrent", functools.partial(torch.nn.LSTM, 6, 8, 2, bidirectional=True), sequences),
}


def step_of(model, args, kwargs):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(*args, **kwargs)
    first = output if isinstance(output, torch.Tensor) else output[0]
    loss = (first * torch.cos(torch.arange(first.numel())).view(first.shape)).sum()
    loss.backward()
    return first.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def without_dropout(model):
    """So that attention is fused. What randomness is left is eager's, through `eager_rng`."""
    for owner in [*model.modules(), getattr(model, "config", None)]:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(owner, name, 0.0)
    return model.train()


def train_like_eager(name, **settings):
    """Three steps with changing shapes. Gives the wrapper's report."""
    _, build, batch = ARCHITECTURES[name]
    torch.manual_seed(0)
    net = ORTModule(without_dropout(build()), eager_rng=True, **settings)
    for step in range(3):
        args, kwargs = batch(step)
        expected, wanted = step_of(copy.deepcopy(net.module), args, kwargs)
        output, gradients = step_of(net, args, kwargs)
        torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)
        assert gradients.keys() == wanted.keys()
        largest = max(gradient.norm() for gradient in wanted.values())
        for key, gradient in wanted.items():
            assert (gradients[key] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-5 * largest, key
            with torch.no_grad():
                net.get_parameter(key).sub_(gradient, alpha=0.01 / float(largest))
    return explain(net)


def main():
    rows = []
    for name in sys.argv[1:] or ARCHITECTURES:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                report = train_like_eager(name)
        except Exception as error:
            result = "**fails** | | "
            print(name, repr(error)[:500], file=sys.stderr)
        else:
            runs = "partly in eager" if report.fallbacks else "with graph breaks" if report.graph_breaks else "whole"
            fused = any(node.op_type == "Attention" for model in report.graphs for node in model.graph.node)
            result = f"{runs} | {len(report.graphs)} | {'yes' * fused}"
            print(name, report.graph_breaks[:2], report.fallbacks[:2], file=sys.stderr)
        rows.append(f"| {name} | {ARCHITECTURES[name][0]} | {result} |")
        print(rows[-1], flush=True)
    if not sys.argv[1:]:
        versions = f"torch {torch.__version__.partition('+')[0]} and Transformers {hf.__version__}"
        header = f"""# Models

Each of these, at a small size and without dropout, trains three steps with changing shapes and gives eager's output and
gradients. `make model-table` runs them and writes this page, here with {versions}. A name alone is a Transformers
model type.

| Model | Kind | Captured | Graphs | Fused attention |
|---|---|---|--:|---|
"""
        Path(__file__).parents[1].joinpath("docs/reference/models.md").write_text(header + "\n".join(rows) + "\n")


if __name__ == "__main__":
    main()
