"""The lines that programs are made of, by kind. To add one, add a function here.

A step takes a `Draw` and a value, and gives Python: an expression, whose result is a new value, or statements. It need
not check that it fits the value, since eager does. It must not do what eager leaves undefined.
"""

import re

_ARGMAX = "bfloat16().argmax"  # so that no last bit decides a label


def _mask(d, x):
    return d.one(f"({d.other(x)} > 0.1)", f"(torch.arange({x}.shape[-1]) % 3 == 1)")


def _labels(count, classes):
    return f"(torch.arange({count}) * 5 % {classes})"


def _keepdim(d):
    return f"keepdim={d.one(True, True, False)}"


def _linear(d, x, width=None):
    width = width or d.size()
    return f"F.linear({x}, {d.weight(width, x.shape[-1])}, {d.maybe_weight(width)})"


ELEMENTWISE = [
    lambda d, x: f"{x} {d.one('+', '-', '*')} {d.other(x)}",
    lambda d, x: f"{x} * {d.weight(*x.shape[-1:])} + {d.weight(*d.one((), (1,), x.shape[-2:]))}",
    lambda d, x: f"{x} - {d.other(x)} / (2 + {x}.abs())",
    lambda d, x: f"{x}.{d.one('tanh', 'sigmoid', 'relu', 'erf', 'sin', 'neg', 'square', 'exp')}()",
    lambda d, x: f"F.{d.one('gelu', 'silu', 'leaky_relu', 'elu', 'softplus', 'hardswish', 'relu6', 'mish')}({x})",
    lambda d, x: f"({x} * {x} + 1).{d.one('rsqrt()', 'sqrt()', 'log()', 'reciprocal()', 'pow(-1.5)')}",
    lambda d, x: f"{x}.clamp({d.one('min=0', 'max=1.3', '-0.5, 0.5')})",
    lambda d, x: f"torch.{d.one('maximum', 'minimum')}({x}, {d.other(x)})",
    lambda d, x: f"torch.where({_mask(d, x)}, {x}, {d.other(x)}{d.one('', '.detach()')})",
    lambda d, x: f"{x} * {_mask(d, x)} + torch.arange({x}.shape[-1]) % 3",
    lambda d, x: f"({x}.double() * {d.other(x)}.sigmoid()).to({x}.dtype)",
    lambda d, x: f"{x} + (torch.arange({x}.shape[-1]).bfloat16() / 4).half() * {d.other(x)}",
    lambda d, x: f"{x} * ({x}.shape[{d.axis(x)}] + 1) ** -0.5",
    lambda d, x: f"F.dropout({x}, 0.25)",
]

VIEWS = [
    lambda d, x: f"{x}[{d.index(x)}]",
    lambda d, x: f"{x}.transpose({d.axis(x)}, {d.axis(x)}){d.one('', '', '.contiguous()')}",
    lambda d, x: f"{x}.movedim({d.axis(x)}, {d.axis(x)})",
    lambda d, x: f"{x}.flatten({d.axis(x)}, {d.axis(x)})",
    lambda d, x: f"{x}.unflatten({d.axis(x)}, {d.one((2, -1), (-1, 2), (3, -1), (1, -1))})",
    lambda d, x: f"{x}.reshape({x}.shape[::-1])",
    lambda d, x: f"{x}.{d.one('squeeze', 'unsqueeze')}({d.axis(x)})",
    lambda d, x: f"{x}.narrow({d.axis(x)}, 0, 1).expand_as({x})",
    lambda d, x: f"{x}.{d.one('chunk', 'split', 'tensor_split')}(2, {d.axis(x)})[{d.one(0, -1)}]",
    lambda d, x: f"{x}.unbind({d.axis(x)})[{d.one(0, -1)}]",
    lambda d, x: f"{x}.diagonal({d.one(0, 1, -1)}, {d.axis(x)}, {d.axis(x)})",
    lambda d, x: f"{x}.unfold({d.axis(x)}, 2, {d.one(2, 3)})",
    lambda d, x: f"{x}.detach()",
]

