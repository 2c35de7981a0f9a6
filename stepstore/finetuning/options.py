"""The options of fine-tuning."""

import math
from dataclasses import dataclass

from stepstore.errors import StepstoreError, require_positive


@dataclass(frozen=True, kw_only=True)
class Training:
    """How an adapter is trained: AdamW, on every linear layer but the unembedding."""

    epochs: int = 1
    batch_size: int = 8
    """Pairs in one step of the optimiser. Memory does not grow with it."""
    learning_rate: float = 2e-4
    """The peak, reached after a tenth of the steps. It then falls linearly."""
    rank: int = 16
    """LoRA's; its alpha is twice that."""
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(epochs=self.epochs, batch_size=self.batch_size, rank=self.rank)
        if not 0 < self.learning_rate < math.inf or self.seed < 0:
            raise StepstoreError("--learning-rate must be above 0, and --seed 0 or more; change or leave them out.")
