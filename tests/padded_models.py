"""Small transformers with many spellings of a mask and ways to read rows, and batches with any padding."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, LOWEST = 16, 2, torch.finfo(torch.float32).min


def scores_of(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def band(q, window=1 << 20):
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    return (behind >= 0) & (behind < window)


def causal_then_keys(q, k, v, keep):
    scores = scores_of(q, k).masked_fill(~torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril(), -1e9)
    return scores.masked_fill(~keep, -1e9).softmax(-1) @ v


# Each weighs a query that sees nothing in its own way.
ATTENTIONS = {
    "boolean": F.scaled_dot_product_attention,
    "causal": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep & band(q)),
    "causal alone": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "window": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep & band(q, 3)),
    "added": lambda q, k, v, keep: (scores_of(q, k) + ~keep * LOWEST).softmax(-1) @ v,
    "added causal": lambda q, k, v, keep: (scores_of(q, k) + ~(keep & band(q)) * LOWEST).softmax(-1) @ v,
    "filled causal": causal_then_keys,
    "weak": lambda q, k, v, keep: (scores_of(q, k) - 3.0 * ~keep).softmax(-1) @ v,
    "weak fill": lambda q, k, v, keep: scores_of(q, k).masked_fill(~keep, -3.0).softmax(-1) @ v,
}


class Block(nn.Module):
    def __init__(self, attention, dropout):
        super().__init__()
        self.attention, self.norm, self.drop = ATTENTIONS[attention], nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.q, self.kv, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask, memory=None):
        parts = self.q(self.norm(x)), *self.kv(x if memory is None else memory).chunk(2, -1)
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        turned = q * torch.arange(x.shape[1]).cos()[:, None]
        attended = self.attention(turned, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        return x + self.drop(F.gelu(self.out(attended)))


def mean_pool(m, hidden, mask, labels):
    return (m.small(hidden) * mask[..., None].float()).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def last_token(m, hidden, mask, labels):
    return m.small(hidden)[torch.arange(len(mask)), mask.sum(1) - 1]


def gathered(m, hidden, mask, labels):
    return hidden.gather(1, labels.argmax(1)[:, None, None].expand(-1, 1, WIDTH))


def shifted_loss(m, hidden, mask, labels):
    return F.cross_entropy(m.small(hidden)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def projected_loss(m, hidden, mask, labels):
    return F.cross_entropy(m.large(hidden).flatten(0, 1), labels.flatten(), reduction="sum") / labels.numel()


def log_probabilities(m, hidden, mask, labels):
    each = m.large(hidden).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    return (each * (labels >= 0)).sum(1)


READERS = {
    "first token": lambda m, hidden, mask, labels: m.small(hidden[:, 0]),
    "mean pool": mean_pool,
    "max pool": lambda m, hidden, mask, labels: hidden.masked_fill(~mask[..., None], -9.0).amax(1),
    "last token": last_token,
    "gathered": gathered,
    "shifted loss": shifted_loss,
    "projected loss": projected_loss,
    "each loss": lambda m, h, _, labels: F.cross_entropy(m.large(h).flatten(0, 1), labels.flatten(), reduction="none"),
    "log probabilities": log_probabilities,
    "two readers": lambda *given: (last_token(*given), projected_loss(*given)),
}
READERS_OF_PADDING = {
    "every row": lambda m, hidden, mask, labels: hidden,
    "convolution": lambda m, hidden, mask, labels: F.conv1d(hidden.mT, m.taps, padding=1).mT * mask[..., None],
    "statistics": lambda m, hidden, mask, labels: (hidden - hidden.mean(1, keepdim=True)) * mask[..., None],
    "softmax over positions": lambda m, hidden, mask, labels: hidden.softmax(1) * mask[..., None],
    "running sum": lambda m, hidden, mask, labels: hidden.cumsum(1) * mask[..., None],
    "pairs of rows": lambda m, hidden, mask, labels: hidden.flatten(1)[:, 8:].tanh(),
    "trained mask": lambda m, hidden, mask, labels: hidden * (mask[..., None] + m.offset),
    "shift": lambda m, hidden, mask, labels: hidden[:, 1:] * mask[:, :-1, None] + hidden[:, :-1],
}


class Net(nn.Module):
    def __init__(self, attention="boolean", reader="mean pool", dropout=0.0, checkpoints=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(attention, dropout) for _ in range(2))
        self.small, self.large = nn.Linear(WIDTH, 5), nn.Linear(WIDTH, 1024)
        self.taps, self.offset = nn.Parameter(torch.randn(WIDTH, WIDTH, 3)), nn.Parameter(torch.zeros(()))
        self.read, self.checkpoints = (READERS | READERS_OF_PADDING)[reader], checkpoints

    def forward(self, x, mask, labels):
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False) if self.checkpoints else block(x, mask)
        return self.read(self, x, mask, labels)


def random_mask(rng, batch, length):
    """Each row is padded on the right, on the left or on both sides, or has holes, or is full or empty."""
    first, end = torch.randint(length + 1, (2, batch, 1), generator=rng).sort(0).values
    column, holes = torch.arange(length), torch.rand(batch, length, generator=rng) < 0.6
    kinds = [column < end, column >= first, (column >= first) & (column < end), holes, holes | True, holes & False]
    return torch.stack(kinds)[torch.randint(6, (batch,), generator=rng), torch.arange(batch)]


def batches(count=20, rows=(3, 5)):
    rng = torch.Generator().manual_seed(0)
    for step in range(count):
        batch, length = rows[step % len(rows)], 7 + 2 * (step % 4)
        mask = random_mask(rng, batch, length) | (step == 1)
        is_labelled = (torch.rand(batch, length, generator=rng) < torch.where(mask, 0.5, 0.05)) & (step != 2)
        labels = torch.randint(5, mask.shape, generator=rng).masked_fill(~is_labelled, -100)
        yield torch.randn(batch, length, WIDTH, generator=rng), mask, labels
