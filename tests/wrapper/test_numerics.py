"""Masks, losses and mixed precision."""

import torch
import torch.nn.functional as F
from torch import nn

from parity import assert_parity, probe_loss, randn, train_step
from small_models import Mlp, Program, three_steps


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def scores_and_values(self, x):
        q, k, v = self.qkv(x).view(x.shape[0], x.shape[1], 3, 2, 4).permute(2, 0, 3, 1, 4)
        return q @ k.transpose(-2, -1) / 2.0, v


def test_attention_row_fully_masked(wrap):
    """A batch holds a sequence that is all padding, masked with the lowest finite float."""

    class Masked(Attention):
        def forward(self, x, padding):
            scores, v = self.scores_and_values(x)
            scores = scores.masked_fill(padding[:, None, None, :], torch.finfo(scores.dtype).min)
            return scores.softmax(-1) @ v

    def run(net):
        for lengths in ([5, 5, 5], [5, 2, 4], [3, 0, 5]):
            padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
            yield train_step(net, randn(3, 5, 8), padding)

    assert_parity(wrap, Masked(), run)


def test_attention_softmax_over_queries(wrap):
    """The model looks like attention but normalises over the queries, as slot attention does."""

    class Slots(Attention):
        def forward(self, x):
            scores, v = self.scores_and_values(x)
            return scores.softmax(-2) @ v

    def run(net):
        yield from three_steps(3, 5, 8)(net)
        with torch.no_grad():
            output = net(randn(3, 5, 8))
        yield output

    assert_parity(wrap, Slots(), run)


def test_smoothed_loss_with_ignored_labels(wrap):
    """The model computes a smoothed loss, and one batch has every label ignored."""

    class WithLoss(Mlp):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x), labels, label_smoothing=0.2)

    def run(net):
        for labels in ([0, 2, 1, 1], [2, -100, 0, -100], [-100] * 4, [1, 0, 0, 2]):
            yield train_step(net, randn(4, 6), torch.tensor(labels))

    assert_parity(wrap, WithLoss(), run)


def test_float32_island_inside_autocast(wrap):
    """The user trains under autocast while the model keeps its router in float32."""

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Linear(6, 8).requires_grad_(False)
            self.router = nn.Linear(6, 4)

        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                scores = self.router(x)
            return self.frozen(x), scores

    def run(net):
        for _ in range(2):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                features, scores = net(randn(4, 6))
            probe_loss(scores).backward()
            yield features.dtype, scores

    assert_parity(wrap, Routed(), run)


def test_grad_scaler_skips_an_overflow(wrap):
    """The user trains with GradScaler and one batch overflows the gradients."""

    def run(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for magnitude in (1.0, 1e30, 1.0):
            scaler.scale(net(magnitude * randn(4, 6)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield scaler.get_scale()

    assert_parity(wrap, nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), run)


def test_scalars_are_not_rounded_to_half_precision(wrap):
    model = Program(lambda m, x: (x * 0.1234, x / 3.3, x * torch.tensor(1.0039), x > 0.3))
    x = torch.randn(500).bfloat16()
    torch.testing.assert_close(wrap(model)(x), model(x), rtol=0, atol=0)


def test_autocast_is_part_of_a_graphs_identity(wrap):
    def run(net):
        for enabled in (True, False, True):
            with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
                output = net(randn(4, 6))
                probe_loss(output).backward()
            yield output

    def forward(m, x):
        hidden = F.layer_norm(m.features(x), (8,))
        return m.head(hidden), torch.einsum("ij,kj->ik", x, m.body.weight), torch.tensordot(x, x, ([1], [1]))

    assert_parity(wrap, Program(forward), run, rtol=3e-2, atol=3e-2)
