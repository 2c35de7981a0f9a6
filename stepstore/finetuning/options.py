"""The options of fine-tuning."""

import math
from dataclasses import dataclass

from stepstore.arguments.checks import require_positive, require_seed
from stepstore.errors import StepstoreError


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a LoRA adapter is trained, with AdamW. The adapter covers every linear layer but the unembedding."""

    epochs: int = 1
    """How many times each pair is used."""
    batch_size: int = 8
    """The number of pairs in one step of the optimiser. Memory does not grow with it."""
    learning_rate: float = 2e-4
    """The peak learning rate. It is reached after a tenth of the steps, and then falls linearly."""
    rank: int = 16
    """The rank of the LoRA matrices. LoRA's alpha is twice the rank."""
    seed: int = 0
    """The seed of the initial weights, the order of the pairs and the dropout."""

    def __post_init__(self) -> None:
        require_positive(epochs=self.epochs, batch_size=self.batch_size, rank=self.rank)
        require_seed(self.seed)
        if not 0 < self.learning_rate < math.inf:
            raise StepstoreError("`learning_rate=` must be above 0; change it or leave it out.")
