"""Tell whether training went through the wrapper, without asking the wrapper.

Eager's backward runs one of torch's own autograd nodes for each matrix product, convolution and attention. A wrapper
that builds its own gradient runs none of them. So a job is covered when, wrapped, it runs at most a tenth as many.
"""

import collections
import contextlib
import re

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerActivity, profile

from parity import assert_parity

HEAVY = re.compile(
    r"(Addmm|Mm|Bmm|Baddbmm|Addbmm|Addmv|Mv|Linear|GroupedMm|Convolution|ScaledDotProduct\w+)Backward\d+"
)
ALLOWED_SHARE = 0.1


@contextlib.contextmanager
def heavy_nodes(warm_up=2):
    """Yields a Counter, which on exit holds how often each of torch's heavy autograd nodes ran.

    Counting starts after `warm_up` optimizer steps, so a wrapper may spend those watching the model or compiling it.
    """
    counts, steps = collections.Counter(), 0
    profiler = profile(activities=[ProfilerActivity.CPU])

    def after_step(*_):
        nonlocal steps
        steps += 1
        if steps == warm_up:
            profiler.start()

    if not warm_up:
        profiler.start()
    try:
        with register_optimizer_step_post_hook(after_step):
            yield counts
    finally:
        if steps >= warm_up:
            profiler.stop()
    assert steps >= warm_up, f"the job ended after {steps} optimizer steps, within its warm-up"
    names = (event.name() for event in profiler.profiler.kineto_results.events())
    counts.update(filter(HEAVY.fullmatch, names))


def is_covered(eager, wrapped):
    assert eager.total(), "eager ran no heavy autograd node, so there is nothing to cover"
    return wrapped.total() <= ALLOWED_SHARE * eager.total()


def assert_covered(eager, wrapped):
    assert is_covered(eager, wrapped), (
        f"not covered: torch's own autograd ran {wrapped.total()} heavy nodes, "
        f"against {eager.total()} in eager: {dict(wrapped)}"
    )


def assert_covered_parity(wrap, model, run, warm_up=2, **tolerances):
    """`assert_parity`, then `assert_covered` on the same two runs. `run` must train with a torch optimizer."""
    counts = []
    with contextlib.ExitStack() as cleanup:  # a mismatch leaves the generator open, and its profiler running

        def counted(net):
            with heavy_nodes(warm_up) as found:
                yield from run(net)
            counts.append(found)

        assert_parity(wrap, model, lambda net: cleanup.enter_context(contextlib.closing(counted(net))), **tolerances)
    assert_covered(*counts)
