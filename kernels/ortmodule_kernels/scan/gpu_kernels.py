"""A program takes a block of columns through all steps."""

# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["steps"])
def scan(a, b, start, y, out, db, steps, columns, DESCENDS: tl.constexpr, BLOCK: tl.constexpr):
    own = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = own < columns
    stride = -columns if DESCENDS else columns
    at = own + (tl.zeros_like(own) + steps - 1) * columns if DESCENDS else own
    first = tl.zeros((BLOCK,), tl.float32) if start is None else tl.load(start + own, inside)
    state = first if y is None else tl.zeros((BLOCK,), tl.float32)
    for t in range(steps):
        gate, term = tl.load(a + at, inside), tl.load(b + at, inside)
        if y is None:
            state = (tl.where(t > 0, gate, 0.0) if start is None else gate) * state + term
            tl.store(out + at, state, inside)
        else:
            total = term + state
            before = tl.load(y + at + stride, own < tl.where(t + 1 < steps, columns, 0))
            tl.store(db + at, total, inside)
            tl.store(out + at, total * tl.where(t + 1 < steps, before, first), inside)
            state = total * gate
        at += stride
