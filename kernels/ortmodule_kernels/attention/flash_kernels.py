"""Flash attention in Triton. Importing this file imports triton.

A program owns BLOCK rows of one head and visits the other side TILE rows at a time. Backward is two kernels, one
owning queries and one owning keys, so that dq, dk and dv need no atomics.

`flash_ranges.py` says which tiles a block visits; Q and K are its two sides. The open tiles run in one loop, and those
on their two edges in a second. Skipping is exact unless a row is "drowned": it has no score above `floor`, so that a
finite `fill` or a faint bias carries weight. Such rows visit every tile.

With BASE_2, scores are kept as powers of two, which saves a multiplication for each. A huge bias or fill forbids that.
"""

# mypy: allow-untyped-defs
# fmt: off

import triton
import triton.language as tl

from ..rng_triton import keep_mask
from .flash_ranges import SCAN, pointers_to, range_of, side_of, within

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_rows(view, b, h, first, side, COUNT: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
               MAY_END: tl.constexpr):
    rows, columns = tl.arange(0, COUNT)[:, None], tl.arange(0, PADDED)[None, :]
    pointers = pointers_to(view, b, h, first + side[2], 0, rows, columns)
    if MAY_END:
        values = tl.load(pointers, within(first + rows, side) & (columns < SIZE), 0)
    elif SIZE < PADDED:
        values = tl.load(pointers, columns < SIZE, 0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _store_rows(view, b, h, first, side, size, values):
    rows, columns = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    pointers = pointers_to(view, b, h, first + side[2], 0, rows, columns)
    tl.store(pointers, values, within(first + rows, side) & (columns < size))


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
def _where_seen(seen, x, otherwise):
    """`tl.where` on bits. Given loaded booleans, Triton 3.8 may put them in AMD's shared memory, and then fails."""
    other_bits = tl.full(x.shape, otherwise, tl.float32).to(tl.int32, bitcast=True)
    return (x.to(tl.int32, bitcast=True) & -seen | other_bits & (seen - 1)).to(tl.float32, bitcast=True)


@triton.jit
def _hidden(x, seen, otherwise):
    return tl.where(seen, x, otherwise) if seen.dtype == tl.int1 else _where_seen(seen, x, otherwise)


@triton.jit
def _scores(products, bias, keep, b, h, first_i, first_j, di, dj, Q, K, reach, scale, softcap, fill,
            BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    """The scores, where they are seen, and their derivative with respect to the scaled products.

    Queries are `first_i + di` and keys `first_j + dj`. One is a column and the other a row, either way round.
    """
    scores, slope = products * (scale * LOG2E if BASE_2 else scale), 1.0
    if softcap is not None:
        squashed = 2 * tl.sigmoid(scores * (2 / softcap)) - 1
        scores, slope = squashed * softcap, 1 - squashed * squashed
    i, j = first_i + di, first_j + dj
    in_masks, inside = (i < Q[3]) & (j < K[3]), within(i, Q) & within(j, K)  # the first lets loads be vectors
    if bias is not None:
        scores += tl.load(pointers_to(bias, b, h, first_i, first_j, di, dj), in_masks, 0).to(tl.float32)
    seen = inside
    if AT_EDGE:
        if reach is not None:
            seen = seen & (j >= i - reach[0]) & (j <= i + reach[1])
        if keep is not None:
            kept = tl.load(pointers_to(keep, b, h, first_i, first_j, di, dj), in_masks, 0)
            seen = kept.to(tl.int32) & seen.to(tl.int32)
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
                   Q, K, reach, scale, softcap, fill, seed, threshold,
                   TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr, PRECISION: tl.constexpr,
                   BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    """Takes in the tiles from `begin` to `end`, but for those from `gap` to `gap_end`."""
    di, dj = tl.arange(0, queries.shape[0])[:, None], tl.arange(0, TILE)[None, :]
    for tile in range(begin, end - (gap_end - gap)):
        start = (tl.where(tile < gap, tile, tile + gap_end - gap) if AT_EDGE else tile) * TILE
        keys = _load_rows(k, b, g, start, K, TILE, D, queries.shape[1], AT_EDGE)
        products = _dot(queries, tl.trans(keys), None, PRECISION)
        scores = _scores(products, bias, keep, b, h, first, start, di, dj, Q, K, reach, scale, softcap, fill,
                         BASE_2, AT_EDGE)[0]
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        unit = 1.0 if BASE_2 else LOG2E
        decay, weights = tl.exp2((top - shift) * unit), tl.exp2((scores - shift[:, None]) * unit)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weights = _dropped(weights, draw, first + di, start + dj, K[3], seed, threshold, 1.0)
        values = _load_rows(v, b, g, start, K, TILE, E, result.shape[1], AT_EDGE)
        result = _dot(weights, values, result * decay[:, None], PRECISION)
    return top, total, result


@triton.jit(do_not_specialize=["seed", "threshold"])
def forward(q, k, v, bias, keep, ranges, out, stats, empty_row_log_sum,
            sizes, query_spans, key_spans, reach, scale, softcap, fill, floor, seed, threshold, gain,
            BLOCK: tl.constexpr, TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
            PADDED_D: tl.constexpr, PADDED_E: tl.constexpr, PRECISION: tl.constexpr,
            BASE_2: tl.constexpr, INDEX: tl.constexpr):
    H, G, M, N = sizes
    if seed is not None:
        seed = tl.load(seed) if seed.dtype.is_ptr() else seed
    b, h, block = _position(H, M, BLOCK, True)
    Q, K = side_of(query_spans, b, M), side_of(key_spans, b, N)
    g, first, draw = h // (H // G), block * BLOCK, ((b * H + h) * M * N).to(INDEX)
    i = first + tl.arange(0, BLOCK)
    exists, row_stats = within(i, Q), pointers_to(stats, b, h, first + Q[2], 0, tl.arange(0, BLOCK), 0)
    queries = _load_rows(q, b, h, first, Q, BLOCK, D, PADDED_D, True)
    top, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, PADDED_E), tl.float32)
    begin, gap, gap_end, end = range_of(ranges, b, h, block, Q, K, reach, False, BLOCK, TILE)
    top, total, result = _forward_tiles(
        top, total, result, queries, k, v, bias, keep, b, h, g, first, draw, gap, 0, 0, gap_end,
        Q, K, reach, scale, softcap, fill, seed, threshold, TILE, D, E, PRECISION, BASE_2, False)
    for _ in range(1 if floor is None else 2):  # the edges, and then for drowned rows all that is left
        top, total, result = _forward_tiles(
            top, total, result, queries, k, v, bias, keep, b, h, g, first, draw, begin, gap, gap_end, end,
            Q, K, reach, scale, softcap, fill, seed, threshold, TILE, D, E, PRECISION, BASE_2, True)
        if floor is not None:
            drowned = tl.max((exists & (top <= floor)).to(tl.int32)) > 0
            gap, gap_end = begin, end
            begin, end = tl.where(drowned, 0, begin), tl.where(drowned, tl.cdiv(N, TILE), end)
    empty = total == 0
    total = tl.where(empty, empty_row_log_sum, total)
    # Dropout's gain comes last, so that the largest weight is 1, which 16 bits hold exactly.
    _store_rows(out, b, h, first, Q, E, result * ((1.0 if seed is None else gain) / total)[:, None])
    tl.store(row_stats, tl.where(empty, 0.0, top / LOG2E if BASE_2 else top), exists)
    tl.store(row_stats + stats[4], tl.log(total), exists)


