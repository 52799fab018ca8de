"""Flash attention in Triton. Importing this file imports triton.

A program owns BLOCK rows of one head and visits the other side TILE rows at a time. Backward is two kernels, one
owning queries and one owning keys, so that dq, dk and dv need no atomics. A view is (pointer, four strides).

A block's "span" is four tile numbers, `begin <= open_begin <= open_end <= end`. Tiles outside it are hidden, and are
skipped. Those in its middle are "open": every score is seen, so they run without masks or bounds. Those on its two
edges run in a second loop. Skipping is exact unless a row is "drowned": it has no score well above a finite `fill`, so
that its filled scores carry weight. Such rows visit every tile.

With BASE_2, scores are kept as powers of two, which saves a multiplication for each. A huge bias or fill forbids that.
"""

# mypy: allow-untyped-defs
# fmt: off

import triton
import triton.language as tl

from ..rng_triton import keep_mask

LOG2E = tl.constexpr(1.4426950408889634)
CLEAR_OF_FILL = tl.constexpr(128.0)  # next to a score this far above it, a filled one weighs nothing
SCAN = tl.constexpr(128)


@triton.jit
def _pointers(view, b, h, first_row, first_column, rows, columns):
    """Only the scalar part changes from tile to tile."""
    corner = tl.cast(first_row, tl.int64) * view[3] + tl.cast(first_column, tl.int64) * view[4]
    return view[0] + (b * view[1] + h * view[2] + corner) + (rows * view[3] + columns * view[4])


@triton.jit
def _load_rows(view, b, h, first, length, COUNT: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
               MAY_END: tl.constexpr):
    rows, columns = tl.arange(0, COUNT)[:, None], tl.arange(0, PADDED)[None, :]
    pointers = _pointers(view, b, h, first, 0, rows, columns)
    if MAY_END:
        values = tl.load(pointers, (first + rows < length) & (columns < SIZE), 0)
    elif SIZE < PADDED:
        values = tl.load(pointers, columns < SIZE, 0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _store_rows(view, b, h, first, length, size, values):
    rows, columns = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    tl.store(_pointers(view, b, h, first, 0, rows, columns), values, (first + rows < length) & (columns < size))


@triton.jit
def _dot(a, b, total, PRECISION: tl.constexpr):
    if PRECISION == "widened":
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)
    return total


@triton.jit
def _position(heads, length, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr):
    """This program's batch, head and block. Under causality the last queries take longest, so they start first."""
    blocks = tl.cdiv(length, BLOCK)
    head, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    return head // heads, head % heads, blocks - 1 - block if LAST_FIRST else block


