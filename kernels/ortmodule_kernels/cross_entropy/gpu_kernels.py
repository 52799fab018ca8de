"""The loss and its gradient in Triton, each in one read of a block of logits. Importing this file imports triton.

`z` is (pointer, two strides), for `width` classes from `first` on. If it is GIVEN it holds the finished logits of
every row. Otherwise it holds the bare products, of the chosen `rows` only.
"""

# mypy: allow-untyped-defs
# fmt: off

import triton
import triton.language as tl

from ..generated.triton_library import tanh

LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _label(row, rows, labels, weights, classes, ignored):
    """The row's place among all rows, its label, whether that counts, and its weight."""
    place = row if rows is None else tl.load(rows + row)
    label = tl.load(labels + place)
    counts, is_known = label != ignored, (label >= 0) & (label < classes)
    tl.device_assert(is_known | (label == ignored), "a label is out of bounds")
    weight = counts.to(tl.float32) if weights is None else tl.load(weights + label, counts & is_known, 0).to(tl.float32)
    return place, label, counts, weight


@triton.jit
def _logits(z, row, columns, first, width, bias, scale, cap, GIVEN: tl.constexpr):
    logits = tl.load(z[0] + row * z[1] + columns.to(tl.int64) * z[2], columns < width, 0).to(tl.float32)
    if not GIVEN:
        if bias is not None:
            logits += tl.load(bias + first + columns, columns < width, 0).to(tl.float32)
        logits *= scale
        if cap is not None:
            logits = tanh(logits) * cap
    return logits


@triton.jit
def _class_weights(weights, columns, first, width):
    inside = columns < width
    return inside.to(tl.float32) if weights is None else tl.load(weights + first + columns, inside, 0).to(tl.float32)


@triton.jit
def loss_statistics(z, first, width, statistics, sums, losses,
                    rows, bias, labels, weights, all_weights, classes, ignored, smoothing, scale, cap,
                    GIVEN: tl.constexpr, COLUMNS: tl.constexpr):
    """One program for each row. `statistics` and `sums` run on from block to block, so the last leaves the losses."""
    row = tl.program_id(0).to(tl.int64)
    place, label, counts, weight = _label(row, rows, labels, weights, classes, ignored)
    peak, total = tl.load(statistics + 2 * row, first > 0, LOWEST), tl.load(statistics + 2 * row + 1, first > 0, 0)
    picked, weighted = tl.load(sums + 2 * row, first > 0, 0), tl.load(sums + 2 * row + 1, first > 0, 0)
    z_row = place if GIVEN else row
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        logits = _logits(z, z_row, columns, first, width, bias, scale, cap, GIVEN)
        if smoothing is not None:
            weighted += tl.sum(logits * _class_weights(weights, columns, first, width))
        logits = tl.where(columns < width, logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits))
        peak, total = new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak))
    if (label >= first) & (label < first + width):
        picked = tl.sum(_logits(z, z_row, label - first + tl.arange(0, 1), first, width, bias, scale, cap, GIVEN))
    loss = (peak - picked + tl.log(total)) * weight
    if smoothing is not None:
        everything = classes if all_weights is None else tl.load(all_weights)
        loss = loss * (1 - smoothing) + ((peak + tl.log(total)) * everything - weighted) * (smoothing / classes)
    tl.debug_barrier()  # every thread has read what one of them now overwrites
    tl.store(statistics + 2 * row, peak)
    tl.store(statistics + 2 * row + 1, total)
    tl.store(sums + 2 * row, picked)
    tl.store(sums + 2 * row + 1, weighted)
    tl.store(losses + place, tl.where(counts, loss, 0.0))


@triton.jit
def loss_gradient(z, first, width, statistics, shares, dz, dz_stride,
                  rows, bias, labels, weights, all_weights, classes, ignored, smoothing, scale, cap,
                  GIVEN: tl.constexpr, COLUMNS: tl.constexpr, BY_ROW: tl.constexpr, THROUGH_CAP: tl.constexpr):
    """One program for COLUMNS classes of a row. `dz` may be `z`. THROUGH_CAP asks for the gradient of the product."""
    parts = tl.cdiv(width, COLUMNS)
    row, columns = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    place, label, counts, weight = _label(row, rows, labels, weights, classes, ignored)
    share = tl.where(counts, tl.load(shares + place if BY_ROW else shares).to(tl.float32), 0.0)
    for_label = share * weight
    for_softmax = for_label
    if smoothing is not None:
        for_label, for_all = for_label * (1 - smoothing), share * (smoothing / classes)
        for_softmax = for_label + for_all * (classes if all_weights is None else tl.load(all_weights))
    logits = _logits(z, place if GIVEN else row, columns, first, width, bias, scale, cap, GIVEN)
    result = tl.exp(logits - tl.load(statistics + 2 * row)) * (for_softmax / tl.load(statistics + 2 * row + 1))
    result -= tl.where(first + columns == label, for_label, 0.0)
    if smoothing is not None:
        result -= for_all * _class_weights(weights, columns, first, width)
    if THROUGH_CAP:
        result *= scale
        if cap is not None:
            result *= cap - logits * logits * (1 / cap)
    tl.store(dz + row * dz_stride + columns, result, columns < width)


@triton.jit(do_not_specialize=["count", "label_count"])
def loss_total(values, count, labels, label_count, weights, classes, ignored, result, COLUMNS: tl.constexpr):
    """One program: the sum of `values`, over the weight of the `labels` if there are any."""
    lanes, summed = tl.arange(0, COLUMNS), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, count, COLUMNS):
        summed += tl.load(values + start + lanes, start + lanes < count, 0).to(tl.float32)
    total = tl.sum(summed)
    if labels is not None:
        summed = tl.zeros((COLUMNS,), tl.float32)
        for start in range(0, label_count, COLUMNS):
            label = tl.load(labels + start + lanes, start + lanes < label_count, -1)
            counts = (label != ignored) & (label >= 0) & (label < classes)
            summed += counts.to(tl.float32) if weights is None else tl.load(weights + label, counts, 0).to(tl.float32)
        total = tl.div_rn(total, tl.sum(summed))
    tl.store(result, total)
