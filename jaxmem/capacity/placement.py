"""Placements: the recipe settings that trade memory against speed without changing the results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from jax.sharding import AbstractMesh

from jaxmem.capacity.workloads import Workload
from jaxmem.config import Recipe
from jaxmem.config.hardware import HardwareSpec
from jaxmem.config.sections import RematPolicy
from jaxmem.distributed.sharding import MESH_AXES, resolve_mesh_shape, round_up
from jaxmem.ops.batching import ACCELERATOR_MAX_NUM_SEQS, next_power_of_two

MAX_TENSOR_PARALLELISM = 8
REMAT_POLICIES: tuple[RematPolicy, ...] = (False, "attention", True, "offload")


@dataclass(frozen=True)
class Placement:
    mesh_shape: tuple[int, ...]  # (data, fsdp, expert, tensor)
    microbatch_rows: int
    remat: RematPolicy
    offload_optimizer: bool
    max_num_seqs: int

    @classmethod
    def from_recipe(cls, recipe: Recipe, hardware: HardwareSpec) -> Self:
        train = recipe.train
        mesh_shape = resolve_mesh_shape([getattr(recipe.mesh, axis) for axis in MESH_AXES], hardware.num_chips)
        return cls(mesh_shape, train.microbatch_rows, train.remat, train.offload_optimiser, recipe.rollout.lanes)

    @classmethod
    def iter_candidates(cls, hardware: HardwareSpec, has_experts: bool, sequence_limits: list[int]) -> Iterator[Self]:
        """Yield the placements to consider on `hardware`, simplest first."""
        divisors = [size for size in range(1, hardware.num_chips + 1) if not hardware.num_chips % size]
        for tensor, expert, data in product(divisors, divisors if has_experts else [1], divisors):
            fsdp, remainder = divmod(hardware.num_chips, tensor * expert * data)
            if not remainder and tensor <= MAX_TENSOR_PARALLELISM:
                for settings in product((1, 2, 4), REMAT_POLICIES, (False, True), sequence_limits):
                    yield cls((data, fsdp, expert, tensor), *settings)

    @property
    def recipe_overrides(self) -> dict[str, Any]:
        return {f"mesh.{axis}": size for axis, size in zip(MESH_AXES, self.mesh_shape, strict=True)} | {
            "train.microbatch_rows": self.microbatch_rows,
            "train.remat": self.remat,
            "train.offload_optimiser": self.offload_optimizer,
            "rollout.lanes": self.max_num_seqs,
        }

    @property
    def abstract_mesh(self) -> Any:
        return AbstractMesh(self.mesh_shape, MESH_AXES)

    @property
    def batch_axis_size(self) -> int:
        return math.prod(self.mesh_shape[:3])

    def get_rows_per_chip(self, workload: Workload) -> int:
        """Return the rows per chip in one microbatch."""
        return min(self.microbatch_rows, -(-workload.rows_per_step // self.batch_axis_size))

    def get_num_microbatches(self, workload: Workload) -> int:
        return -(-workload.rows_per_step // (self.get_rows_per_chip(workload) * self.batch_axis_size))

    def get_num_prefix_groups(self, workload: Workload) -> int:
        """Return the sampler's number of prefix groups per chip."""
        grpo = workload.grpo
        assert grpo is not None
        required_groups = round_up(next_power_of_two(grpo.prompts), self.batch_axis_size) // self.batch_axis_size
        return min(required_groups, max((self.max_num_seqs or ACCELERATOR_MAX_NUM_SEQS) // grpo.group, 1))
