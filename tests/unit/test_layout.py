import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mindone_opensora.parallel.layout import ROW, Member, make_buffers

shapes = st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=2).map(tuple), min_size=1, max_size=6)


@settings(database=None, deadline=None)
@given(shapes, st.integers(1, 9), st.integers(1, 5000), st.booleans(), st.booleans())
def test_the_ranks_hold_every_element_exactly_once(shapes, ranks, limit, scatter, by_width):
    members = [Member(str(index), shape, "Float32", scatter) for index, shape in enumerate(shapes)]
    values = {member.name: 1 + 10_000 * int(member.name) + np.arange(member.size) for member in members}
    rebuilt = {member.name: np.zeros(member.size) for member in members}
    for buffer in make_buffers(members, ranks, limit, by_width):
        assert buffer.part_length % ROW == 0
        if buffer.width:
            assert buffer.part_length % buffer.width == 0 and {m.shape[1] for m in buffer.members} == {buffer.width}
        assert len(buffer.members) == 1 or sum(member.size for member in buffer.members) <= limit
        parts = buffer.fill(lambda name, start, stop: values[name][start:stop], range(ranks)).reshape(ranks, -1)
        assert np.count_nonzero(parts) == sum(member.size for member in buffer.members)
        for rank, part in enumerate(parts):
            for piece in buffer.pieces(rank):
                rebuilt[piece.name][piece.start : piece.stop] += part[piece.place]
    assert all(np.array_equal(rebuilt[name], values[name]) for name in values)


def test_a_buffer_never_mixes_types_decay_or_scattering():
    members = [
        Member("a", (4, 4), "Float32"),
        Member("bias", (4,), "Float32"),
        Member("half", (4, 4), "BFloat16"),
        Member("scattered", (4, 4), "Float32", True),
        Member("b", (2, 4), "Float32"),
    ]
    names = [[member.name for member in buffer.members] for buffer in make_buffers(members, 2)]
    assert names == [["a", "b"], ["bias"], ["half"], ["scattered"]]