@triton.jit
def _scan(keep, b, h, first, own_length, length, span, BLOCK: tl.constexpr):
    """Writes the span of the rows of `keep` from `first` on, in columns and not yet in tiles."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, SCAN)
    begin, open_begin = tl.zeros((SCAN,), tl.int32) + length, tl.zeros((SCAN,), tl.int32) + length
    end, open_end, opened = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32)
    for start in range(0, length, SCAN):
        at = start + columns
        inside = (first + rows < own_length) & (at[None, :] < length)
        seen = tl.load(_pointers(keep, b, h, first, start, rows, columns[None, :]), inside, 0)
        viewers = tl.sum((seen != 0).to(tl.int32), 0)
        by_any, by_all = viewers > 0, viewers == tl.minimum(own_length - first, BLOCK)
        begin, end = tl.where(by_any, tl.minimum(begin, at), begin), tl.where(by_any, at + 1, end)
        open_begin = tl.where(by_all, tl.minimum(open_begin, at), open_begin)
        open_end, opened = tl.where(by_all, at + 1, open_end), opened + by_all.to(tl.int32)
    low, high = tl.min(open_begin), tl.max(open_end)
    tl.store(span, tl.min(begin))
    tl.store(span + 1, low)
    tl.store(span + 2, tl.where(tl.sum(opened) == high - low, high, 0))  # with a hole in it, nothing is open
    tl.store(span + 3, tl.max(end))


@triton.jit
def find_spans(keep, of_queries, of_keys, heads, M, N, BLOCK: tl.constexpr):
    query_blocks, key_blocks = tl.cdiv(M, BLOCK), 0 if of_keys is None else tl.cdiv(N, BLOCK)
    head, block = (tl.program_id(0) // (query_blocks + key_blocks)).to(tl.int64), tl.program_id(0)
    b, h, block = head // heads, head % heads, block % (query_blocks + key_blocks)
    if block < query_blocks:
        _scan(keep, b, h, block * BLOCK, M, N, of_queries + (head * query_blocks + block) * 4, BLOCK)
    elif of_keys is not None:
        _scan((keep[0], keep[1], keep[2], keep[4], keep[3]), b, h, (block - query_blocks) * BLOCK, N, M,
              of_keys + (head * key_blocks + block - query_blocks) * 4, BLOCK)


@triton.jit
def _span(spans, b, h, block, length, reach, OWNS_KEYS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Of a block, along the other side, which has `length` rows."""
    begin = tl.zeros((), tl.int32)
    open_begin, open_end, end = begin, begin + length, begin + length
    if spans is not None:
        span = spans[0] + b * spans[1] + h * spans[2] + block * 4
        begin, open_begin, open_end, end = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    if reach is not None:
        earliest, latest = block * BLOCK - reach[1 if OWNS_KEYS else 0], block * BLOCK + reach[0 if OWNS_KEYS else 1]
        begin, open_begin = tl.maximum(begin, earliest), tl.maximum(open_begin, earliest + BLOCK - 1)
        open_end, end = tl.minimum(open_end, latest + 1), tl.minimum(end, latest + BLOCK)
    end = tl.cdiv(end, TILE)
    begin = tl.minimum(begin // TILE, end)
    open_begin = tl.minimum(tl.cdiv(open_begin, TILE), end)
    return begin, open_begin, tl.maximum(open_end // TILE, open_begin), end


@triton.jit
def _where_seen(seen, x, otherwise):
    """`tl.where` on bits. Given loaded booleans, Triton 3.8 may put them in AMD's shared memory, and then fails."""
    other_bits = tl.full(x.shape, otherwise, tl.float32).to(tl.int32, bitcast=True)
    return (x.to(tl.int32, bitcast=True) & -seen | other_bits & (seen - 1)).to(tl.float32, bitcast=True)


@triton.jit
def _hidden(x, seen, otherwise):
    return tl.where(seen, x, otherwise) if seen.dtype == tl.int1 else _where_seen(seen, x, otherwise)


@triton.jit
def _scores(products, bias, keep, b, h, first_i, first_j, di, dj, M, N, reach, scale, softcap, fill,
            BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    """The scores, where they are seen, and their derivative with respect to the scaled products.

    Queries are `first_i + di` and keys `first_j + dj`. One is a column and the other a row, either way round.
    """
    scores, slope = products * (scale * LOG2E if BASE_2 else scale), 1.0
    if softcap is not None:
        squashed = 2 * tl.sigmoid(scores * (2 / softcap)) - 1
        scores, slope = squashed * softcap, 1 - squashed * squashed
    i, j = first_i + di, first_j + dj
    inside = (i < M) & (j < N)
    if bias is not None:
        scores += tl.load(_pointers(bias, b, h, first_i, first_j, di, dj), inside, 0).to(tl.float32)
    seen = inside
    if AT_EDGE:
        if reach is not None:
            seen = seen & (j >= i - reach[0]) & (j <= i + reach[1])
        if keep is not None:
            seen = tl.load(_pointers(keep, b, h, first_i, first_j, di, dj), inside, 0).to(tl.int32) & seen.to(tl.int32)
        if fill is None:
            scores = _hidden(scores, seen, float("-inf"))
        else:
            scores = tl.where(inside, _hidden(scores, seen, fill), float("-inf"))
    return scores, seen, slope


@triton.jit
def _weights(scores, shift, log2_sum, BASE_2: tl.constexpr):
    """With BASE_2, the shift is part of the sum."""
    return tl.exp2((scores if BASE_2 else (scores - shift) * LOG2E) - log2_sum)


@triton.jit
def _dropped(weights, first_draw, i, j, N, seed, threshold, gain):
    """`first_draw` is the index of the head's first weight, in as few bits as will do."""
    if seed is not None:
        index = first_draw + i.to(first_draw.dtype) * tl.cast(N, first_draw.dtype) + j.to(first_draw.dtype)
        weights *= tl.where(keep_mask(seed, index, threshold), gain, 0.0)
    return weights


@triton.jit
def _forward_tiles(top, total, result, queries, k, v, bias, keep, b, h, g, first, draw, begin, gap, gap_end, end,
                   M, N, reach, scale, softcap, fill, seed, threshold, gain,
                   TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr, PRECISION: tl.constexpr,
                   BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    """Takes in the tiles from `begin` to `end`, but for those from `gap` to `gap_end`."""
    di, dj = tl.arange(0, queries.shape[0])[:, None], tl.arange(0, TILE)[None, :]
    for tile in range(begin, end - (gap_end - gap)):
        start = (tl.where(tile < gap, tile, tile + gap_end - gap) if AT_EDGE else tile) * TILE
        keys = _load_rows(k, b, g, start, N, TILE, D, queries.shape[1], AT_EDGE)
        products = _dot(queries, tl.trans(keys), None, PRECISION)
        scores = _scores(products, bias, keep, b, h, first, start, di, dj, M, N, reach, scale, softcap, fill,
                         BASE_2, AT_EDGE)[0]
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        unit = 1.0 if BASE_2 else LOG2E
        decay, weights = tl.exp2((top - shift) * unit), tl.exp2((scores - shift[:, None]) * unit)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weights = _dropped(weights, draw, first + di, start + dj, N, seed, threshold, gain)
        values = _load_rows(v, b, g, start, N, TILE, E, result.shape[1], AT_EDGE)
        result = _dot(weights, values, result * decay[:, None], PRECISION)
    return top, total, result


@triton.jit(do_not_specialize=["seed", "threshold"])
def forward(q, k, v, bias, keep, spans, out, stats, empty_row_log_sum,
            sizes, reach, scale, softcap, fill, seed, threshold, gain,
            BLOCK: tl.constexpr, TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
            PADDED_D: tl.constexpr, PADDED_E: tl.constexpr, PRECISION: tl.constexpr,
            BASE_2: tl.constexpr, INDEX: tl.constexpr):
    H, G, M, N = sizes
    if seed is not None:
        seed = tl.load(seed) if seed.dtype.is_ptr() else seed
    b, h, block = _position(H, M, BLOCK, True)
    g, first = h // (H // G), block * BLOCK
    i = first + tl.arange(0, BLOCK)
    row, draw = (b * H + h) * M + i, ((b * H + h) * M * N).to(INDEX)
    queries = _load_rows(q, b, h, first, M, BLOCK, D, PADDED_D, True)
    top, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, PADDED_E), tl.float32)
    begin, gap, gap_end, end = _span(spans, b, h, block, N, reach, False, BLOCK, TILE)
    top, total, result = _forward_tiles(
        top, total, result, queries, k, v, bias, keep, b, h, g, first, draw, gap, 0, 0, gap_end,
        M, N, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, False)
    for _ in range(1 if fill is None else 2):  # the edges, and then for drowned rows all that is left
        top, total, result = _forward_tiles(
            top, total, result, queries, k, v, bias, keep, b, h, g, first, draw, begin, gap, gap_end, end,
            M, N, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, True)
        if fill is not None:
            drowned = tl.max(((i < M) & (top <= fill + CLEAR_OF_FILL)).to(tl.int32)) > 0
            gap, gap_end = begin, end
            begin, end = tl.where(drowned, 0, begin), tl.where(drowned, tl.cdiv(N, TILE), end)
    empty = total == 0
    total = tl.where(empty, empty_row_log_sum, total)
    _store_rows(out, b, h, first, M, E, result * (1 / total)[:, None])
    tl.store(stats + 2 * row, tl.where(empty, 0.0, top / LOG2E if BASE_2 else top), i < M)
    tl.store(stats + 2 * row + 1, tl.log(total), i < M)


@triton.jit
def _query_tiles(result, queries, grads, shift, log2_sum, delta, k, v, bias, keep, dbias, b, h, g, first, draw,
                 begin, gap, gap_end, end, M, N, reach, scale, softcap, fill, seed, threshold, gain,
                 TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr, PRECISION: tl.constexpr,
                 BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    di, dj = tl.arange(0, queries.shape[0])[:, None], tl.arange(0, TILE)[None, :]
    for tile in range(begin, end - (gap_end - gap)):
        start = (tl.where(tile < gap, tile, tile + gap_end - gap) if AT_EDGE else tile) * TILE
        keys = _load_rows(k, b, g, start, N, TILE, D, queries.shape[1], AT_EDGE)
        values = _load_rows(v, b, g, start, N, TILE, E, grads.shape[1], AT_EDGE)
        products = _dot(queries, tl.trans(keys), None, PRECISION)
        scores, seen, slope = _scores(products, bias, keep, b, h, first, start, di, dj, M, N, reach, scale, softcap,
                                      fill, BASE_2, AT_EDGE)
        weights = _weights(scores, shift[:, None], log2_sum[:, None], BASE_2)
        dweights = _dot(grads, tl.trans(values), None, PRECISION)
        dweights = _dropped(dweights, draw, first + di, start + dj, N, seed, threshold, gain)
        dscores = weights * (dweights - delta[:, None])
        if AT_EDGE:
            dscores = _hidden(dscores, seen, 0.0)
        if dbias is not None:
            targets = _pointers(dbias, b, h, first, start, di, dj)
            tl.atomic_add(targets, dscores, (first + di < M) & (start + dj < N), sem="relaxed")
        result = _dot(dscores * slope, keys, result, PRECISION)
    return result


@triton.jit(do_not_specialize=["seed", "threshold"])
def backward_queries(q, k, v, bias, keep, spans, grad, notes, drowned_blocks, stats, out, dq, dbias,
                     sizes, reach, scale, softcap, fill, seed, threshold, gain,
                     BLOCK: tl.constexpr, TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
                     PADDED_D: tl.constexpr, PADDED_E: tl.constexpr, PRECISION: tl.constexpr,
                     BASE_2: tl.constexpr, INDEX: tl.constexpr):
    """Writes dq and dbias, and for `backward_keys` the `drowned_blocks` and three rows of `notes` on each head."""
    H, G, M, N = sizes
    if seed is not None:
        seed = tl.load(seed) if seed.dtype.is_ptr() else seed
    b, h, block = _position(H, M, BLOCK, True)
    g, first = h // (H // G), block * BLOCK
    i = first + tl.arange(0, BLOCK)
    row, draw = (b * H + h) * M + i, ((b * H + h) * M * N).to(INDEX)
    queries = _load_rows(q, b, h, first, M, BLOCK, D, PADDED_D, True)
    grads = _load_rows(grad, b, h, first, M, BLOCK, E, PADDED_E, True)
    delta = tl.sum(grads.to(tl.float32) * _load_rows(out, b, h, first, M, BLOCK, E, PADDED_E, True).to(tl.float32), 1)
    shift, log_sum = tl.load(stats + 2 * row, i < M, 0), tl.load(stats + 2 * row + 1, i < M, float("inf"))
    log2_sum, note = (shift + log_sum if BASE_2 else log_sum) * LOG2E, notes + (b * H + h) * 3 * M + i
    tl.store(note, delta, i < M)
    tl.store(note + M, log2_sum, i < M)
    tl.store(note + 2 * M, shift, i < M)
    afloat = shift + log_sum > (float("-inf") if fill is None else fill + CLEAR_OF_FILL)  # nor is a NaN row
    tl.store(drowned_blocks + (b * H + h) * tl.cdiv(M, BLOCK) + block, 1 - tl.min(afloat.to(tl.int32)))
    result = tl.zeros((BLOCK, PADDED_D), tl.float32)
    begin, gap, gap_end, end = _span(spans, b, h, block, N, reach, False, BLOCK, TILE)
    result = _query_tiles(
        result, queries, grads, shift, log2_sum, delta, k, v, bias, keep, dbias, b, h, g, first, draw,
        gap, 0, 0, gap_end,
        M, N, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, False)
    result = _query_tiles(
        result, queries, grads, shift, log2_sum, delta, k, v, bias, keep, dbias, b, h, g, first, draw,
        begin, gap, gap_end, end,
        M, N, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, True)
    _store_rows(dq, b, h, first, M, D, result * scale)


@triton.jit
def _key_tiles(dkeys, dvalues, keys, values, q, grad, notes, bias, keep, b, h, first, draw,
               begin, gap, gap_end, end, M, N, reach, scale, softcap, fill, seed, threshold, gain,
               TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr, PRECISION: tl.constexpr,
               BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    """Its tiles of scores are transposed: keys down, queries across."""
    di, dj = tl.arange(0, TILE), tl.arange(0, keys.shape[0])[:, None]
    for tile in range(begin, end - (gap_end - gap)):
        start = (tl.where(tile < gap, tile, tile + gap_end - gap) if AT_EDGE else tile) * TILE
        queries = _load_rows(q, b, h, start, M, TILE, D, keys.shape[1], AT_EDGE)
        grads = _load_rows(grad, b, h, start, M, TILE, E, values.shape[1], AT_EDGE)
        note, exists = notes + start + di, start + di < M
        delta, log2_sum = tl.load(note, exists, 0), tl.load(note + M, exists, 0)
        shift = tl.load(note + 2 * M, exists, 0)
        products = _dot(keys, tl.trans(queries), None, PRECISION)
        scores, seen, slope = _scores(products, bias, keep, b, h, start, first, di[None, :], dj, M, N, reach, scale,
                                      softcap, fill, BASE_2, AT_EDGE)
        weights = _weights(scores, shift[None, :], log2_sum[None, :], BASE_2)
        dropped = _dropped(weights, draw, start + di[None, :], first + dj, N, seed, threshold, gain)
        dvalues = _dot(dropped, grads, dvalues, PRECISION)
        dweights = _dot(values, tl.trans(grads), None, PRECISION)
        if seed is None:
            dscores = weights * (dweights - delta[None, :])
        else:
            dscores = dropped * dweights - weights * delta[None, :]
        if AT_EDGE:
            dscores = _hidden(dscores, seen, 0.0)
        dkeys = _dot(dscores * slope, queries, dkeys, PRECISION)
    return dkeys, dvalues


@triton.jit
def _any(flags, count):
    found = tl.zeros((SCAN,), tl.int32)
    for start in range(0, count, SCAN):
        at = start + tl.arange(0, SCAN)
        found |= tl.load(flags + at, at < count, 0)
    return tl.max(found) > 0


@triton.jit(do_not_specialize=["seed", "threshold"])
def backward_keys(q, k, v, bias, keep, spans, grad, notes, drowned_blocks, dk, dv,
                  sizes, reach, scale, softcap, fill, seed, threshold, gain,
                  BLOCK: tl.constexpr, TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
                  PADDED_D: tl.constexpr, PADDED_E: tl.constexpr, PRECISION: tl.constexpr,
                  BASE_2: tl.constexpr, INDEX: tl.constexpr):
    """Writes dk and dv, summed over the heads of a group."""
    H, G, M, N = sizes
    if seed is not None:
        seed = tl.load(seed) if seed.dtype.is_ptr() else seed
    b, g, block = _position(G, N, BLOCK, False)
    first, query_blocks = block * BLOCK, tl.cdiv(M, BLOCK)
    keys = _load_rows(k, b, g, first, N, BLOCK, D, PADDED_D, True)
    values = _load_rows(v, b, g, first, N, BLOCK, E, PADDED_E, True)
    dkeys, dvalues = tl.zeros((BLOCK, PADDED_D), tl.float32), tl.zeros((BLOCK, PADDED_E), tl.float32)
    drowned = _any(drowned_blocks + (b * G + g) * (H // G) * query_blocks, H // G * query_blocks)
    for member in range(H // G):
        h = g * (H // G) + member
        own_notes, draw = notes + (b * H + h) * 3 * M, ((b * H + h) * M * N).to(INDEX)
        begin, gap, gap_end, end = _span(spans, b, h, block, M, reach, True, BLOCK, TILE)
        dkeys, dvalues = _key_tiles(
            dkeys, dvalues, keys, values, q, grad, own_notes, bias, keep, b, h, first, draw, gap, 0, 0, gap_end,
            M, N, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, False)
        dkeys, dvalues = _key_tiles(
            dkeys, dvalues, keys, values, q, grad, own_notes, bias, keep, b, h, first, draw,
            tl.where(drowned, 0, begin), gap, gap_end, tl.where(drowned, tl.cdiv(M, TILE), end),
            M, N, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, True)
    _store_rows(dk, b, g, first, N, D, dkeys * scale)
    _store_rows(dv, b, g, first, N, E, dvalues)
