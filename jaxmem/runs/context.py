"""The lazily loaded inputs that the stages of a run share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from jax.sharding import Mesh

from jaxmem.config import Recipe
from jaxmem.distributed.sharding import make_mesh
from jaxmem.hf.source import load_tokenizer, resolve_model_directory
from jaxmem.rollout.protocols import Policy
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.policies import create_policy
from jaxmem.sid.space import SidSpace
from jaxmem.tokenization.chat import Chat
from jaxmem.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class RunContext(ABC):
    """The recipe, run directory, mesh and base model. Each workflow subclasses it to add its data."""

    recipe: Recipe
    run_directory: RunDirectory
    allow_rebuild: bool = False  # Whether stages whose inputs have changed may be discarded (`--redo`).

    # The stages that each continue training the weights of the previous one.
    training_stage_names: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def row_counts(self) -> dict[str, int]:
        """The size of each data split, reported under "data" in metrics.json."""

    @abstractmethod
    def hash_table(self, name: str) -> str:
        """Hash the rows that the run uses from the table `data.<name>`."""

    @cached_property
    def stage_names(self) -> tuple[str, ...]:
        return self.recipe.stages

    @cached_property
    def device_mesh(self) -> Mesh:
        return make_mesh(**self.recipe.mesh.model_dump())

    @cached_property
    def base_model_directory(self) -> Path:
        """The directory of the model that training starts from."""
        if self.recipe.scratch.layers:
            return self.run_directory.scratch_model_directory
        return resolve_model_directory(self.recipe.model.source)

    @cached_property
    def text_tokenizer(self) -> Tokenizer:
        """The base model's tokenizer."""
        return load_tokenizer(self.base_model_directory)

    @cached_property
    def model_tokenizer(self) -> Tokenizer:
        """The trained model's tokenizer."""
        return self.text_tokenizer

    @cached_property
    def chat_format(self) -> Chat:
        return Chat(self.model_tokenizer, self.recipe.rollout.thinking)

    @cached_property
    def sid_space(self) -> SidSpace | None:
        """The SID space of the trained model, or None if it has no SID tokens."""
        return None

    def get_previous_training_stage(self, stage_name: str) -> str | None:
        earlier_names = self.stage_names[: self.stage_names.index(stage_name)]
        return next((name for name in reversed(earlier_names) if name in self.training_stage_names), None)

    def create_policy(self, role: str) -> Policy:
        """Create the role's frozen policy. It is not cached, so a local model is freed when its stage ends."""
        return create_policy(self.recipe, role, self.device_mesh)

    def verify_shared_files(self, *, missing_ok: bool) -> None:
        """Verify the checksums of the stored files that a context or a report reads."""
        run_directory = self.run_directory
        files = run_directory.config_path, run_directory.codebook_path
        directories = run_directory.scratch_model_directory, run_directory.cold_start_directory
        run_directory.verify_files(*files, *directories, run_directory.evolution_directory, missing_ok=missing_ok)
        run_directory.verify_files(*run_directory.logger.paths, missing_ok=True)
