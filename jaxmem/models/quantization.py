"""Weight-only quantization of a decoder's projection matrices.

Training computes with fake-quantized values and updates the full-precision weights. The sampler stores the same values
as integers and scales.
"""

from dataclasses import dataclass
from typing import Self

from jaxmem.config import QuantizationConfig
from jaxmem.errors import InputError
from jaxmem.models.param_specs import PROJECTION_NAMES, Params, ParamSpecTree
from jaxmem.ops.quantization import dequantize_weight, fake_quantize, quantize_weight


@dataclass(frozen=True)
class Quantizer:
    bits: int
    group_size: int
    quantize_in_training: bool = True  # If False, only the sampler is quantized.

    @classmethod
    def from_config(cls, config: QuantizationConfig) -> Self | None:
        return cls(config.bits, config.group, config.training) if config.bits else None

    def validate_group_size(self, layers: ParamSpecTree) -> None:
        for name in PROJECTION_NAMES:
            if (size := layers[name].shape[1]) % (group_size := self.group_size):
                raise InputError(f"quantise.group = {group_size} does not divide the {size} input features of {name}")

    def quantize_params(self, layers: Params, dtype: str) -> Params:
        """Replace each projection matrix by integers, and add its scales under "<name>_scale"."""
        layers = dict(layers)
        for name in PROJECTION_NAMES:
            layers[name], layers[f"{name}_scale"] = quantize_weight(layers[name], self.bits, self.group_size, dtype)
        return layers

    def get_effective_params(self, layers: Params, dtype: str) -> Params:
        """Return the matrices used in matmuls: dequantized if stored as integers, otherwise fake-quantized."""
        if "q_scale" in layers:
            return layers | {key: dequantize_weight(layers[key], layers[f"{key}_scale"]) for key in PROJECTION_NAMES}
        if not self.quantize_in_training:
            return layers
        return layers | {key: fake_quantize(layers[key], self.bits, self.group_size, dtype) for key in PROJECTION_NAMES}
