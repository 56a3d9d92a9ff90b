import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mindone_opensora.parallel.layout import ROW, FlatBuffer, Member, make_buffers

shapes = st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=2).map(tuple), min_size=1, max_size=6)


@settings(database=None, deadline=None)
@given(shapes, st.integers(1, 9), st.integers(1, 5000), st.booleans(), st.booleans(), st.integers(1, 3))
def test_the_ranks_hold_every_element_exactly_once(shapes, group, limit, scatter, by_width, copies):
    ranks = group * copies
    members = [Member(str(index), shape, "Float32", scatter) for index, shape in enumerate(shapes)]
    values = {member.name: 1 + 10_000 * int(member.name) + np.arange(member.size) for member in members}
    rebuilt = {member.name: np.zeros(member.size) for member in members}
    for buffer in make_buffers(members, ranks, limit, by_width, copies):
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


def test_the_parts_of_all_copies_join_into_the_shares_that_one_rank_of_a_group_holds():
    members = [Member("a", (3001,), "Float32", True), Member("b", (50, 50), "Float32", True)]
    buffer = FlatBuffer(tuple(members), 6, copies=3)
    values = {"a": np.arange(1, 3002), "b": -np.arange(1, 2501)}
    joined = buffer.fill(lambda name, start, stop: values[name][start:stop], range(3, 6))
    assert joined.tolist() == [*values["a"][1501:], 0, *values["b"][1250:], *[0] * buffer.padding]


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
