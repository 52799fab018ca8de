"""Each test starts processes with torchrun, which play some scenarios from the files beside this one."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


def launch(ranks, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}"]
    paths = [ROOT, ROOT / "kernels", ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, *torchrun, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def play(ranks, **scenarios):
    """By their file."""
    names = [f"{file}:{name}" for file, text in scenarios.items() for name in text.split()]
    output = launch(ranks, Path(__file__).with_name("run_scenarios.py"), *names)
    assert output.count(" passed on rank ") == ranks * len(names)


def test_tensor_parallel_layers_and_a_rank_that_fails():
    styles = "every_style work_beside_a_collective misuse"
    play(2, tensor_parallel=styles, disagreement="dropout_on_replicas tangled_gradients")


@pytest.mark.sweep
def test_tensor_parallelism():
    on_llama = "columns_and_rows one_layer_with_another_plan sequence_and_loss checkpoints transformers_plan"
    play(2, tensor_parallel=f"programs {on_llama}")


@pytest.mark.sweep
def test_fsdp_and_pipelines():
    with_fsdp = "units_share_one_compilation policies no_gathered_weight_outlives_its_unit distributed_checkpoints"
    play(2, fully_sharded=f"{with_fsdp} hooks_on_the_logits_cost_nothing pipeline")


@pytest.mark.sweep
def test_mesh_of_two_dimensions():
    play(4, fully_sharded="on_two_dimensions")


@pytest.mark.sweep
def test_a_rank_in_eager_makes_the_same_calls():
    play(2, disagreement="pending_sums operator_that_redistributes checkpoint_around_a_graph")


@pytest.mark.sweep
def test_ranks_that_go_different_ways():
    one_rank = "one_rank_fails one_rank_fails_on_llama one_rank_ends_a_graph"
    play(2, disagreement=f"{one_rank} no_rank_goes_by_its_own_clock gradients_come_in_eagers_order")


@pytest.mark.sweep
@needs_deepspeed
def test_deepspeed():
    by_engine = "one_rank_fails tangled_weights hooks_on_the_logits_cost_nothing frozen_table_and_checkpoints"
    play(2, with_deepspeed=f"{by_engine} through_accelerate through_trainer")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        *((script, 2) for script in ("fully_sharded", "tensor_parallel", "tp_plan", "pipeline")),
        ("tensor_parallel", 4),
        pytest.param("zero", 2, marks=needs_deepspeed),
    ],
)
def test_examples_learn(script, ranks, tmp_path):
    output = launch(ranks, ROOT / f"examples/sharding/{script}.py", tmp_path)
    first, *_, last = map(float, re.findall(r"\bloss\W+([\d.]+)", output))
    assert last < 0.9 * first


@pytest.mark.sweep
def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "benchmarks/sharding.py", "compare", "pipeline", "--rows", "2", "--steps", "1"]
    rows = list(map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()))
    assert [(row["way"], row["share"]) for row in rows] == [("whole", 1), ("pipeline", 1)]


@pytest.mark.sweep
def test_a_large_model_is_planned_without_its_weights():
    """The command fails if the graph has more collectives than eager."""
    command = [sys.executable, ROOT / "benchmarks/sharding.py", "plan", "--layers", "4"]
    row = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    assert row["collectives"] and row["resident_mb"] << 20 < row["parameters"] / 2