COPIES = [
    lambda d, x: f"torch.{d.one('cat', 'stack')}([{x}, {d.other(x)}], {d.axis(x)})",
    lambda d, x: f"torch.cat([{x}[{d.index(x)}], {x}.tanh()], {d.axis(x)})",
    lambda d, x: f"torch.cat([-{x}[..., {x}.shape[-1] // 2 :], {x}[..., : {x}.shape[-1] // 2]], -1) * {d.other(x)}",
    lambda d, x: f"{x}.{d.one('flip(', 'roll(1, ', 'repeat_interleave(2, ')}{d.axis(x)})",
    lambda d, x: f"{x}.{d.one('tril', 'triu')}({d.one(0, 1, -1)})",
    lambda d, x: f"F.pad({x}, {d.one((1, 2), (0, -1), (2, 0, -1, 1))}, value={d.one(0, 0.5)})",
    lambda d, x: f"{x}.clone(memory_format=torch.{d.one('preserve_format', 'contiguous_format', 'channels_last')})",
    lambda d, x: f"{x}[:, torch.tensor([0, -1, 0])]",
    lambda d, x: f"{x}.index_select({(axis := d.axis(x))}, {_labels(4, f'{x}.shape[{axis}]')})",
    lambda d, x: (
        f"{d.one(x, f'torch.zeros_like({x})')}.index_add(0, {_labels(7, f'len({x})')}, "
        f"{x}[{_labels(7, f'len({x})')}.flip(0)] * {d.weight(7, *[1] * len(x.shape[1:]))})"
    ),
    lambda d, x: f"{x}.gather({(axis := d.axis(x))}, ({d.other(x)} > 0.1).long().cumsum({axis}) // 2)",
    lambda d, x: f"{x} + F.embedding({_labels(f'{x}.shape[-2]', 4)}, {d.weight(4, x.shape[-1])}, {d.one(None, 1)})",
]

# What is written is always computed first: a source that overlaps its target is undefined.
WRITES = [
    lambda d, x: f"{x}[{(index := d.index(x))}] {d.one('=', '+=', '*=')} {d.other(x)}[{index}].sin()",
    lambda d, x: f"{x}[{d.index(x)}] {d.one('=', '-=', '*=')} {d.one(0, 0.5, d.weight())}",
    lambda d, x: f"{x}.{d.one('add_', 'mul_', 'copy_')}({d.other(x)}.cos())",
    lambda d, x: f"{x}.{d.one('relu_()', 'tanh_()', 'clamp_(-1, 1)', 'div_(3)')}",
    lambda d, x: f"{x}.masked_fill_({_mask(d, x)}, 0.25)",
    lambda d, x: f"{d.step('view', x)}.{d.one('mul_(0.5)', 'add_(1)', 'zero_()', 'sigmoid_()')}",
    lambda d, x: f"{x}.index_add_({(axis := d.axis(x))}, {_labels(f'{x}.shape[{axis}]', 2)}, {x}.sin())",
    lambda d, x: f"{x}[{_mask(d, x)}.expand_as({x})] = 0.5",
    lambda d, x: f"with torch.no_grad():\n    {x}[{d.index(x)}] *= 0.5",
    lambda d, x: f"{x} + {d.buffer(x.shape[-1])}.mul_(0.9).add_({x}.detach()[None].flatten(0, -2).sum(0))",
]

REDUCTIONS = [
    lambda d, x: f"{x}.{d.one('sum', 'mean', 'amax', 'amin', 'logsumexp')}({d.axes(x)}, {_keepdim(d)})",
    lambda d, x: f"{x} - {x}.{d.one('sum', 'mean', 'amax')}({d.one(-1, d.axes(x))}, keepdim=True)",
    lambda d, x: f"{x} * {d.one(*d.values)}.{d.one('mean', 'sum', 'max')}().cos()",
    lambda d, x: f"{x}.{d.one('var', 'std')}({d.axes(x)}, correction={d.one(0, 1)}, {_keepdim(d)})",
    lambda d, x: f"{x}.{d.one('max', 'min')}({d.axis(x)}, {_keepdim(d)}).values",
    lambda d, x: f"{x}.{d.one('softmax', 'log_softmax', 'cumsum')}({d.one(-1, d.axis(x))})",
    lambda d, x: f"{x}.norm({d.one(1, 2)}, {d.axis(x)}, {_keepdim(d)})",
]

PRODUCTS = [
    _linear,
    lambda d, x: f"{_linear(d, x)}.{d.one('relu_()', 'tanh()', 'mul(0.5)')}",
    lambda d, x: f"{_linear(d, x, x.shape[-1])} + {d.other(x)}",
    lambda d, x: f"F.gelu({_linear(d, x)})[{d.index(x)}]",
    lambda d, x: f"{_linear(d, x)} * {_mask(d, x)}[..., :1]",
    lambda d, x: f"{x} @ {d.weight(x.shape[-1], *d.one((), (d.size(),)))}",
    lambda d, x: f"{x} @ {(w := d.weight(x.shape[-1], x.shape[-1]))} + {d.other(x)} @ {w}.T",
    lambda d, x: d.one(f"{x} @ {d.other(x)}.mT", f"{x}.mT @ {d.other(x)}") + " * 0.2",
    lambda d, x: f"torch.addmm({d.weight(5)}, {x}.flatten(0, -2), {d.weight(x.shape[-1], 5)}, beta=0.5, alpha=2)",
    lambda d, x: f"torch.einsum('a...c,b...c->ab...', {x}, {d.other(x)})",
]


