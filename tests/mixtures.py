"""A mixture of experts, spelled as Transformers spells it."""

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (registers the operator)


def grouped_mm(x, weights, ends):
    if x.dtype == torch.bfloat16:
        return F.grouped_mm(x, weights, offs=ends)
    return torch.ops.transformers.grouped_mm_fallback(x, weights, ends)


def mixture(x, router, up, down, picks=2):
    shares, experts = F.linear(x, router).softmax(-1).topk(picks)
    ids, order = experts.flatten().sort()
    ends = (ids[:, None] <= torch.arange(len(router))).sum(0).int()
    rows = grouped_mm(grouped_mm(x[order // picks], up.mT, ends).tanh(), down.mT, ends)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(len(x), picks, -1) * shares[..., None]).sum(1)
