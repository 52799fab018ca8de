"""Time to apply rules against the size of the graph: python benchmarks/rule_scaling.py [NODES ...]"""

import sys
import time

import onnx_ir as ir

from graph_transformers import apply_rules
from graph_transformers.rule_files import parse_rules

RULES = """
[attention]
inputs = { q = "T[B, H, M, D]", "k, v" = "T[B, H, N, D]", bias = "T", scale = "scalar" }
match.scores = "Mul(MatMul(q, Transpose(k, perm=[0, 1, 3, 2])), scale)"
match.out = "MatMul(Softmax(maybe(Add(scores, bias)), axis=-1), v)"
replace.out = "ortmodule.Attention(q, k, v, bias, scale=scale)"

[double_negation]
inputs.x = "any"
match.y = "Neg(Neg(x))"
replace.y = "x"

[siblings]
inputs = { x = "T", "v, w" = "T[K, N]" }
match = { a = "MatMul(x, v)", b = "MatMul(x, w)" }
replace."a, b" = "Split(MatMul(x, Concat(v, w, axis=1)), [N, N], axis=-1)"
"""


def layers(count: int) -> ir.Graph:
    """Ten nodes a layer, all rewritten. The mask, the weights and the scale are shared by every layer."""
    heads, square = ["batch", 4, "length", 8], ["batch", 4, "length", "length"]
    inputs = [ir.val(name, ir.DataType.FLOAT, dims) for name, dims in zip("xmvw", (heads, square, [8, 8], [8, 8]))]
    scale = ir.val("scale", ir.DataType.FLOAT, [], const_value=ir.tensor(0.35))
    graph = ir.Graph(inputs, [], nodes=[], initializers=[scale])

    def add(op_type, operands, dims, **attributes):
        return ir.node(op_type, operands, attributes, outputs=[ir.val(None, x.dtype, dims)], graph=graph).outputs[0]

    x, mask, v, w = inputs
    for _ in range(count):
        q, k = add("MatMul", [x, v], heads), add("MatMul", [x, w], heads)
        scores = add("MatMul", [q, add("Transpose", [k], ["batch", 4, 8, "length"], perm=[0, 1, 3, 2])], square)
        weights = add("Softmax", [add("Add", [mask, add("Mul", [scores, scale], square)], square)], square)
        x = add("Neg", [add("Neg", [add("MatMul", [weights, k], heads)], heads)], heads)
    graph.outputs.append(add("Relu", [x], heads))
    return graph


if __name__ == "__main__":
    for nodes in map(int, sys.argv[1:] or (5_000, 50_000)):
        graph, rules = layers(nodes // 10), parse_rules(RULES)
        start = time.process_time()
        fired = apply_rules(graph, rules).fired
        seconds = time.process_time() - start
        print(f"{nodes:>7} nodes  {len(fired):>6} rewrites  {seconds:6.2f} s  {seconds / nodes * 1e6:4.0f} µs a node")