@triton.jit
def _query_tiles(result, queries, grads, shift, log2_sum, delta, k, v, bias, keep, dbias, b, h, g, first, draw,
                 begin, gap, gap_end, end, Q, K, reach, scale, softcap, fill, seed, threshold, gain,
                 TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr, PRECISION: tl.constexpr,
                 BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    di, dj = tl.arange(0, queries.shape[0])[:, None], tl.arange(0, TILE)[None, :]
    for tile in range(begin, end - (gap_end - gap)):
        start = (tl.where(tile < gap, tile, tile + gap_end - gap) if AT_EDGE else tile) * TILE
        keys = _load_rows(k, b, g, start, K, TILE, D, queries.shape[1], AT_EDGE)
        values = _load_rows(v, b, g, start, K, TILE, E, grads.shape[1], AT_EDGE)
        products = _dot(queries, tl.trans(keys), None, PRECISION)
        scores, seen, slope = _scores(products, bias, keep, b, h, first, start, di, dj, Q, K, reach, scale, softcap,
                                      fill, BASE_2, AT_EDGE)
        weights = _weights(scores, shift[:, None], log2_sum[:, None], BASE_2)
        dweights = _dot(grads, tl.trans(values), None, PRECISION)
        dweights = _dropped(dweights, draw, first + di, start + dj, K[3], seed, threshold, gain)
        dscores = weights * (dweights - delta[:, None])
        if AT_EDGE:
            dscores = _hidden(dscores, seen, 0.0)
        if dbias is not None:
            targets = pointers_to(dbias, b, h, first, start, di, dj)
            tl.atomic_add(targets, dscores, within(first + di, Q) & within(start + dj, K), sem="relaxed")
        result = _dot(dscores * slope, keys, result, PRECISION)
    return result


@triton.jit(do_not_specialize=["seed", "threshold"])
def backward_queries(q, k, v, bias, keep, ranges, grad, notes, drowned_blocks, stats, out, dq, dbias,
                     sizes, query_spans, key_spans, reach, scale, softcap, fill, floor, seed, threshold, gain,
                     BLOCK: tl.constexpr, TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
                     PADDED_D: tl.constexpr, PADDED_E: tl.constexpr, PRECISION: tl.constexpr,
                     BASE_2: tl.constexpr, INDEX: tl.constexpr):
    """Writes dq and dbias, and for `backward_keys` the `drowned_blocks` and three rows of `notes` on each head."""
    H, G, M, N = sizes
    if seed is not None:
        seed = tl.load(seed) if seed.dtype.is_ptr() else seed
    b, h, block = _position(H, M, BLOCK, True)
    Q, K = side_of(query_spans, b, M), side_of(key_spans, b, N)
    g, first, draw = h // (H // G), block * BLOCK, ((b * H + h) * M * N).to(INDEX)
    i = first + tl.arange(0, BLOCK)
    exists, row_stats = within(i, Q), pointers_to(stats, b, h, first + Q[2], 0, tl.arange(0, BLOCK), 0)
    queries = _load_rows(q, b, h, first, Q, BLOCK, D, PADDED_D, True)
    grads = _load_rows(grad, b, h, first, Q, BLOCK, E, PADDED_E, True)
    delta = tl.sum(grads.to(tl.float32) * _load_rows(out, b, h, first, Q, BLOCK, E, PADDED_E, True).to(tl.float32), 1)
    shift, log_sum = tl.load(row_stats, exists, 0), tl.load(row_stats + stats[4], exists, float("inf"))
    log2_sum, note = (shift + log_sum if BASE_2 else log_sum) * LOG2E, notes + (b * H + h) * 3 * M + i
    tl.store(note, delta, exists)
    tl.store(note + M, log2_sum, exists)
    tl.store(note + 2 * M, shift, exists)
    afloat = shift + log_sum > (float("-inf") if floor is None else floor)  # nor is a NaN row
    drowned = 1 - tl.min(afloat.to(tl.int32))
    tl.store(drowned_blocks + (b * H + h) * tl.cdiv(M, BLOCK) + block, drowned)
    result = tl.zeros((BLOCK, PADDED_D), tl.float32)
    begin, gap, gap_end, end = range_of(ranges, b, h, block, Q, K, reach, False, BLOCK, TILE)
    if bias is not None:  # a filled score has no gradient, but one with a faint bias has
        begin, end = tl.where(drowned > 0, 0, begin), tl.where(drowned > 0, tl.cdiv(N, TILE), end)
    result = _query_tiles(
        result, queries, grads, shift, log2_sum, delta, k, v, bias, keep, dbias, b, h, g, first, draw,
        gap, 0, 0, gap_end,
        Q, K, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, False)
    result = _query_tiles(
        result, queries, grads, shift, log2_sum, delta, k, v, bias, keep, dbias, b, h, g, first, draw,
        begin, gap, gap_end, end,
        Q, K, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, True)
    _store_rows(dq, b, h, first, Q, D, result * scale)


@triton.jit
def _key_tiles(dkeys, dvalues, keys, values, q, grad, notes, bias, keep, b, h, first, draw,
               begin, gap, gap_end, end, Q, K, reach, scale, softcap, fill, seed, threshold, gain,
               TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr, PRECISION: tl.constexpr,
               BASE_2: tl.constexpr, AT_EDGE: tl.constexpr):
    """Its tiles of scores are transposed: keys down, queries across."""
    di, dj = tl.arange(0, TILE), tl.arange(0, keys.shape[0])[:, None]
    for tile in range(begin, end - (gap_end - gap)):
        start = (tl.where(tile < gap, tile, tile + gap_end - gap) if AT_EDGE else tile) * TILE
        queries = _load_rows(q, b, h, start, Q, TILE, D, keys.shape[1], AT_EDGE)
        grads = _load_rows(grad, b, h, start, Q, TILE, E, values.shape[1], AT_EDGE)
        note, exists = notes + start + di, within(start + di, Q)
        delta, log2_sum = tl.load(note, exists, 0), tl.load(note + Q[3], exists, 0)
        shift = tl.load(note + 2 * Q[3], exists, 0)
        products = _dot(keys, tl.trans(queries), None, PRECISION)
        scores, seen, slope = _scores(products, bias, keep, b, h, start, first, di[None, :], dj, Q, K, reach, scale,
                                      softcap, fill, BASE_2, AT_EDGE)
        weights = _weights(scores, shift[None, :], log2_sum[None, :], BASE_2)
        dropped = _dropped(weights, draw, start + di[None, :], first + dj, K[3], seed, threshold, gain)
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
def backward_keys(q, k, v, bias, keep, ranges, grad, notes, drowned_blocks, dk, dv,
                  sizes, query_spans, key_spans, reach, scale, softcap, fill, floor, seed, threshold, gain,
                  BLOCK: tl.constexpr, TILE: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
                  PADDED_D: tl.constexpr, PADDED_E: tl.constexpr, PRECISION: tl.constexpr,
                  BASE_2: tl.constexpr, INDEX: tl.constexpr):
    """Writes dk and dv, summed over the heads of a group."""
    H, G, M, N = sizes
    if seed is not None:
        seed = tl.load(seed) if seed.dtype.is_ptr() else seed
    b, g, block = _position(G, N, BLOCK, False)
    Q, K = side_of(query_spans, b, M), side_of(key_spans, b, N)
    first, query_blocks = block * BLOCK, tl.cdiv(M, BLOCK)
    keys = _load_rows(k, b, g, first, K, BLOCK, D, PADDED_D, True)
    values = _load_rows(v, b, g, first, K, BLOCK, E, PADDED_E, True)
    dkeys, dvalues = tl.zeros((BLOCK, PADDED_D), tl.float32), tl.zeros((BLOCK, PADDED_E), tl.float32)
    drowned = _any(drowned_blocks + (b * G + g) * (H // G) * query_blocks, H // G * query_blocks)
    for member in range(H // G):
        h = g * (H // G) + member
        own_notes, draw = notes + (b * H + h) * 3 * M, ((b * H + h) * M * N).to(INDEX)
        begin, gap, gap_end, end = range_of(ranges, b, h, block, K, Q, reach, True, BLOCK, TILE)
        dkeys, dvalues = _key_tiles(
            dkeys, dvalues, keys, values, q, grad, own_notes, bias, keep, b, h, first, draw, gap, 0, 0, gap_end,
            Q, K, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, False)
        dkeys, dvalues = _key_tiles(
            dkeys, dvalues, keys, values, q, grad, own_notes, bias, keep, b, h, first, draw,
            tl.where(drowned, 0, begin), gap, gap_end, tl.where(drowned, tl.cdiv(M, TILE), end),
            Q, K, reach, scale, softcap, fill, seed, threshold, gain, TILE, D, E, PRECISION, BASE_2, True)
    _store_rows(dk, b, g, first, K, D, dkeys * scale)
    _store_rows(dv, b, g, first, K, E, dvalues)
