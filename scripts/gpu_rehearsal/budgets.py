"""What a step may cost."""

from .counts import Counts
from .steps import Step

SHARE_OF_EAGERS_LAUNCHES = dict.fromkeys(["bert_classify", "llama_sft", "gpt2", "vit"], 0.65)  # for the others, 1
MOST_WAITS = 1
LARGE_LOSS = "large_loss"


def broken_budgets(workload: str, ours: Step, eager: Counts) -> list[str]:
    broken, limit = [], SHARE_OF_EAGERS_LAUNCHES.get(workload, 1) * eager.launches.total()
    if workload == LARGE_LOSS:
        if ours.counts.moved.total() >= eager.moved.total():
            broken.append("it moves no fewer bytes than eager")
    elif ours.counts.launches.total() > limit:
        broken.append(f"{ours.counts.launches.total()} launches, and the budget is {int(limit)}")
    if ours.counts.waits.total() > MOST_WAITS:
        broken.append(f"the host waits for {dict(ours.counts.waits)}")
    if ours.recorded.waits:
        broken.append(f"while a CUDA graph is recorded, the host waits for {dict(ours.recorded.waits)}")
    return broken
