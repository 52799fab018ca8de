"""Runs ONNX's own node test cases through `from_onnx`, and writes the table of operators.

python scripts/conformance.py [--only REGEX] [--eager] [--table docs/reference/operators.md]
"""

import argparse
import collections
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.backend.test.loader import load_model_tests

import ortmodule
from ortmodule.interchange.definitions.reductions import GUARDED_SOFTMAX
from ortmodule.interchange.definitions.table import DEFINITIONS

_P = onnx.TensorProto
DTYPES = {_P.BOOL, _P.UINT8, _P.INT8, _P.INT16, _P.INT32, _P.INT64, _P.FLOAT16, _P.FLOAT, _P.DOUBLE}
VERDICTS = ("right", "rounding", "refused", "wrong")
RANDOM = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)")


def load_cases():
    """The cases that are not random, and whose inputs and outputs are of the common dtypes."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
        if not cases or cases[0].model is None:  # older packages hold files here, and generate the same cases below
            from onnx.backend.test.case.node import collect_testcases

            cases = collect_testcases(None)
    return [
        case
        for case in cases
        if not RANDOM.search(case.name)
        and all(_element_type(end.type) in DTYPES for end in [*case.model.graph.input, *case.model.graph.output])
    ]


def _element_type(of):
    kind = of.WhichOneof("value")
    return of.tensor_type.elem_type if kind == "tensor_type" else _element_type(getattr(of, kind).elem_type)


def _to_torch(x):
    if isinstance(x, onnx.TensorProto):
        x = onnx.numpy_helper.to_array(x)
    return x if x is None else list(map(_to_torch, x)) if isinstance(x, list) else torch.from_numpy(np.array(x))


def run_case(case, folder, eager=False):
    """("right" | "rounding" | "refused" | "wrong", why). An error after the load counts as wrong."""
    path = Path(folder, "model.onnx")
    onnx.save(case.model, path)
    try:
        model = ortmodule.from_onnx(path, fallback_policy="FALLBACK_DISABLE", log_level="ERROR")
    except (NotImplementedError, ValueError) as error:
        return "refused", str(error).replace(str(path), "")
    verdict = "right"
    try:
        for inputs, outputs in case.data_sets:
            with torch.no_grad():
                actual = (model.module if eager else model)(*_to_torch(list(inputs)))
            actual = list(actual) if isinstance(actual, tuple) else [actual]
            expected = _to_torch(list(outputs))
            try:
                torch.testing.assert_close(actual, expected, rtol=case.rtol, atol=case.atol, equal_nan=True)
            except AssertionError:
                if not all(map(_within_one_rounding, actual, expected)):
                    raise
                verdict = "rounding"
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return verdict, ""


def _within_one_rounding(actual, expected):
    """No element is off by more than the last bit of the largest."""
    if not expected.is_floating_point() or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return torch.equal(actual, expected) and actual.dtype == expected.dtype
    return (actual - expected).abs().max() <= torch.finfo(expected.dtype).eps * expected.abs().max()


def operator_of(case):
    """What a case tests. An expanded one tests ONNX's definition of an operator in simpler ones."""
    nodes = [node for node in case.model.graph.node if node.op_type != "Constant"] or case.model.graph.node
    if "expanded" in case.name or len(nodes) > 1:
        return "(graphs of several operators)"
    return f"{nodes[0].domain}::{nodes[0].op_type}".removeprefix("::")


PAGE = """\
# Operators that `from_onnx` reads

`make operators` writes this page from the node test cases of onnx {version}. It takes each case that is not random
and whose inputs and outputs are bool, uint8, int8 to int64 or float16 to float64, and runs it through the executor with
fallback off, at the case's own tolerances.

Of {count:,} cases, **{right:,} ({share:.1%}) are right**, {refused} are refused at load and {wrong} are wrong.
The other {rounding} miss their tolerance by rounding: no element is off by more than the last bit of the largest.

Right in every case: {perfect}.

Also read, with no case of their own: {untested}.

| Operator | Right | Rounding | Refused | Wrong |
|---|---|---|---|---|
{rows}
"""


def table(counts):
    total = sum(counts.values(), collections.Counter())
    perfect = {name for name, verdicts in counts.items() if verdicts["right"] == verdicts.total()}
    rows = [[name, *(str(counts[name][each] or "") for each in VERDICTS)] for name in sorted(counts.keys() - perfect)]
    return PAGE.format(
        version=onnx.__version__,
        count=total.total(),
        share=total["right"] / total.total(),
        perfect=", ".join(f"`{name}`" for name in sorted(perfect)),
        untested=", ".join(f"`{name}`" for name in sorted(DEFINITIONS.keys() - {*counts, GUARDED_SOFTMAX})),
        rows="\n".join(f"| {' | '.join(row)} |" for row in rows),
        **{verdict: total[verdict] for verdict in VERDICTS},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names match")
    parser.add_argument("--eager", action="store_true", help="check the definitions alone, without the executor")
    parser.add_argument("--table", type=Path, help="where to write the table")
    options = parser.parse_args()
    counts = collections.defaultdict(collections.Counter)
    with tempfile.TemporaryDirectory() as folder:
        for case in load_cases():
            if re.search(options.only, case.name):
                verdict, why = run_case(case, folder, options.eager)
                counts[operator_of(case)][verdict] += 1
                if verdict != "right":
                    print(verdict, case.name, " ".join(why.split())[:200], flush=True)
    total = sum(counts.values(), collections.Counter())
    print(dict(total))
    if options.table:
        options.table.write_text(table(counts))
    return bool(total["wrong"])


if __name__ == "__main__":
    sys.exit(main())
