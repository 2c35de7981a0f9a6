"""The piece of a job that one process generates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stepstore.extraction.operations import Operation
from stepstore.extraction.options import Decoding, Recording
from stepstore.store.format.blocks import block_prompts
from stepstore.store.format.group import Group


@dataclass(frozen=True)
class Assignment:
    """Some blocks of runs that have the same prompts, arrays and tiles. Prompts are read from the store."""

    runs: Sequence[Group]
    operations: Sequence[Sequence[Operation]]
    """For each run."""
    blocks: Sequence[int]
    completions: Mapping[int, list[int]]
    """For each prompt of a replay."""
    decoding: Decoding
    recording: Recording
    max_steps: int
    batch_size: int
    compile: bool

    @property
    def prompts(self) -> list[int]:
        return [prompt for block in self.blocks for prompt in block_prompts(self.runs[0], block)]

    def narrowed(self, blocks: Sequence[int]) -> "Assignment":
        assignment = replace(self, blocks=blocks)
        return replace(
            assignment, completions={p: self.completions[p] for p in assignment.prompts if p in self.completions}
        )
