"""The numbers that a method trains, as one vector, and the model's weights as a function of it."""

import re
from collections.abc import Collection

import torch
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.training.settings import TrainingSettings

_OF_HEAD = re.compile(r"(?:node|edge)_(?:heads|last_layers)\.([^.]+)\.")
_NOT_OF_NETWORK = ("additive_models.", "scaler.")
_WITH_LORA = ("attention.input_linear.weight", "attention.output_linear.weight")

_LORA_ALPHA = 8
"""metatrain's. An update is this over the rank, times B A."""

_ALIGNMENT = 64


class Parameters:
    """`full` trains every weight. `heads` trains those of the heads, and `lora` adds updates of attention's layers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        targets: Collection[str],
        settings: TrainingSettings,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._frozen, self._lora_factor, trained = dict(checkpoint.weights), _LORA_ALPHA / settings.lora_rank, {}
        random = torch.Generator().manual_seed(settings.seed)
        for name, weight in checkpoint.weights.items():
            if not weight.is_floating_point() or name.startswith(_NOT_OF_NETWORK):
                continue
            if head[1] in targets if (head := _OF_HEAD.match(name)) else settings.method == "full":
                trained[name] = weight
                continue
            self._frozen[name] = weight.to(device, dtype)
            if settings.method == "lora" and name.endswith(_WITH_LORA):
                # B starts at zero, so that the model starts as the base.
                (outputs, inputs), rank = weight.shape, settings.lora_rank
                trained[f"{name} A"] = torch.randn(rank, inputs, generator=random, device="cpu") / inputs**0.5
                trained[f"{name} B"] = torch.zeros(outputs, rank)
        # Odd sizes go last, so that the large tensors stay aligned.
        order = sorted(trained, key=lambda name: trained[name].numel() % _ALIGNMENT > 0)
        self._shapes = {name: trained[name].shape for name in order}
        self.vector = torch.cat([trained[name].detach().to(device, dtype).flatten() for name in order])

    def weights(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([shape.numel() for shape in self._shapes.values()])
        weights = self._frozen | {
            name: x.view(shape) for (name, shape), x in zip(self._shapes.items(), pieces, strict=True)
        }
        for name in [name.removesuffix(" A") for name in self._shapes if name.endswith(" A")]:
            factors = weights.pop(f"{name} B"), weights.pop(f"{name} A")
            weights[name] = torch.addmm(weights[name], *factors, alpha=self._lora_factor)
        return weights
