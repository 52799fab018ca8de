"""Flash attention in Triton. Importing this file imports triton.

A program owns BLOCK rows of one head and visits the other side TILE rows at a time. Backward is two kernels, one
owning queries and one owning keys, so that dq, dk and dv need no atomics. A view is (pointer, four strides).

Tiles that the band or `keep` hide are skipped. That is exact unless a row is "drowned": it has no score above
`floor`, so that its filled scores carry weight. Such rows visit every tile.
"""

# mypy: allow-untyped-defs
# fmt: off

import triton
import triton.language as tl

from ..rng_triton import keep_mask


@triton.jit
def _pointers(view, b, h, rows, columns):
    return view[0] + b * view[1] + h * view[2] + rows.to(tl.int64) * view[3] + columns.to(tl.int64) * view[4]


@triton.jit
def _load_rows(view, b, h, rows, length, size, PADDED: tl.constexpr, OPERAND: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    inside = (rows[:, None] < length) & (columns < size)
    return tl.load(_pointers(view, b, h, rows[:, None], columns), inside, 0).to(OPERAND)


@triton.jit
def _store_rows(view, b, h, rows, length, size, values):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(_pointers(view, b, h, rows[:, None], columns), values, (rows[:, None] < length) & (columns < size))


@triton.jit
def _position(heads, length, BLOCK: tl.constexpr):
    """This program's batch, head and first row."""
    blocks = tl.cdiv(length, BLOCK)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    return head // heads, head % heads, tl.program_id(0) % blocks * BLOCK


@triton.jit
def _seen(keep, b, h, i, j, M, N, reach):
    """1 where queries i see keys j, else 0. One of them is a column and the other a row, either way round."""
    seen = (i < M) & (j < N)
    if reach is not None:
        seen = seen & (j >= i - reach[0]) & (j <= i + reach[1])
    if keep is not None:
        seen = tl.load(_pointers(keep, b, h, i, j), seen, 0)
    return seen.to(tl.int32)


@triton.jit
def _where_seen(seen, x, otherwise):
    """`tl.where` on bits. Given loaded booleans, Triton 3.8 may put them in AMD's shared memory, and then fails."""
    other_bits = tl.full(x.shape, otherwise, tl.float32).to(tl.int32, bitcast=True)
    return (x.to(tl.int32, bitcast=True) & -seen | other_bits & (seen - 1)).to(tl.float32, bitcast=True)


@triton.jit
def _span(keep, b, h, first, M, N, reach, OWNS_KEYS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The range of tiles outside which the block at `first` sees, or is seen by, nothing."""
    length = M if OWNS_KEYS else N
    begin, end = tl.zeros((), tl.int32), tl.zeros((), tl.int32) + tl.cdiv(length, TILE)
    if reach is not None:
        end = tl.minimum(end, tl.cdiv(first + BLOCK + reach[0 if OWNS_KEYS else 1], TILE))
        begin = tl.minimum(end, tl.maximum(first - reach[1 if OWNS_KEYS else 0], 0) // TILE)
    if keep is not None:
        own = first + tl.arange(0, BLOCK)[:, None]
        low, high = tl.zeros((BLOCK, TILE), tl.int32) + end, tl.zeros((BLOCK, TILE), tl.int32)
        for tile in range(begin, end):
            other = tile * TILE + tl.arange(0, TILE)[None, :]
            seen = _seen(keep, b, h, other if OWNS_KEYS else own, own if OWNS_KEYS else other, M, N, None) != 0
            low, high = tl.where(seen, tl.minimum(low, tile), low), tl.where(seen, tile + 1, high)
        begin = tl.min(low)
        end = tl.maximum(tl.max(high), begin)
    return begin, end


@triton.jit
def _scores(products, bias, keep, b, h, i, j, M, N, reach, scale, softcap, fill):
    """The scores, where they are seen, and their derivative with respect to the scaled products."""
    scores, slope = products * scale, 1.0
    if softcap is not None:
        squashed = 2 * tl.sigmoid(scores * (2 / softcap)) - 1
        scores, slope = squashed * softcap, 1 - squashed * squashed
    inside = (i < M) & (j < N)
    if bias is not None:
        scores += tl.load(_pointers(bias, b, h, i, j), inside, 0).to(tl.float32)
    seen = _seen(keep, b, h, i, j, M, N, reach)
    return tl.where(inside, _where_seen(seen, scores, fill), float("-inf")), seen, slope


@triton.jit
def _dropped(weights, row, j, N, seed, threshold, gain):
    if seed is not None:
        weights *= tl.where(keep_mask(seed, row * N + j, threshold), gain, 0.0)
    return weights


@triton.jit(do_not_specialize=["seed", "threshold"])
def forward(q, k, v, bias, keep, out, stats, empty_row_log_sum,
            sizes, reach, scale, softcap, fill, floor, seed, threshold, gain,
            BLOCK: tl.constexpr, TILE: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
            OPERAND: tl.constexpr, PRECISION: tl.constexpr):
    H, G, M, N, D, E = sizes
    b, h, first = _position(H, M, BLOCK)
    g, i = h // (H // G), first + tl.arange(0, BLOCK)
    row = (b * H + h) * M + i
    queries = _load_rows(q, b, h, i, M, D, KEY_SIZE, OPERAND)
    top = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, VALUE_SIZE), tl.float32)
    tiles = tl.cdiv(N, TILE)
    begin, end = _span(keep, b, h, first, M, N, reach, False, BLOCK, TILE)
    around = begin + tiles
    for _ in range(2):  # the span, and then for drowned rows the rest, going round
        for tile in range(begin, end):
            j = tl.where(tile < tiles, tile, tile - tiles) * TILE + tl.arange(0, TILE)
            keys = _load_rows(k, b, g, j, N, D, KEY_SIZE, OPERAND)
            products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            scores = _scores(products, bias, keep, b, h, i[:, None], j[None, :], M, N, reach, scale, softcap, fill)[0]
            new_top = tl.maximum(top, tl.max(scores, 1))
            new_shift = tl.where(new_top == float("-inf"), 0.0, new_top)
            decay, weights = tl.exp(top - new_shift), tl.exp(scores - new_shift[:, None])
            top, total = new_top, total * decay + tl.sum(weights, 1)
            weights = _dropped(weights, row[:, None], j[None, :], N, seed, threshold, gain).to(OPERAND)
            values = _load_rows(v, b, g, j, N, E, VALUE_SIZE, OPERAND)
            result = tl.dot(weights, values, result * decay[:, None], input_precision=PRECISION)
        drowned = tl.max(((i < M) & (top <= floor) & (floor > float("-inf"))).to(tl.int32)) > 0
        begin, end = end, tl.where(drowned, around, end)
    empty = total == 0
    total = tl.where(empty, empty_row_log_sum, total)
    _store_rows(out, b, h, i, M, E, result / total[:, None])
    tl.store(stats + 2 * row, tl.where(empty, 0.0, top), i < M)
    tl.store(stats + 2 * row + 1, tl.log(total), i < M)


@triton.jit(do_not_specialize=["seed", "threshold"])
def backward_queries(q, k, v, bias, keep, grad, stats, deltas, drowned_heads, out, dq, dbias,
                     sizes, reach, scale, softcap, fill, floor, seed, threshold, gain,
                     BLOCK: tl.constexpr, TILE: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
                     OPERAND: tl.constexpr, PRECISION: tl.constexpr):
    """Writes dq and dbias, and `deltas` and `drowned_heads` for `backward_keys`."""
    H, G, M, N, D, E = sizes
    b, h, first = _position(H, M, BLOCK)
    g, i = h // (H // G), first + tl.arange(0, BLOCK)
    row = (b * H + h) * M + i
    queries = _load_rows(q, b, h, i, M, D, KEY_SIZE, OPERAND)
    grads = _load_rows(grad, b, h, i, M, E, VALUE_SIZE, OPERAND)
    delta = tl.sum(grads.to(tl.float32) * _load_rows(out, b, h, i, M, E, VALUE_SIZE, tl.float32), 1)
    tl.store(deltas + row, delta, i < M)
    shift, log_sum = tl.load(stats + 2 * row, i < M, 0), tl.load(stats + 2 * row + 1, i < M, float("inf"))
    tl.store(drowned_heads + b * H + h, 1, tl.min((shift + log_sum > floor).to(tl.int32)) == 0)  # NaN rows too
    result = tl.zeros((BLOCK, KEY_SIZE), tl.float32)
    begin, end = _span(keep, b, h, first, M, N, reach, False, BLOCK, TILE)
    for tile in range(begin, end):
        j = tile * TILE + tl.arange(0, TILE)
        keys = _load_rows(k, b, g, j, N, D, KEY_SIZE, OPERAND)
        values = _load_rows(v, b, g, j, N, E, VALUE_SIZE, OPERAND)
        products = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        scores, seen, slope = _scores(products, bias, keep, b, h, i[:, None], j[None, :], M, N, reach, scale, softcap,
                                      fill)
        weights = tl.exp(scores - shift[:, None] - log_sum[:, None])
        dropped = _dropped(weights, row[:, None], j[None, :], N, seed, threshold, gain)
        dweights = tl.dot(grads, tl.trans(values), input_precision=PRECISION)
        dscores = _where_seen(seen, dropped * dweights - weights * delta[:, None], 0.0)
        if dbias is not None:
            targets = _pointers(dbias, b, h, i[:, None], j[None, :])
            tl.atomic_add(targets, dscores, (i[:, None] < M) & (j[None, :] < N), sem="relaxed")
        result = tl.dot((dscores * slope).to(OPERAND), keys, result, input_precision=PRECISION)
    _store_rows(dq, b, h, i, M, D, result * scale)


@triton.jit(do_not_specialize=["seed", "threshold"])
def backward_keys(q, k, v, bias, keep, grad, stats, deltas, drowned_heads, dk, dv,
                  sizes, reach, scale, softcap, fill, floor, seed, threshold, gain,
                  BLOCK: tl.constexpr, TILE: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
                  OPERAND: tl.constexpr, PRECISION: tl.constexpr):
    """Writes dk and dv. Its tiles of scores are transposed: keys down, queries across."""
    H, G, M, N, D, E = sizes
    b, g, first = _position(G, N, BLOCK)
    j = first + tl.arange(0, BLOCK)
    keys = _load_rows(k, b, g, j, N, D, KEY_SIZE, OPERAND)
    values = _load_rows(v, b, g, j, N, E, VALUE_SIZE, OPERAND)
    dkeys, dvalues = tl.zeros((BLOCK, KEY_SIZE), tl.float32), tl.zeros((BLOCK, VALUE_SIZE), tl.float32)
    for member in range(H // G):
        h = g * (H // G) + member
        begin, end = _span(keep, b, h, first, M, N, reach, True, BLOCK, TILE)
        drowned = tl.load(drowned_heads + b * H + h) != 0
        for tile in range(tl.where(drowned, 0, begin), tl.where(drowned, tl.cdiv(M, TILE), end)):
            i = tile * TILE + tl.arange(0, TILE)
            row = (b * H + h) * M + i
            queries = _load_rows(q, b, h, i, M, D, KEY_SIZE, OPERAND)
            grads = _load_rows(grad, b, h, i, M, E, VALUE_SIZE, OPERAND)
            shift, log_sum = tl.load(stats + 2 * row, i < M, 0), tl.load(stats + 2 * row + 1, i < M, 0)
            delta = tl.load(deltas + row, i < M, 0)
            products = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
            scores, seen, slope = _scores(products, bias, keep, b, h, i[None, :], j[:, None], M, N, reach, scale,
                                          softcap, fill)
            weights = tl.exp(scores - shift[None, :] - log_sum[None, :])
            dropped = _dropped(weights, row[None, :], j[:, None], N, seed, threshold, gain)
            dvalues = tl.dot(dropped.to(OPERAND), grads, dvalues, input_precision=PRECISION)
            dweights = tl.dot(values, tl.trans(grads), input_precision=PRECISION)
            dscores = _where_seen(seen, dropped * dweights - weights * delta[None, :], 0.0)
            dkeys = tl.dot((dscores * slope).to(OPERAND), queries, dkeys, input_precision=PRECISION)
    _store_rows(dk, b, g, j, N, D, dkeys * scale)
    _store_rows(dv, b, g, j, N, E, dvalues)
