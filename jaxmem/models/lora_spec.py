"""Low-rank adapters (LoRA): a projection W acts as W + alpha / rank * B A."""

from dataclasses import dataclass, replace
from typing import Self

from jaxmem.config import LoRAConfig
from jaxmem.errors import InputError
from jaxmem.models.param_specs import Params, ParamSpecTree


@dataclass(frozen=True)
class LoRASpec:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # Projection names, as keys of a layer's parameters.

    @classmethod
    def from_config(cls, config: LoRAConfig, is_moe: bool) -> Self:
        """Build the spec. For an MoE model, the MLP projections are dropped from the targets."""
        excluded = ("gate", "up", "down") if is_moe else ()
        if not (targets := tuple(name for name in dict.fromkeys(config.targets) if name not in excluded)):
            raise InputError(f"lora.targets = {list(config.targets)}: experts take no adapters; use q, k, v or out")
        return cls(config.rank, config.alpha, targets)

    def get_param_specs(self, layers: ParamSpecTree) -> ParamSpecTree:
        """Return the specs of A and B under PEFT's names. A is sharded like W's input axis, B like its output axis."""
        specs: ParamSpecTree = {}
        for target in self.targets:
            spec = layers[target]
            name = "base_model.model." + spec.hf_name.removesuffix("weight") + "lora_"
            (outputs, inputs), (output_axis, input_axis) = spec.shape, spec.axes
            a = replace(spec, hf_name=f"{name}A.weight", shape=(self.rank, inputs), axes=(None, input_axis))
            b = replace(spec, hf_name=f"{name}B.weight", shape=(outputs, self.rank), axes=(output_axis, None))
            specs |= {f"{target}_a": a, f"{target}_b": b}
        return specs

    def scale_params(self, params: Params) -> Params:
        """Multiply each B by alpha / rank."""
        return params | {f"{name}_b": params[f"{name}_b"] * (self.alpha / self.rank) for name in self.targets}
