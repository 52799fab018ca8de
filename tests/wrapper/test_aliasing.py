"""Views and writes in place."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortmodule
from parity import assert_parity, probe_loss, randn, train_step
from small_models import Program, three_steps


def slice_assignment(m, x):
    hidden = m.features(x).clone()
    hidden[:, :3] = m.head(m.body(x))
    hidden[1] *= 2
    return hidden


def write_seen_through_older_view(m, x):
    hidden = m.body(x)
    row, flipped = hidden[0], hidden.t()
    hidden.mul_(3)
    flipped[2:5].add_(1)
    return row.sin(), flipped.cos()


def write_through_chunk_and_diagonal(m, x):
    hidden = m.body(x)
    hidden.narrow(1, 2, 4).diagonal().zero_()
    hidden.view(2, 2, 8).permute(2, 0, 1)[1].neg_()
    return hidden.tanh()


def filled_buffer(m, x):
    result = x.new_zeros(2, 4, 8)
    for index in range(2):
        result[index] = m.features(x + index)
    return result


def index_put(m, x):
    hidden = m.body(x)
    hidden[torch.tensor([0, 2])] += 1
    hidden[hidden > 0.5] = 0.25
    return hidden.index_add_(0, torch.tensor([1]), m.features(x[:1]))


def unrecorded_write(m, x):
    hidden = m.body(x)
    with torch.no_grad():
        hidden.clamp_(-0.3, 0.3)
    hidden.data[0] += 1
    return m.head(hidden)


def detached_alias_gains_history(m, x):
    hidden = m.body(x)
    other = hidden.detach()
    other[:, :3] += m.head.bias
    return hidden.sum(0), other.sum(1)


def weights_clipped_in_forward(m, x):
    with torch.no_grad():
        m.body.weight.clamp_(-0.2, 0.2)
    return m.features(x)


def shape_changed_in_place(m, x):
    return m.body(x).unsqueeze_(0).transpose_(1, 2).relu_() * 2


def out_argument(m, x):
    total = torch.empty(4, 6)
    torch.add(x, 1, out=total)
    return m.body(total)


def foreach(m, x):
    parts = [m.body(x), m.body(-x)]
    torch._foreach_mul_(parts, 2.0)
    return parts[0].sin() + parts[1]


def strided(m, x):
    return m.body(x).as_strided((3, 3), (2, 5), 1) * 2


@pytest.mark.parametrize(
    "function",
    [
        slice_assignment,
        write_seen_through_older_view,
        write_through_chunk_and_diagonal,
        filled_buffer,
        index_put,
        unrecorded_write,
        detached_alias_gains_history,
        weights_clipped_in_forward,
        shape_changed_in_place,
        out_argument,
        foreach,
        strided,
    ],
)
def test_writes_inside_the_graph(wrap, function):
    assert_parity(wrap, Program(function), three_steps(4, 6))


def test_outputs_that_are_inputs_or_views_of_them(wrap):
    def run(net):
        for rows in (4, 5, 6):
            x = randn(rows, 6)
            same, view, weight, _ = outputs = train_step(net, x)
            view.zero_()
            yield same is x, weight is net.head.weight, x, outputs

    assert_parity(wrap, Program(lambda m, x: (x, x[1 : len(x) - 1].t(), m.head.weight, m.features(x))), run)


def test_outputs_that_share_memory(wrap):
    def forward(m, x):
        hidden = m.body(x)
        return hidden, hidden[:, 0], hidden.view(-1), hidden.detach(), hidden.clone()

    def run(net):
        outputs = net(randn(4, 6))
        outputs[1].mul_(5)
        probe_loss(outputs).backward()
        yield outputs

    assert_parity(wrap, Program(forward), run)


@pytest.mark.parametrize(
    "view",
    [lambda h: h.view(2, 16), torch.t, lambda h: h.view(2, 2, 8).permute(2, 0, -2), lambda h: h[1:, 2]],
    ids=["reshape", "transpose", "permute", "slice"],
)
def test_output_that_was_written_through_leads_to_its_base(wrap, view):
    def forward(m, x):
        base = m.body(x)
        written = view(base).mul_(0.5)
        return written, base, written.sin()

    def run(net):
        written, base, read = outputs = net(randn(4, 6))
        yield torch.autograd.grad(read.sum(), [written, base], retain_graph=True)
        yield outputs, probe_loss(outputs).backward()

    assert_parity(wrap, Program(forward), run)


OVERLAPPING = {"expand": lambda h: h[:, :1].expand(4, 8), "unfold": lambda h: h.unfold(1, 3, 2)}


@pytest.mark.may_fall_back
@pytest.mark.filterwarnings("ignore::ortmodule.FallbackWarning")
@pytest.mark.parametrize("view", OVERLAPPING.values(), ids=OVERLAPPING)
@pytest.mark.parametrize("is_argument", [False, True])
def test_write_to_elements_that_share_memory(wrap, view, is_argument):
    def forward(m, x):
        shown = x if is_argument else view(m.body(x))
        shown[:, 0] *= 3
        return shown.sin() * m.head.bias[0]

    def run(net):
        x = view(randn(4, 8)) if is_argument else randn(4, 6)
        yield train_step(net, x), x

    assert_parity(wrap, Program(forward), run)


@pytest.mark.parametrize("view", OVERLAPPING.values(), ids=OVERLAPPING)
def test_output_whose_elements_share_memory(wrap, view):
    def run(net):
        output = train_step(net, randn(4, 6))
        yield output, output.stride()

    assert_parity(wrap, Program(lambda m, x: view(m.body(x))), run)


def nested_with_dropout(m, x):
    return checkpoint(lambda x: torch.dropout(m.body(x), 0.5, True).sin(), x, use_reentrant=False).tanh()


@pytest.mark.may_fall_back
@pytest.mark.parametrize("block", [Program.features, nested_with_dropout])
def test_write_to_what_a_checkpoint_computes_again_is_not_silently_left_to_eager(wrap, block):
    model = Program(lambda m, x: checkpoint(lambda x: block(m, x), x, use_reentrant=False).mul_(2))
    with pytest.warns(ortmodule.FallbackWarning, match="in place"):
        assert_parity(wrap, model, three_steps(4, 6))


def test_equal_outputs_do_not_share_memory(wrap):
    def run(net):
        for _ in range(2):
            outputs = net(randn(4, 6))
            yield outputs
            outputs[0].add_(1), outputs[2].add_(1), outputs[4].add_(1)
            yield outputs

    assert_parity(wrap, Program(lambda m, x: (m.body(x), m.body(x), torch.ones(3), torch.ones(3), x * 1, x)), run)


def test_equal_gradients_do_not_share_memory(wrap):
    model = Program(lambda m, x: (m.a + m.b).sin() * x)
    model.a, model.b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def run(net):
        for _ in range(2):
            net(randn(3)).sum().backward()
            net.a.grad.mul_(0.5)
            yield None

    assert_parity(wrap, model, run)


def test_input_with_history_changed_in_place(wrap):
    def run(net):
        leaf = randn(4, 6).requires_grad_()
        x = leaf * 2
        same, hidden = net(x)
        probe_loss((x, hidden)).backward()
        yield same is x, x, leaf.grad

    assert_parity(wrap, Program(lambda m, x: (x.add_(m.body.weight[0]), m.features(x))), run)


def test_one_tensor_passed_twice(wrap):
    def forward(m, a, b):
        a.mul_(2)
        return m.body(a + b)

    def run(net):
        for twice in (False, True, False):
            a = randn(4, 6)
            yield train_step(net, a, a if twice else randn(4, 6)), a

    assert_parity(wrap, Program(forward), run)


@pytest.mark.may_fall_back
def test_changed_input_overlaps_another_on_a_later_call(wrap):
    def run(net):
        for start in (4, 2):
            whole = randn(8, 6)
            yield train_step(net, whole[:4], whole[start : start + 4]), whole

    with pytest.warns(ortmodule.FallbackWarning, match="overlaps"):
        assert_parity(wrap, Program(lambda m, a, b: m.body(a.mul_(2) + b)), run)


def test_queue_updated_between_forward_and_backward(wrap):
    model = Program(lambda m, x: m.features(x) @ m.queue.clone())
    model.register_buffer("queue", torch.randn(8, 5))

    def run(net):
        output = net(randn(4, 6))
        net.queue.add_(1)
        probe_loss(output).backward()
        yield output

    assert_parity(wrap, model, run)


def test_outputs_have_eagers_strides(wrap):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU())

    def run(net):
        for layout in (torch.contiguous_format, torch.channels_last):
            output = train_step(net, randn(2, 2, 6, 6).contiguous(memory_format=layout))
            yield output, output.stride()

    assert_parity(wrap, model, run)


def codebook_updated_after_use(m, x):
    logits = m.head(m.body(x))
    m.head.weight.data.mul_(0.9)
    return logits


def activation_rounded(m, x):
    hidden = m.features(x)
    hidden.data.round_()
    return m.head(hidden)


@pytest.mark.may_fall_back
@pytest.mark.parametrize("forward", [codebook_updated_after_use, activation_rounded])
def test_saved_tensor_written_through_data(wrap, forward):
    with pytest.warns(ortmodule.FallbackWarning, match=r"through \.data"):
        assert_parity(wrap, Program(forward), three_steps(4, 6))


def test_writes_through_data_that_backward_never_sees(wrap):
    def forward(m, x):
        m.body.weight.data.clamp_(-0.3, 0.3)
        hidden = m.body(x) - m.centre
        m.centre.data.lerp_(hidden.detach().mean(0), 0.1)
        return hidden

    model = Program(forward)
    model.register_buffer("centre", torch.zeros(8))
    assert_parity(wrap, model, three_steps(4, 6))


def test_input_buffer_is_reused_before_backward(wrap):
    def run(net):
        x = randn(6, 4)
        output = net(x)
        x.zero_()
        yield output.sum().backward()

    assert_parity(wrap, Program(lambda m, x: m.body(x.t().contiguous())), run)
