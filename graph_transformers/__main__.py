"""Apply rule files to an ONNX model."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graph_transformers.functions import attach_functions
from graph_transformers.inference import OPSET
from graph_transformers.patterns import Rule
from graph_transformers.rewriter import apply_rules
from graph_transformers.rule_files import builtin_names, builtin_rules, load_rules

_LARGEST_FILE = 2**31 - 2**26  # protobuf stops at 2 GiB; larger weights go into a file beside the model


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="graph-transformers", description=__doc__)
    parser.add_argument("model", type=Path, help="the .onnx file to read")
    parser.add_argument(
        "-r",
        "--rules",
        action="extend",
        nargs="+",
        required=True,
        help=f"rule files, folders of them, or built-in sets ({', '.join(builtin_names())}); applied one after another",
    )
    parser.add_argument("-o", "--output", type=Path, help="where to write the result; without it, only report")
    parser.add_argument("--explain", action="store_true", help="also list the near misses")
    options = parser.parse_args(arguments)
    try:
        stages = [_rules_named(name) for name in options.rules]
        model = _load(options.model)
        before = len(model.graph)
        for rules in stages:
            outcome = apply_rules(model, rules)
            for name, count in Counter(outcome.fired).items():
                print(f"{name}: fired {count} time{'s' * (count != 1)}")
            for miss in outcome.near_misses if options.explain else ():
                print(miss)
        print(f"{before} nodes before, {len(model.graph)} after")
        for name in attach_functions(model):
            print(f"warning: ortmodule.{name} has no definition, so other runtimes cannot run it", file=sys.stderr)
        if options.output:
            _save(model, options.output)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _rules_named(name: str) -> list[Rule]:
    return builtin_rules(name) if name in builtin_names() else load_rules(name)


def _load(path: Path) -> ir.Model:
    """The model in our opset, with every type that ONNX can infer. External weights stay on disk."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.HasField("graph"):
            raise DecodeError("it has no graph")
        opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), OPSET)
        if opset < OPSET:
            print(f"converting from opset {opset} to {OPSET}")
            proto = onnx.version_converter.convert_version(onnx.inliner.inline_local_functions(proto), OPSET)
        if proto.ir_version < 4:  # these had to list every initializer as an input
            weights = {tensor.name for tensor in proto.graph.initializer}
            inputs = [value for value in proto.graph.input if value.name not in weights]
            del proto.graph.input[:]
            proto.graph.input.extend(inputs)
        proto.ir_version = max(proto.ir_version, 10)
        model = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto, data_prop=True))
    except (DecodeError, RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{path}: not an ONNX model that can be read in opset {OPSET}: {error}") from None
    ir.external_data.set_base_dir(model.graph, path.resolve().parent)
    return model


def _save(model: ir.Model, path: Path) -> None:
    weights = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if weights > _LARGEST_FILE:
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path, format="protobuf")


if __name__ == "__main__":
    sys.exit(main())
