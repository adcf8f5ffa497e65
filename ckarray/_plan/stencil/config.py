"""The choices that make one stencil kernel."""

from dataclasses import dataclass

from ..family import Config

THREADS = 128


@dataclass(frozen=True)
class Stencil(Config):
    route = "stencil on the halo tile"

    thread_rows: int
    thread_columns: int
    threads_across: int
    marching: bool  # each input plane is fetched once, for all the output planes that it reaches
    arrangement: int  # an index into `arrangements`

    @property
    def thread_tile(self) -> int:
        return self.thread_rows * self.thread_columns

    @property
    def tile(self) -> tuple[int, int]:
        """A block's rows and columns of outputs."""
        return THREADS // self.threads_across * self.thread_rows, self.threads_across * self.thread_columns
