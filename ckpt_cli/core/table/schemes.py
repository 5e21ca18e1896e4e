"""The ways in which a weight may be quantized."""

from enum import Enum


class Scheme(Enum):
    FP8_BLOCK = "fp8-block"
    FP8_CHANNEL = "fp8-channel"
    FP8_TENSOR = "fp8-tensor"
    MXFP4 = "mxfp4"
    NF4 = "nf4"
    FP4 = "fp4"
    INT8 = "int8"
    GPTQ_OR_AWQ = "GPTQ or AWQ"
    OTHER = "another scheme"

    @property
    def is_read(self) -> bool:
        """Whether the numbers that its codes stand for can be worked out."""
        return self not in (Scheme.GPTQ_OR_AWQ, Scheme.OTHER)

    @property
    def is_fp8(self) -> bool:
        return self in (Scheme.FP8_BLOCK, Scheme.FP8_CHANNEL, Scheme.FP8_TENSOR)

    @property
    def code_bits(self) -> int:
        """For a scheme that `is_read`."""
        return 4 if self in (Scheme.MXFP4, Scheme.NF4, Scheme.FP4) else 8


WRITTEN = {scheme.value: scheme for scheme in (Scheme.FP8_BLOCK, Scheme.FP8_CHANNEL)}
"""Those that `--quantize` writes into a model's folder."""