def _layer_norm(d, x):
    row = x.shape[-d.one(1, 1, 2) :]
    return f"F.layer_norm({x}{d.one('', f' + {d.other(x)}')}, {row}, {d.maybe_weight(*row)}, {d.maybe_weight(*row)})"


def _batch_norm(d, x):
    channels = x.shape[1]
    running = d.one(f"{d.buffer(channels)}, {d.buffer(channels)}", "None, None")
    affine = f"{d.maybe_weight(channels)}, {d.maybe_weight(channels)}"
    normed = f"F.batch_norm({x}, {running}, {affine}, training={d.one(True, True, False)})"
    return d.one(normed, f"{normed}.relu_()", f"F.relu({normed} + {d.other(x)})")


NORMS = [
    _layer_norm,
    _batch_norm,
    lambda d, x: f"F.rms_norm({x}, {x.shape[-1:]}, {d.maybe_weight(x.shape[-1])}, 1e-5)",
    lambda d, x: f"{x} * ({x}.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * {d.weight(x.shape[-1])}",
    lambda d, x: f"F.group_norm({x}, {d.one(1, 2, 3)}, {d.weight(x.shape[1])}, {d.weight(x.shape[1])})",
    lambda d, x: f"F.instance_norm({x})",
    lambda d, x: f"F.normalize({x}, dim={d.axis(x)})",
]


def _attention_mask(d, q, k):
    rows, columns = f"torch.arange({q}.shape[-2])[:, None]", f"torch.arange({k}.shape[-2])"
    return d.one(f"({rows} >= {columns})", f"({rows} > {columns})", f"({k}[..., None, :, 0] > -0.5)")


def _attention(d, q):
    k = d.other(q)
    mask = f"attn_mask={_attention_mask(d, q, k)}"
    options = d.one("", "is_causal=True", "scale=0.3", mask, f"attn_mask=({q} @ {k}.mT).tanh()")
    return f"F.scaled_dot_product_attention({q}, {k}, {d.one(k, d.other(k), _linear(d, k))}, {options})"


def _spelled_out_attention(d, q):
    k = d.other(q)
    scores = d.one(f"({q} @ {k}.mT * 0.2)", f"({q} / 3 @ {k}.mT)", f"({q} @ {k}.mT / ({q}.shape[-1] + 1) ** 0.5)")
    mask = _attention_mask(d, q, k)
    masked = d.one(scores, f"{scores}.masked_fill(~{mask}, {d.one('-torch.inf', -1e9)})", f"({scores} + {mask} * 2.0)")
    return f"{masked}.softmax(-1) @ {d.one(k, d.other(k), _linear(d, k))}"


def _attention_with_heads(d, x):
    heads, width = d.one(2, 4), d.size()
    counts = heads, *[d.one(1, 2, heads)] * 2
    q, k, v = (f"{_linear(d, x, n * width)}.unflatten(-1, ({n}, {width})).transpose(-2, -3)" for n in counts)
    options = f"is_causal={d.one(True, False)}, enable_gqa=True"
    return f"F.scaled_dot_product_attention({q}, {k}, {v}, {options}).transpose(-2, -3).flatten(-2)"


