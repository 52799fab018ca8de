"""A small masked transformer with a choice of heads, and batches with every kind of padding and ignored labels."""

import torch
import torch.nn.functional as F
from torch import nn

IGNORED = -100
PADDINGS = ("right", "left", "holes", "none")
LABELLINGS = ("some", "all", "none", "one")


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Parameter(torch.randn(2 * width, width) / width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x, mask):
        q, k, v = (linear(x).unflatten(-1, (2, -1)).transpose(1, 2) for linear in self.qkv)
        seen = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])
        x = self.norm(x + seen.transpose(1, 2).flatten(2))
        return x + self.drop(F.gelu(self.up(x)) @ self.down)


class LanguageModel(nn.Module):
    """The projection is tied to the embedding."""

    def __init__(self, vocabulary=50, width=16, depth=2, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.embedding.weight = self.head.weight

    def forward(self, ids, mask, labels):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, mask)
        logits = self.head(x)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits, "hidden": x}


def batch(seed, padding="right", labelling="some", vocabulary=50, shape=(3, 12)):
    """`labelling` says which of the real tokens have a label."""
    rng = torch.Generator().manual_seed(seed)
    real = torch.arange(shape[1]) < torch.randint(1, shape[1], (shape[0], 1), generator=rng)
    holes = real.gather(1, torch.rand(shape, generator=rng).argsort(1))
    mask = {"right": real, "left": real.flip(1), "holes": holes, "none": torch.ones_like(real)}[padding]
    luck = torch.rand(shape, generator=rng) * mask
    labelled = {"some": luck >= min(0.6, luck.max()), "all": mask, "none": luck > 1, "one": luck == luck.max()}
    ids, labels = torch.randint(vocabulary, (2, *shape), generator=rng)
    return ids.clone(), mask, labels.masked_fill(~labelled[labelling], IGNORED)
