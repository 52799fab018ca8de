"""Time of the first step against the depth of a model: python benchmarks/compile_scaling.py [LAYERS ...]"""

import sys
import time

import torch
import transformers

from ortmodule import ORTModule, explain


def first_step(layers: int) -> tuple[float, int]:
    """Seconds, and nodes of the training graph. The model is narrow, so that the step itself takes no time."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    model = ORTModule(transformers.LlamaForCausalLM(config), fallback_policy="FALLBACK_DISABLE")
    tokens, start = torch.randint(256, (2, 16)), time.perf_counter()
    model(input_ids=tokens, labels=tokens).loss.backward()
    return time.perf_counter() - start, len(explain(model).graphs[0].graph.node)


if __name__ == "__main__":
    first_step(2)  # imports and kernels, which do not depend on the depth
    for layers in map(int, sys.argv[1:] or (12, 120)):
        seconds, nodes = first_step(layers)
        print(f"{layers:>4} layers  {nodes:>6} nodes  {seconds:6.1f} s  {seconds / layers:5.2f} s a layer")
