"""The part of a job that one process generates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stepstore.extraction.operations import Operation
from stepstore.extraction.options import Decoding, Recording
from stepstore.store.format.blocks import block_prompts
from stepstore.store.format.group import Group


@dataclass(frozen=True)
class Assignment:
    """Some blocks to generate, in one or more runs that have the same prompts, arrays and tiles.

    It is sent to a worker, so it stays small. The worker reads the prompts from the store.
    """

    runs: Sequence[Group]
    operations: Sequence[Sequence[Operation]]
    """The operations of each run."""
    blocks: Sequence[int]
    completions: Mapping[int, list[int]]
    """In a replay, the token ids to record for each prompt."""
    decoding: Decoding
    recording: Recording
    max_steps: int
    batch_size: int
    compile: bool

    @property
    def prompts(self) -> list[int]:
        return [prompt for block in self.blocks for prompt in block_prompts(self.runs[0], block)]

    def narrowed(self, blocks: Sequence[int]) -> "Assignment":
        """Return the same assignment for only these blocks."""
        assignment = replace(self, blocks=blocks)
        return replace(
            assignment, completions={p: self.completions[p] for p in assignment.prompts if p in self.completions}
        )
