"""How tensors are packed into flat buffers and cut among ranks. Pure arithmetic."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

ROW = 1024  # a rank's part is whole rows, so that sums can be taken in two accurate stages
BUFFER_ELEMENTS = 64 * 2**20
BUFFER_MEMBERS = 200  # the compiler recurses once for each size that a split is given
Reader = Callable[[str, int, int], np.ndarray]  # elements start to stop of a flattened tensor


class Member(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    scattered: bool = False  # the network itself holds only this rank's share (ZeRO-3)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    @property
    def width(self) -> int:
        """The columns of a matrix that the network holds whole, or else 0."""
        return self.shape[1] if len(self.shape) == 2 and not self.scattered else 0


class Piece(NamedTuple):
    """Elements start to stop of a flattened tensor, found at `offset` in a rank's part of the buffer."""

    name: str
    start: int
    stop: int
    offset: int

    @property
    def place(self) -> slice:
        return slice(self.offset, self.offset + self.stop - self.start)


class FlatBuffer(NamedTuple):
    """Tensors that travel and are updated as one vector.

    Whole members are joined and the result is cut evenly. Scattered members are each cut first, and a rank's part
    joins its shares; the last shares end in zeros if the ranks do not divide the member. If several groups of ranks
    hold copies of the shares, the joined shares are cut evenly among the copies. Parts are numbered share by share.
    """

    members: tuple[Member, ...]
    ranks: int
    # If all members are matrices of this many columns, the device holds the buffer as one too, and never reshapes it:
    width: int = 0
    copies: int = 1

    @property
    def scattered(self) -> bool:
        return self.members[0].scattered

    @property
    def _shares(self) -> int:
        """Of each member."""
        return self.ranks // self.copies if self.scattered else 1

    @property
    def _parts(self) -> int:
        """Of what one rank's network holds."""
        return self.ranks // self._shares

    @property
    def local_sizes(self) -> list[int]:
        """The elements that each member has in one rank's network."""
        return [-(-member.size // self._shares) for member in self.members]

    @property
    def part_length(self) -> int:
        unit = math.lcm(ROW, self.width or 1)
        return -(-sum(self.local_sizes) // (self._parts * unit)) * unit

    def shaped(self, part: np.ndarray) -> np.ndarray:
        """As the device holds it."""
        return part.reshape(-1, self.width) if self.width else part

    @property
    def padding(self) -> int:
        return self.part_length * self._parts - sum(self.local_sizes)

    def pieces(self, number: int) -> Iterator[Piece]:
        share, part = divmod(number, self._parts)
        position, first = 0, part * self.part_length
        for member, size in zip(self.members, self.local_sizes, strict=True):
            low, high = max(position, first), min(position + size, first + self.part_length)
            base = share * size - position
            start, stop = base + low, min(base + high, member.size)
            if start < stop:
                yield Piece(member.name, start, stop, low - first)
            position += size

    def fill(self, read: Reader, numbers: Iterable[int]) -> np.ndarray:
        """The parts with these numbers, joined, in fp32."""
        wanted = list(numbers)
        parts = np.zeros((len(wanted), self.part_length), np.float32)
        for part, number in zip(parts, wanted, strict=True):
            for piece in self.pieces(number):
                part[piece.place] = read(piece.name, piece.start, piece.stop)
        return parts.reshape(-1)


def make_buffers(
    members: Iterable[Member], ranks: int, limit: int = BUFFER_ELEMENTS, by_width: bool = False, copies: int = 1
) -> list[FlatBuffer]:
    """A buffer's members agree in type, weight decay and scattering. `by_width` also parts common widths."""
    members, totals = list(members), Counter[int]()
    for member in members:
        totals[member.width] += member.size
    kinds: dict[tuple[str, bool, bool, int], list[list[Member]]] = defaultdict(lambda: [[]])
    for member in members:
        width = member.width if by_width and totals[member.width] >= limit // 4 else 0
        buffers = kinds[member.dtype, member.decays, member.scattered, width]
        elements = sum(other.size for other in buffers[-1]) + member.size
        if buffers[-1] and (elements > limit or len(buffers[-1]) == BUFFER_MEMBERS):
            buffers.append([])
        buffers[-1].append(member)
    return [FlatBuffer(tuple(buffer), ranks, kind[-1], copies) for kind, buffers in kinds.items() for buffer in buffers]
