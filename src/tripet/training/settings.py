"""The options of training, for the command and for Python alike."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tripet.motion.settings import COUNT, NOT_NEGATIVE, POSITIVE_COUNT, Rule, _check_options, _option

LOSSES = ("mse", "mae", "huber")
METHODS = ("full", "lora", "heads")
QUANTITIES = ("energy", "forces", "stress")

STEPS, LEAST_EPOCHS = 6000, 10
"""The default length. A model needs a number of steps to learn, however few structures there are."""

VALIDATION = 0.1
FRACTION = Rule(float, "structures, or a fraction from 0 to under 1", lambda value: 0 <= value < 1)


@dataclass(frozen=True)
class TrainingSettings:
    epochs: int = _option(LEAST_EPOCHS, POSITIVE_COUNT)
    patience: int | None = _option(None, POSITIVE_COUNT)
    batch_size: int = _option(16, POSITIVE_COUNT)
    learning_rate: float = _option(3e-4, NOT_NEGATIVE)
    loss: str = _option("mse", LOSSES)
    energy_weight: float = _option(1.0, NOT_NEGATIVE)
    forces_weight: float = _option(1.0, NOT_NEGATIVE)
    stress_weight: float = _option(1.0, NOT_NEGATIVE)
    method: str = _option("full", METHODS)
    lora_rank: int = _option(4, POSITIVE_COUNT)
    seed: int = _option(0, COUNT)
    uncertainty: bool = False
    trust_units: bool = False

    def __post_init__(self) -> None:
        _check_options(self)

    @property
    def quantities(self) -> set[str]:
        """Those that the loss counts."""
        return {quantity for quantity in QUANTITIES if getattr(self, f"{quantity}_weight")}

    @property
    def patient_epochs(self) -> int:
        """The default is long, since errors fall unevenly while the rate is high."""
        return self.patience or max(self.epochs // 3, LEAST_EPOCHS)

    def with_default_length(self, structures: int) -> Self:
        return replace(self, epochs=max(math.ceil(STEPS / math.ceil(structures / self.batch_size)), LEAST_EPOCHS))
