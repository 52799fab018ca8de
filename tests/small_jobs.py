"""A small BERT, Llama, ViT and ResNet without dropout, and the comparison of a step with eager's."""

import copy

import torch
import transformers as hf

VOCABULARY = 1031  # enough for the projection and the loss to be fused


def _text(step, length):
    rng = torch.Generator().manual_seed(step)
    lengths = torch.tensor([length - step, length // 2, length // 3])
    mask = (torch.arange(length - step) < lengths[:, None]).long()
    ids = torch.randint(5, VOCABULARY, mask.shape, generator=rng) * mask
    return dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))


def _images(step, side):
    rng = torch.Generator().manual_seed(step)
    return dict(pixel_values=torch.randn(4 + step, 3, side, side, generator=rng), labels=torch.arange(4 + step) % 5)


def small_job(name, head=64, length=150, depth=2):
    """The model, and a function from the number of a step to its batch."""
    sizes = dict(hidden_size=2 * head, intermediate_size=3 * head, num_attention_heads=2, num_hidden_layers=depth)
    if name == "bert":
        config = hf.BertConfig(vocab_size=VOCABULARY, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        return hf.BertForMaskedLM(config).train(), lambda step: _text(step, length)
    if name == "llama":
        options = dict(num_key_value_heads=1, tie_word_embeddings=True, use_cache=False)
        config = hf.LlamaConfig(vocab_size=VOCABULARY, **options, **sizes)
        return hf.LlamaForCausalLM(config).train(), lambda step: _text(step, length)
    if name == "vit":
        config = hf.ViTConfig(image_size=64, patch_size=8, num_labels=5, **sizes)
        return hf.ViTForImageClassification(config).train(), lambda step: _images(step, 64)
    config = hf.ResNetConfig(
        embedding_size=head, depths=[1] * depth, hidden_sizes=[head] * depth, layer_type="basic", num_labels=5
    )
    return hf.ResNetForImageClassification(config).train(), lambda step: _images(step, 64)


def step_of(net, batch, autocast=None):
    """The loss, the gradients and the buffers, by name. The loss is scaled, as float16 needs."""
    net.zero_grad()
    with torch.autocast(next(net.parameters()).device.type, autocast, enabled=autocast is not None):
        loss = net(**batch).loss
    (loss * 256).backward()
    found = {name: p.grad for name, p in net.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **found, **{name: x.clone() for name, x in net.named_buffers()}}


def expectations(model, batch, autocast=None):
    """Eager's step, and its step in float64."""
    wide = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    return step_of(copy.deepcopy(model), batch, autocast), step_of(copy.deepcopy(model).double(), wide)


def assert_as_near_as_eager(found, eager, truth, rounding):
    """Rounding is measured, not assumed: against float64, we may be at most a few times as far off as eager."""
    assert found.keys() == truth.keys()
    for name, true in truth.items():
        ours, theirs = ((x[name].double() - true).norm() for x in (found, eager))
        assert found[name].dtype == eager[name].dtype, name
        assert ours <= 4 * theirs + 4 * rounding * true.double().norm(), f"{name}: {ours:.3g}, and eager {theirs:.3g}"
