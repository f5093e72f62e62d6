"""`tripet.finetune`."""

from typing import Any


def finetune(data: Any, model: Any, **options: Any) -> Any:
    raise NotImplementedError("this function is not written yet")
