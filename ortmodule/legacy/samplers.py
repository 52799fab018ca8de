"""Samplers that give all ranks samples of similar cost in each step, so that none waits for another."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.data import Sampler

__all__ = ["LoadBalancingDistributedBatchSampler", "LoadBalancingDistributedSampler"]


class LoadBalancingDistributedSampler(Sampler[int]):
    """Sorts samples by the integer `complexity_fn(sample)`, and deals each run of `world_size` across the ranks.

    With `group_size`, sorting stays within groups of neighbours, and groups are shuffled in place of runs.
    `random_level`, from 0 to 1, adds noise to the complexities. Call `set_epoch` before each epoch.
    """

    def __init__(
        self,
        dataset: Any,
        complexity_fn: Callable[[Any], int],
        world_size: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        group_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        random_level: float = 0,
    ) -> None:
        self.world_size = distributed.get_world_size() if world_size is None else world_size
        self.rank = distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, not {self.rank}")
        if not 0 <= random_level <= 1:
            raise ValueError(f"random_level must be from 0 to 1, not {random_level}")
        if group_size is not None and group_size < 1:
            raise ValueError(f"group_size must be at least 1, not {group_size}")
        self.dataset, self.complexity_fn, self.group_size = dataset, complexity_fn, group_size
        self.shuffle, self.seed, self.drop_last, self.random_level = shuffle, seed, drop_last, random_level
        self.num_samples = (len(dataset) + (0 if drop_last else self.world_size - 1)) // self.world_size
        self.total_size = self.num_samples * self.world_size
        self.epoch = 0
        self._complexities: Tensor | None = None

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices_by_rank()[self.rank])

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def indices_by_rank(self) -> list[list[int]]:
        if not self.num_samples:
            return [[] for _ in range(self.world_size)]
        with torch.device("cpu"):
            return self._runs(torch.Generator().manual_seed(self.seed + self.epoch)).T.tolist()

    def _runs(self, random: torch.Generator) -> Tensor:
        count = len(self.dataset)
        if self._complexities is None:
            self._complexities = torch.tensor([int(self.complexity_fn(self.dataset[i])) for i in range(count)])
        costs = self._complexities
        if (noise := int(int(costs.max() - costs.min()) * self.random_level + 1)) > 1:
            costs = costs + torch.randint(noise, (count,), generator=random)
        groups = [
            group[costs[group].argsort(stable=True)] for group in torch.arange(count).split(self.group_size or count)
        ]
        if self.shuffle and self.group_size:
            groups = [groups[index] for index in torch.randperm(len(groups), generator=random).tolist()]
        runs = torch.cat(groups)[torch.arange(self.total_size) % count].view(-1, self.world_size)
        return runs[torch.randperm(len(runs), generator=random)] if self.shuffle and not self.group_size else runs


class LoadBalancingDistributedBatchSampler(Sampler[list[int]]):
    """Batches of any size, from `batch_fn(indices)`, and equally many on each rank.

    A rank with fewer repeats its first batches. With `drop_last`, a rank with more drops its last ones.
    """

    def __init__(
        self,
        sampler: LoadBalancingDistributedSampler,
        batch_fn: Callable[[list[int]], list[list[int]]],
        drop_last: bool = False,
    ) -> None:
        if not isinstance(sampler, LoadBalancingDistributedSampler) or sampler.drop_last:
            raise ValueError("sampler must be a LoadBalancingDistributedSampler whose drop_last is False")
        self.sampler, self.batch_fn, self.drop_last = sampler, batch_fn, drop_last
        self.generate_batches()

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches)

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        self.generate_batches()

    def generate_batches(self) -> None:
        by_rank = [list(self.batch_fn(indices)) for indices in self.sampler.indices_by_rank()]
        count = (min if self.drop_last else max)(map(len, by_rank))
        if count and not all(by_rank):
            raise ValueError("batch_fn gave one rank no batch at all, so the others would wait for it")
        self._batches = list(itertools.islice(itertools.cycle(by_rank[self.sampler.rank]), count))
