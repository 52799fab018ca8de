#!/usr/bin/env python3
"""A small Llama under each way of sharding, in eager and wrapped. Each rank is a process with one thread, on gloo.

    sharding.py speed  [WAY ...] [--dense] [--steps N] [--cpu-clock]
    sharding.py memory [WAY ...] [--dense]
    sharding.py plan   [--layers N]

speed   Eager and the wrapper take turns on the same batches. `speedup` is the median over the steps of eager time /
        wrapper time, for forward and backward on the slowest rank. `kept` is that over the speed-up of `whole`, the
        model without sharding, which runs first.
memory  The highest peak of resident memory on any rank, in a step after the warm-up, above what the process held
        before the model was built. Each wrapper has processes of its own, and batches with twice the rows.
plan    A Llama of 70 billion parameters on meta tensors, as one of 64 ranks of a fake process group: the seconds to
        capture and plan it, and its collectives beside eager's.

Batches are padded and half of their tokens have a label; with --dense, neither. The ZeRO ways need DeepSpeed, and run
when they are named. `mesh` takes four processes, and the others two.
"""

import argparse
import collections
import contextlib
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from llama_plans import column_and_row_plan, sequence_plan
from measure import M_MMAP_THRESHOLD, WARM_UP, resident, without_padding, wrap
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import loss_parallel, parallelize_module
from workloads import instruction_batch

SMALL = dict(hidden_size=512, intermediate_size=1536, num_attention_heads=8, num_key_value_heads=4, vocab_size=49152)
LARGE = dict(
    hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=8, vocab_size=128256
)


def llama(sizes=SMALL, layers=8):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False))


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
        model, zero = wrapped(llama()), dict(stage=stage, reduce_bucket_size=10**7, allgather_bucket_size=10**7)
        config = dict(train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True)
        return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), config=config)[0]

    return build


# Each builds a model from a function that wraps one.
WAYS = {
    "whole": lambda wrapped: wrapped(llama()),
    "ddp": lambda wrapped: torch.nn.parallel.DistributedDataParallel(wrapped(llama())),
    "fsdp": lambda wrapped: wrapped(by_layer(llama(), line())),
    "tensor": lambda wrapped: wrapped(parallelize_module(llama(), line(), column_and_row_plan())),
    "sequence": lambda wrapped: wrapped(parallelize_module(llama(), line(), sequence_plan())),
    "tp_plan": by_transformers,
    "mesh": on_two_dimensions,
}
ZERO = {f"zero{stage}": by_deepspeed(stage) for stage in (1, 2, 3)}


def batch(step, args, rows=1):
    """All ranks get the same one, so that none waits for another's longer rows. Its length is even."""
    inputs = without_padding(instruction_batch(step)) if args.dense else instruction_batch(step)
    return {name: torch.cat([x[:, : x.shape[1] // 2 * 2]] * rows) for name, x in inputs.items()}


def timed_step(net, inputs, clock=time.perf_counter):
    is_engine = hasattr(net, "zero_optimization")
    net.zero_grad()
    dist.barrier()
    start = clock()
    with loss_parallel():
        loss = net(**inputs).loss
        net.backward(loss) if is_engine else loss.backward()
    seconds = clock() - start
    if is_engine:
        net.step()
    return on_worst_rank(seconds)


def on_worst_rank(figure):
    dist.all_reduce(most := torch.tensor(figure, dtype=torch.float64), dist.ReduceOp.MAX)
    return most.item()


def build(way, wrapper):
    return (WAYS | ZERO)[way](lambda model: wrap(wrapper, model))


def speed_of(way, args):
    from ortmodule import explain

    nets, times = {name: build(way, name) for name in ("eager", "ortmodule")}, collections.defaultdict(list)
    clock = time.process_time if args.cpu_clock else time.perf_counter
    for step in range(WARM_UP + args.steps):
        for name in list(nets)[:: -1 if step % 2 else 1]:
            seconds = timed_step(nets[name], batch(step, args), clock)
            times[name] += [seconds] * (step >= WARM_UP)
    speedup = statistics.median(a / b for a, b in zip(times["eager"], times["ortmodule"]))
    row = {f"{name}_ms": round(1e3 * statistics.median(own)) for name, own in times.items()}
    return row | {"speedup": round(speedup, 2), "share": round(explain(nets["ortmodule"]).share, 2)}


def peak_of(way, args):
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 65536)
    before = resident("RssAnon")
    net = build(way, args.wrapper)
    for step in range(2):
        timed_step(net, batch(step, args, rows=2))
    net.zero_grad()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    timed_step(net, batch(2, args, rows=2))
    return {f"{args.wrapper}_mb": round(on_worst_rank(resident("VmHWM") - resident("RssFile") - before) / 2**20)}


def as_rank(args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for way in args.ways:
        row = (speed_of if args.what == "speed" else peak_of)(way, args)
        if dist.get_rank() == 0:
            print(json.dumps(row), flush=True)
    dist.destroy_process_group()


def launch(way, args, *options):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    options += ("--steps", str(args.steps), *["--dense"] * args.dense, *["--cpu-clock"] * args.cpu_clock)
    command = [sys.executable, *torchrun, f"--nproc-per-node={4 if way == 'mesh' else 2}", __file__, args.what, way]
    environment = os.environ | {"DS_ACCELERATOR": "cpu"}
    done = subprocess.run([*command, *options], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{way} failed:\n{done.stderr[-3000:]}")
    return json.loads([text for text in done.stdout.splitlines() if text.startswith("{")][-1])


def plan(layers):
    """Eight ranks share each layer, and there are eight such groups."""
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from ortmodule import explain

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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory", "plan"])
    parser.add_argument("ways", nargs="*", default=list(WAYS), metavar="WAY", help=", ".join(WAYS | ZERO))
    parser.add_argument("--dense", action="store_true", help="batches with no padding and no ignored label")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--cpu-clock", action="store_true", help="for a busy machine; waiting is then not counted")
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--wrapper", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.ways) - set(WAYS | ZERO):
        parser.error(f"there is no way named {unknown.pop()}")
    if args.what == "plan":
        print(json.dumps(row := plan(args.layers)))
        sys.exit("more collectives than eager" if row["collectives"] > row["eager_collectives"] else 0)
    elif "RANK" in os.environ:
        as_rank(args)
    elif args.what == "memory":
        for way in args.ways:
            rows = [launch(way, args, "--wrapper", name) for name in ("eager", "ortmodule")]
            print(json.dumps({"way": way} | rows[0] | rows[1]), flush=True)
    else:
        rows = {}
        for way in dict.fromkeys(["whole", *args.ways]):
            rows[way] = launch(way, args)
            kept = round(rows[way]["speedup"] / rows["whole"]["speedup"], 2)
            print(json.dumps({"way": way} | rows[way] | {"kept": kept}), flush=True)


if __name__ == "__main__":
    main()
