"""Usage: torchrun ... run_scenarios.py module:function ..."""

import datetime
import pkgutil
import sys

import torch
import torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))  # for ranks that wait for each other
for name in sys.argv[1:]:
    pkgutil.resolve_name(name)()
    print(f"{name} passed on rank {dist.get_rank()}", flush=True)
dist.destroy_process_group()
