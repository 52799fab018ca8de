#!/usr/bin/env python3
"""A small Llama under each way of sharding, in eager and wrapped. Each rank is a process with one thread, on gloo.

    sharding.py compare [WAY ...] [--dense] [--rows N] [--steps N] [--cpu-clock]
    sharding.py plan    [--layers N]

compare  `*_mb` is the highest peak of resident memory on any rank, in a step after the warm-up, above what the
         process held before the model was built. Then eager and the wrapper take turns on the same batches. `speedup`
         is the median over the steps of eager time / wrapper time, for forward and backward on the slowest rank.
         `kept` is that over the speed-up of `whole`, the model without sharding, which runs first. Moving weights and
         gradients takes both the same time, whatever the batch, so `kept` grows with --rows.
plan     A Llama of 70 billion parameters on meta tensors, as one of 64 ranks of a fake process group: the seconds to
         capture and plan it, and its collectives beside eager's.

Batches are padded and half of their tokens have a label; with --dense, neither. The ZeRO ways need DeepSpeed. `mesh`
takes four processes, and runs only when it is named. Linux only.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from llama_plans import column_and_row_plan, loss_plan, sequence_plan
from measure import M_MMAP_THRESHOLD, resident, wrap
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import loss_parallel, parallelize_module
from transformers import LlamaForCausalLM

from ortmodule import explain

SMALL = dict(hidden_size=256, intermediate_size=768, num_attention_heads=4, num_key_value_heads=2, vocab_size=8192)
LARGE = dict(
    hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=8, vocab_size=128256
)
LENGTH, WARM_UP = 256, 2
M_TRIM_THRESHOLD = -1  # of malloc.h


def llama(sizes=SMALL, layers=4):
    torch.manual_seed(0)
    return LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False))


def line():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def by_layer(model, mesh):
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    return model


def on_two_dimensions(wrapped):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return wrapped(by_layer(parallelize_module(llama(), mesh["tensor"], sequence_plan()), mesh["data"]))


def by_transformers(wrapped):
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        llama().save_pretrained(folder[0])
        dist.barrier()
        config = hf.distributed.DistributedConfig(tp_size=dist.get_world_size(), tp_plan="auto")
        model = hf.AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=config).train()
        dist.barrier()
    return wrapped(model)


def by_deepspeed(stage):
    def build(wrapped):
        import deepspeed

        deepspeed.ops.__compatible_ops__.clear()  # so that it communicates by gloo, as the other ways do
        model, zero = wrapped(llama()), dict(stage=stage, reduce_bucket_size=10**6, allgather_bucket_size=10**6)
        config = dict(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
        return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), config=config)[0]

    return build


class FirstHalf(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = llama(layers=2).model
        self.body.norm = nn.Identity()

    def forward(self, ids, attention_mask, labels):
        return self.body(ids, attention_mask).last_hidden_state


class SecondHalf(nn.Module):
    def __init__(self):
        super().__init__()
        self.rest = llama(layers=2)
        self.rest.model.embed_tokens = None

    def forward(self, hidden, attention_mask, labels):
        output = self.rest(inputs_embeds=hidden, attention_mask=attention_mask, labels=labels)
        return output.loss, output.logits


class Pipeline(nn.Module):
    def __init__(self, wrapped):
        super().__init__()
        self.module = wrapped(SecondHalf() if dist.get_rank() else FirstHalf())
        stage = PipelineStage(self.module, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=lambda results, _: results[0])

    def forward_and_backward(self, input_ids, **others):
        first = [] if dist.get_rank() else [input_ids]
        self.schedule.step(*first, target=others["labels"], return_outputs=False, **others)


# Each builds a model from a function that wraps one.
WAYS = {
    "whole": lambda wrapped: wrapped(llama()),
    "ddp": lambda wrapped: nn.parallel.DistributedDataParallel(wrapped(llama())),
    "fsdp": lambda wrapped: wrapped(by_layer(llama(), line())),
    "tensor": lambda wrapped: wrapped(parallelize_module(llama(), line(), column_and_row_plan())),
    "loss": lambda wrapped: wrapped(parallelize_module(llama(), line(), loss_plan())),
    "sequence": lambda wrapped: wrapped(parallelize_module(llama(), line(), sequence_plan())),
    "tp_plan": by_transformers,
    "pipeline": Pipeline,
    "mesh": on_two_dimensions,
    **{f"zero{stage}": by_deepspeed(stage) for stage in (1, 2, 3)},
}


def batch(step, args):
    """All ranks get the same one, so that none waits for another's longer rows. A pipeline needs a fixed length."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(SMALL["vocab_size"], (args.rows, LENGTH), generator=generator)
    lengths = torch.randint(LENGTH // 4, LENGTH + 1, (args.rows, 1), generator=generator)
    if args.dense:
        return dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    mask, is_prompt = torch.arange(LENGTH) < lengths, torch.arange(LENGTH) < lengths // 2
    return dict(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(is_prompt | ~mask, -100))


def timed_step(net, inputs, clock=time.perf_counter):
    is_engine = hasattr(net, "zero_optimization")
    net.zero_grad()
    dist.barrier()
    start = clock()
    with loss_parallel():
        if isinstance(net, Pipeline):
            net.forward_and_backward(**inputs)
        else:
            loss = net(**inputs).loss
            net.backward(loss) if is_engine else loss.backward()
    seconds = clock() - start
    if is_engine:
        net.step()
    return on_worst_rank(seconds)


def on_worst_rank(figure):
    dist.all_reduce(most := torch.tensor(figure, dtype=torch.float64), dist.ReduceOp.MAX)
    return most.item()


def warmed_up(way, wrapper, args, steps=WARM_UP):
    net = WAYS[way](lambda model: wrap(wrapper, model))
    for step in range(steps):
        timed_step(net, batch(step, args))
    return net


def with_peak(way, wrapper, args):
    """Meanwhile, malloc gives each freed tensor back to the system."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 65536)
    before = resident("RssAnon")
    (net := warmed_up(way, wrapper, args)).zero_grad()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    timed_step(net, batch(WARM_UP, args))
    peak = on_worst_rank(resident("VmHWM") - resident("RssFile") - before)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # where both end up when malloc is left alone
    libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)
    return net, {f"{wrapper}_mb": round(peak / 2**20)}


def eager_peak(way, args):
    return with_peak(way, "eager", args)[1]


def peak_and_speed(way, args):
    ours, row = with_peak(way, "ortmodule", args)
    timed_step(ours, batch(0, args))
    nets, times = {"eager": warmed_up(way, "eager", args, steps=1), "ortmodule": ours}, {"eager": [], "ortmodule": []}
    clock = time.process_time if args.cpu_clock else time.perf_counter
    for step in range(args.steps):
        for name in list(nets)[:: -1 if step % 2 else 1]:
            times[name].append(timed_step(nets[name], batch(step, args), clock))
    speedup = statistics.median(a / b for a, b in zip(times["eager"], times["ortmodule"]))
    row |= {f"{name}_ms": round(1e3 * statistics.median(own)) for name, own in times.items()}
    share = explain(ours.module if isinstance(ours, Pipeline) else ours).share
    return row | {"speedup": round(speedup, 2), "share": round(share, 2)}


def as_rank(rank, ranks, folder, measure, way, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.dup2(2, 1)  # libraries print
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    Path(folder, str(rank)).write_text(json.dumps(measure(way, args)))
    dist.destroy_process_group()


def launch(measure, way, args):
    """In new processes. Forked, they need not import the libraries again."""
    ranks = 4 if way == "mesh" else 2
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(as_rank, (ranks, folder, measure, way, args), ranks, start_method="fork")
        return json.loads(Path(folder, "0").read_text())


def compare(ways, args):
    rows = {}
    for way in dict.fromkeys(["whole", *ways]):
        if way.startswith("zero"):
            os.environ["DS_ACCELERATOR"] = "cpu"
            importlib.import_module("deepspeed")
        rows[way] = row = {"way": way} | launch(eager_peak, way, args) | launch(peak_and_speed, way, args)
        print(json.dumps(row | {"kept": round(row["speedup"] / rows["whole"]["speedup"], 2)}), flush=True)


def plan(layers):
    """Eight ranks share each layer, and there are eight such groups."""
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    mesh = dist.init_device_mesh("cpu", (8, 8), mesh_dim_names=("data", "tensor"))
    with torch.device("meta"):
        model, ids = llama(LARGE, layers), torch.zeros(2, 4096, dtype=torch.long)
        mask = torch.ones(1, 1, 4096, 4096, dtype=torch.bool)  # or the model would look at the values of its positions
    parallelize_module(model, mesh["tensor"], sequence_plan(), src_data_rank=None)

    def step(net, watch):
        with watch:
            net(input_ids=ids, attention_mask=mask).logits.to_local().sum().backward()
        net.zero_grad()

    start = time.perf_counter()
    step(net := wrap("ortmodule", model), contextlib.nullcontext())
    seconds, (ours,) = time.perf_counter() - start, explain(net).collectives
    step(model, eager := CommDebugMode())
    row = {"parameters": sum(x.numel() for x in model.parameters()), "seconds": round(seconds, 1)}
    row |= {"resident_mb": resident("VmHWM") >> 20, "collectives": sum(map(len, ours.values()))}
    dist.destroy_process_group()
    return row | {"eager_collectives": eager.get_total_counts()}


def main():
    has_deepspeed = importlib.util.find_spec("deepspeed") is not None
    usual = [way for way in WAYS if way != "mesh" and (has_deepspeed or not way.startswith("zero"))]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["compare", "plan"])
    parser.add_argument("ways", nargs="*", default=usual, metavar="WAY", help=", ".join(WAYS))
    parser.add_argument("--dense", action="store_true", help="batches with no padding and no ignored label")
    parser.add_argument("--rows", type=int, default=8, help=f"of {LENGTH} tokens, for each rank")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cpu-clock", action="store_true", help="for a busy machine; waiting is then not counted")
    parser.add_argument("--layers", type=int, default=80)
    args = parser.parse_args()
    if unknown := set(args.ways) - set(WAYS):
        parser.error(f"there is no way named {unknown.pop()}")
    if args.what == "compare":
        compare(args.ways, args)
    else:
        print(json.dumps(row := plan(args.layers)))
        sys.exit("more collectives than eager" if row["collectives"] > row["eager_collectives"] else 0)


if __name__ == "__main__":
    main()
