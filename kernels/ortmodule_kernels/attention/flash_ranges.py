"""Which tiles a program of `flash_kernels.py` visits. Importing this file imports triton.

A view is (pointer, four strides). A "side" is the queries or the keys of one sequence, as (begin, end, shift, length):
of `length` positions those from `begin` to `end` are stored, each `shift` rows further on in its tensor.

A block's "range" is four tile numbers, `begin <= open_begin <= open_end <= end`. Tiles outside it are hidden, and are
skipped. Those in its middle are "open": every score is seen, so they run without masks or bounds.
"""

# mypy: allow-untyped-defs
# fmt: off

import triton
import triton.language as tl

FAINT_BIAS = tl.constexpr(-1e30)
SCAN = tl.constexpr(128)


@triton.jit
def pointers_to(view, b, h, first_row, first_column, rows, columns):
    """Only the scalar part changes from tile to tile."""
    corner = tl.cast(first_row, tl.int64) * view[3] + tl.cast(first_column, tl.int64) * view[4]
    return view[0] + (b * view[1] + h * view[2] + corner) + (rows * view[3] + columns * view[4])


@triton.jit
def side_of(spans, b, length):
    begin, shift = tl.zeros((), tl.int32), tl.zeros((), tl.int64)
    end = begin + length
    if spans is not None:
        begin = tl.load(spans + 3 * b + 1).to(tl.int32)
        end, shift = begin + tl.load(spans + 3 * b + 2).to(tl.int32), tl.load(spans + 3 * b) - begin
    return begin, end, shift, length


@triton.jit
def within(positions, side):
    return (positions >= side[0]) & (positions < side[1])


@triton.jit
def _entries(mask, b, h, first, start, rows, columns, inside, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        pointers = pointers_to(mask, b, h, start, first, columns, rows)
    else:
        pointers = pointers_to(mask, b, h, first, start, rows, columns)
    return tl.load(pointers, inside, 0)


@triton.jit
def _scan(keep, bias, b, h, first, own_length, length, result, BLOCK: tl.constexpr, OWNS_KEYS: tl.constexpr):
    """Writes the range of the block from `first` on, in positions and not yet in tiles."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, SCAN)
    begin, open_begin = tl.zeros((SCAN,), tl.int32) + length, tl.zeros((SCAN,), tl.int32) + length
    end, open_end, opened = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32)
    for start in range(0, length, SCAN):
        at = start + columns
        inside = (first + rows < own_length) & (at[None, :] < length)
        seen = inside
        if keep is not None:
            seen = _entries(keep, b, h, first, start, rows, columns[None, :], inside, OWNS_KEYS) != 0
        viewers = tl.sum(seen.to(tl.int32), 0)
        by_any, by_all = viewers > 0, viewers == tl.minimum(own_length - first, BLOCK)
        if bias is not None:
            terms = _entries(bias, b, h, first, start, rows, columns[None, :], inside, OWNS_KEYS).to(tl.float32)
            by_any = tl.sum((seen & (terms <= FAINT_BIAS)).to(tl.int32), 0) < viewers
        begin, end = tl.where(by_any, tl.minimum(begin, at), begin), tl.where(by_any, at + 1, end)
        open_begin = tl.where(by_all, tl.minimum(open_begin, at), open_begin)
        open_end, opened = tl.where(by_all, at + 1, open_end), opened + by_all.to(tl.int32)
    low, high = tl.min(open_begin), tl.max(open_end)
    tl.store(result, tl.min(begin))
    tl.store(result + 1, low)
    tl.store(result + 2, tl.where(tl.sum(opened) == high - low, high, 0))  # with a hole in it, nothing is open
    tl.store(result + 3, tl.max(end))


@triton.jit
def find_ranges(keep, bias, of_queries, of_keys, heads, M, N, BLOCK: tl.constexpr):
    query_blocks, key_blocks = tl.cdiv(M, BLOCK), 0 if of_keys is None else tl.cdiv(N, BLOCK)
    head, block = (tl.program_id(0) // (query_blocks + key_blocks)).to(tl.int64), tl.program_id(0)
    b, h, block = head // heads, head % heads, block % (query_blocks + key_blocks)
    if block < query_blocks:
        _scan(keep, bias, b, h, block * BLOCK, M, N, of_queries + (head * query_blocks + block) * 4, BLOCK, False)
    elif of_keys is not None:
        _scan(keep, bias, b, h, (block - query_blocks) * BLOCK, N, M,
              of_keys + (head * key_blocks + block - query_blocks) * 4, BLOCK, True)


@triton.jit
def range_of(ranges, b, h, block, own, other, reach, OWNS_KEYS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Of a block of the side `own`, along the `other`."""
    first = block * BLOCK
    begin, end = other[0], tl.where((first < own[1]) & (first + BLOCK > own[0]), other[1], 0)
    open_begin, open_end = begin, end
    if ranges is not None:
        found = ranges[0] + b * ranges[1] + h * ranges[2] + block * 4
        begin, open_begin = tl.maximum(begin, tl.load(found)), tl.maximum(begin, tl.load(found + 1))
        open_end, end = tl.minimum(end, tl.load(found + 2)), tl.minimum(end, tl.load(found + 3))
    if reach is not None:
        earliest, latest = first - reach[1 if OWNS_KEYS else 0], first + reach[0 if OWNS_KEYS else 1]
        begin, open_begin = tl.maximum(begin, earliest), tl.maximum(open_begin, earliest + BLOCK - 1)
        open_end, end = tl.minimum(open_end, latest + 1), tl.minimum(end, latest + BLOCK)
    end = tl.cdiv(end, TILE)
    begin = tl.minimum(begin // TILE, end)
    open_begin = tl.minimum(tl.maximum(tl.cdiv(open_begin, TILE), begin), end)
    return begin, open_begin, tl.minimum(tl.maximum(open_end // TILE, open_begin), end), end
