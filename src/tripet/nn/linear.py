"""A Linear layer with split-precision products, and the conversion of a model's layers to it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tripet.nn.functional import linear
from tripet.numerics.selection import select_arithmetic
from tripet.numerics.strategy import THINNEST


class Linear(nn.Linear):
    """`torch.nn.Linear` in the arithmetic named, with the same parameters and state dict.

    The weight is split again on each call, by one small kernel. A kept copy could go stale unseen: torch does not
    track writes through `.data`, nor updates inside a replayed CUDA graph.
    """

    def __init__(self, *arguments: Any, precision: str = "auto", strategy: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.set_arithmetic(precision, strategy)

    def set_arithmetic(self, precision: str, strategy: str | None = None) -> None:
        select_arithmetic(precision, strategy, torch.device("cpu"))  # Refuses a wrong name now, not at the first call.
        self.precision, self.strategy = precision, strategy

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.precision, self.strategy)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision}"


@dataclass(frozen=True)
class Conversion:
    """Layers by name. `left` gives the reason for each that keeps its own arithmetic."""

    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)


def convert(module: nn.Module, precision: str = "auto", strategy: str | None = None) -> Conversion:
    """Turn a model's `nn.Linear` layers into tripet's, in place. Parameters, hooks and sharing stay as they are."""
    select_arithmetic(precision, strategy, torch.device("cpu"))
    report = Conversion()
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule) and layer.original_name == "Linear":
            report.left[name] = "it is compiled by TorchScript"
        elif not isinstance(layer, nn.Linear):
            continue
        elif type(layer) not in (nn.Linear, Linear) or "forward" in vars(layer):
            report.left[name] = f"it is a {type(layer).__name__} that may compute, or be used, in its own way"
        elif layer.weight.dtype != torch.float32:
            report.left[name] = f"its weight is {layer.weight.dtype}"
        elif min(layer.weight.shape) < THINNEST:
            report.left[name] = f"it has under {THINNEST} inputs or outputs, where FP32 is faster and more accurate"
        else:
            layer.__class__ = Linear
            Linear.set_arithmetic(layer, precision, strategy)  # type: ignore[arg-type]
            report.converted.append(name)
    _leave_fused_inference(module)
    return report


def _leave_fused_inference(module: nn.Module) -> None:
    """Without gradients, torch's encoders hand their layers' weights to a native FP32 kernel of their own."""
    for part in module.modules():
        if isinstance(part, nn.TransformerEncoderLayer):
            part.activation_relu_or_gelu = 0
        elif isinstance(part, nn.TransformerEncoder):
            part.use_nested_tensor = False
