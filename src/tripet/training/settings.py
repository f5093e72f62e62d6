"""The options of training, for the command and for Python alike."""

from dataclasses import dataclass

from tripet.motion.settings import COUNT, NOT_NEGATIVE, POSITIVE_COUNT, _check_options, _option

LOSSES = ("mse", "mae", "huber")
METHODS = ("full", "lora", "heads")


@dataclass(frozen=True)
class TrainingSettings:
    epochs: int = _option(100, POSITIVE_COUNT)
    batch_size: int = _option(16, POSITIVE_COUNT)
    learning_rate: float = _option(3e-4, NOT_NEGATIVE)
    loss: str = _option("mse", LOSSES)
    energy_weight: float = _option(1.0, NOT_NEGATIVE)
    forces_weight: float = _option(1.0, NOT_NEGATIVE)
    stress_weight: float = _option(1.0, NOT_NEGATIVE)
    method: str = _option("full", METHODS)
    lora_rank: int = _option(4, POSITIVE_COUNT)
    seed: int = _option(0, COUNT)

    def __post_init__(self) -> None:
        _check_options(self)