def _convolution(d, x):
    rank, channels = len(x.shape) - 2, x.shape[1]
    if rank not in (1, 2):
        raise ValueError("not a batch of sequences or images")

    def per_axis(*options):
        return tuple(d.one(*options) for _ in range(rank))

    groups = d.one(1, 1, 2, channels)
    filters = groups * d.one(1, d.size())
    taps, window = d.one(
        ((3,) * rank, f"1, {d.one(0, 1, 2)}, 1"),
        (per_axis(1, 2, 3, 5), f"{per_axis(1, 1, 2, 3)}, {per_axis(0, 1, 2)}, {per_axis(1, 1, 2)}"),
        (per_axis(1, 3), "1, 'same', 1"),
    )
    weight = d.weight(filters, channels // groups, *taps)
    return f"F.conv{rank}d({x}, {weight}, {d.maybe_weight(filters)}, {window}, {groups})"


def _transposed_convolution(d, x):
    rank, groups = len(x.shape) - 2, d.one(1, 1, 2, x.shape[1])
    if rank not in (1, 2):
        raise ValueError("not a batch of sequences or images")
    filters = d.one(1, d.size())
    weights = d.weight(x.shape[1], filters, *(d.one(1, 2, 3) for _ in range(rank))), d.maybe_weight(groups * filters)
    window = d.one(1, 2, 2, 3), d.one(0, 1), d.one(0, 0, 1), groups, d.one(1, 1, 2)
    return f"F.conv_transpose{rank}d({', '.join(map(str, (x, *weights, *window)))})"


def _squeeze_and_excite(d, x):
    image = f"F.silu({x}.contiguous(memory_format=torch.channels_last))"
    return f"{image} * {image}.{d.one('mean', 'sum')}({d.one((2, 3), (0, 2, 3))}, keepdim=True).sigmoid()"


def _max_pool(d, x):
    size, dilation = d.one(2, 3, (1, 2), (3, 2)), d.one(1, 1, 2)
    # A padded window can miss an image that is smaller than its dilation. Torch's backward then writes out of bounds.
    padding = d.one(0, 1) if all(min(shape[-2:]) >= dilation for shape in x.shapes) else 0
    image = d.one(x, f"{x}.contiguous(memory_format=torch.channels_last)")
    return f"F.max_pool2d({image}, {size}, {d.one(None, 1, 2, (3, 1))}, {padding}, {dilation}, {d.one(True, False)})"


POOLS = [
    _max_pool,
    lambda d, x: f"F.max_pool1d({x}, {d.one(2, 3)}, {d.one(1, 2)}, {d.one(0, 1)})",
    lambda d, x: f"F.avg_pool2d({x}, {d.one(2, 3)}, {d.one(1, 2)}, {d.one(0, 1)}, {d.one(True, False)})",
    lambda d, x: f"F.adaptive_{d.one('avg', 'max')}_pool2d({x}, {d.one(1, 2, (3, 1))})",
    lambda d, x: f"F.interpolate({x}, scale_factor=2, mode='{d.one('nearest', 'bilinear')}')",
]


def _reduction(d):
    return f"reduction='{d.one('mean', 'sum', 'none')}'"


def _cross_entropy(d, x):
    classes = d.one(x.shape[-1], d.size())
    logits = x if classes == x.shape[-1] else _linear(d, x, classes)
    labels = _labels(f"{x}.shape[:-1].numel()", classes)
    options = d.one("", "ignore_index=0", "ignore_index=1", "label_smoothing=0.1", f"weight={d.buffer(classes)}")
    return f"F.cross_entropy({logits}.flatten(0, -2), {labels}, {_reduction(d)}, {options})[None]"


LOSSES = [
    _cross_entropy,
    lambda d, x: f"F.cross_entropy({x}, {d.other(x)}.{d.one('softmax', _ARGMAX)}(1), {_reduction(d)})[None]",
    lambda d, x: f"F.nll_loss({x}.log_softmax(1), {d.other(x)}.{_ARGMAX}(1), {_reduction(d)}, ignore_index=1)[None]",
    lambda d, x: f"F.{d.one('mse', 'l1', 'smooth_l1', 'huber')}_loss({x}, {d.other(x)}, {_reduction(d)})[None]",
    lambda d, x: f"F.binary_cross_entropy_with_logits({x}, {d.other(x)}.sigmoid(), {_reduction(d)})[None]",
    lambda d, x: f"F.kl_div({x}.log_softmax(-1), {d.other(x)}.softmax(-1), reduction='sum')[None]",
]


def _layer(d, x):
    return d.step(d.one("elementwise", "product", "norm", "attention", "convolution"), x)


def _checkpoint(d, x):
    """Each value is an argument: eager would compute again from one in a closure, even after a write to it."""
    layer = _layer(d, x)
    names = ", ".join(value.name for value in d.values if re.search(rf"\b{value}\b", layer))
    return f"checkpoint(lambda {names}: ({layer}).tanh() * 2, {names}, use_reentrant=False)"


def _scan(d, x):
    steps = f"torch.stack([{x}, {d.other(x)}] * 5, {(axis := d.axis(x))})"
    return f"""steps, states = {steps}, [{d.one(x, 0, d.weight(*x.shape[-1:]))}]
for t in {d.one("range(10)", "range(9, 0, -1)")}:
    step = steps.select({axis}, t)
    states.append(step.sigmoid() * states[-1] + {d.one("step", "step.sum(-1, keepdim=True)", "step.softmax(0)")})
{x} = {d.one("states[-1]", "torch.stack(states[1:]).mean(0)")}"""


BLOCKS = [
    _checkpoint,
    _scan,
    lambda d, x: f"for _ in range(3):\n    {x} = {x} + ({_layer(d, x)}).tanh() @ {d.weight(*x.shape[-1:] * 2)}",
]

STEPS = {
    "elementwise": ELEMENTWISE,
    "view": VIEWS,
    "copy": COPIES,
    "write": WRITES,
    "reduction": REDUCTIONS,
    "product": PRODUCTS,
    "norm": NORMS,
    "attention": [_attention, _spelled_out_attention, _attention_with_heads],
    "convolution": [_convolution, _transposed_convolution, _squeeze_and_excite],
    "pool": POOLS,
    "loss": LOSSES,
    "block": BLOCKS,
}
