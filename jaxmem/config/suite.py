"""The `suite` recipe section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxmem.config.sections import ConfigSection


class Suite(ConfigSection):
    """A built-in environment."""

    name: Literal["", "runbooks", "vault", "search_qa", "choice", "gsm8k", "alfworld", "webshop"] = ""
    """Name of the environment, in place of the `task` section."""
    max_steps: NonNegativeInt = 0
    """Maximum steps per episode. 0 uses the environment's own limit."""
    corpus: str = ""
    """Table of passages that `search_qa` searches."""
    passages: PositiveInt = 3
    """Passages per `search_qa` search result."""
    workers: NonNegativeInt = 0
    """Worker processes. 0 starts one per core, but only one for WebShop."""
    python: str = ""
    """Python interpreter of the workers. Defaults to the current one."""
    timeout: PositiveFloat = 120.0
    """Timeout of one worker request, in seconds. The worker is then replaced."""
    folder: str = ""
    """Directory of the WebShop checkout."""
    products: NonNegativeInt = 0
    """Number of WebShop products to load. 0 loads all."""
    hardened: bool = False
    """Run ALFWorld without its hints."""
    horizon: Annotated[int, Field(ge=8, le=100_000)] = 200
    """Steps per vault episode."""
    blocks: PositiveInt = 1
    """Records that each vault door requires."""
    noise: NonNegativeInt = 12
    """Distractor lines per vault step."""
    key_bytes: Annotated[int, Field(ge=2, le=1024)] = 16
    """Random bytes per vault key."""

    @property
    def is_synthetic(self) -> bool:
        return self.name in ("runbooks", "vault")

    @model_validator(mode="after")
    def _validate_environment_keys(self) -> Self:
        if self.hardened and self.name != "alfworld":
            raise ValueError(f'suite.hardened needs suite.name = "alfworld", got {self.name!r}')
        if self.name == "vault" and self.max_steps:
            raise ValueError(f"suite.max_steps = {self.max_steps} does not apply to the vault; set suite.horizon")
        if self.blocks > self.horizon // 4:
            raise ValueError(
                f"suite.blocks = {self.blocks} needs suite.horizon >= {4 * self.blocks}, got {self.horizon}"
            )
        return self
