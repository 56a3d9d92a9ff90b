import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.python_file import read_python_config
from tests.weight_samples import memory_below, mutations

CONFIG = '''"""A config in upstream's style."""
size = (240, 426)  # 高さと幅
frames: int = 3 * 17
rate = start = -2e-5 / 4
bucket_config = {"240p": {1: (1.0, 8), frames: ((0.5, 0.1), 2**2), 102: (0.0, None)}}
common = dict(qk_norm=True, height=size[0])
model = dict(common, type="STDiT3-" + "XL/2", **{"depth": 57 // 2 - 7 % 7})
widths = [8] + [16] * 2
'''


@pytest.fixture
def read(tmp_path):
    def read(source):
        (tmp_path / "config.py").write_bytes(source.encode() if isinstance(source, str) else source)
        return read_python_config(tmp_path / "config.py")

    return read


def test_values_are_what_python_would_give(read):
    assert read(CONFIG) == {
        "size": (240, 426),
        "frames": 51,
        "rate": -5e-6,
        "start": -5e-6,
        "bucket_config": {"240p": {1: (1.0, 8), 51: ((0.5, 0.1), 4), 102: (0.0, None)}},
        "common": {"qk_norm": True, "height": 240},
        "model": {"qk_norm": True, "height": 240, "type": "STDiT3-XL/2", "depth": 28},
        "widths": [8, 16, 16],
    }


def test_values_share_no_parts(read):
    config = read("a = b = dict(x=[1])\nc = [a] * 2")
    config["a"]["x"].clear()
    config["c"][0]["x"].clear()
    assert config["b"] == config["c"][1] == {"x": [1]}


def test_nothing_is_run(read, tmp_path):
    with pytest.raises(UserError, match="line 1"):
        read(f"x = open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import os", "not an assignment"),
        ("size += 1", "not an assignment"),
        ("size.x = 1", "cannot be assigned"),
        ("dict = 1", "cannot be assigned"),
        ("_base_ = ['other.py']", "_base_ is not supported"),
        ("x = sise", "Did you mean 'size'"),
        ("x = size.__class__", "Attribute"),
        ("x = [i for i in size]", "ListComp"),
        ("x = dict(a=1, a=2)", "'a' twice"),
        ("x = dict(**size)", "only a dict"),
        ("x = {[1]: 2}", "a key must"),
        ("x = size[2]", "no such item"),
        ("x = -size", "only a number"),
        ("x = 1 / 0", "divides by zero"),
        ("x = (-1) ** 0.5", "not a real number"),
        ("x = (", "not valid Python"),
        ("x = 9**9**9", "too large"),
        ("x = 1e999", "too large"),
        ("x = 1 << 10**12", "BinOp"),
        ("x = '%9999999999d' % 1", "does not combine"),
        ("x = [0] * 10**12", "grows beyond"),
        ("x = 10**30 * ''", "grows beyond"),
        ("x = [[0] * 1000] * 1000", "grows beyond"),
        pytest.param("x = " + "[" * 50 + "]" * 50, "nested", id="nesting"),
    ],
)
def test_errors_name_the_line(read, line, message):
    with memory_below(1 << 25), pytest.raises(UserError, match=f"config.py, line 2: .*{message}"):
        read(f"size = (1, 2)\n{line}\n")


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("a = [1]\n" + "a = [a, a]\n" * 60, id="doubling lists"),
        pytest.param("a = 'x'\n" + "a = a + a\n" * 60, id="doubling text"),
        pytest.param("a = 3\n" + "a = a * a\n" * 60, id="squaring"),
        pytest.param("a = 1\n" + "a = [a]\n" * 2000, id="nesting through names"),
        pytest.param("a = " + "1+" * 30_000 + "1", id="long sum"),
        pytest.param("a = " + "-" * 60_000 + "1", id="many signs"),
        pytest.param("a = " + "9" * 60_000, id="long number"),
        pytest.param("#" * 70_000, id="large file"),
        pytest.param(b"a = 1\0", id="null byte"),
        pytest.param(b"a = '\xff'", id="not UTF-8"),
        pytest.param(b"# coding: hex\na = 1", id="not a text encoding"),
    ],
)
def test_excessive_files_are_refused(read, source):
    with pytest.raises(UserError, match=r"config\.py"):
        read(source)


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        read_python_config(tmp_path / "absent.py")


def test_a_mutated_config_is_refused_or_loads(read):
    pieces = [b"**", b"*", b"**99", b"*10**9", b"-", b"[0]", b",", b"/0", b"None", b"size", b"+model", b"dict()", b"1j"]
    refused = 0
    with memory_below(1 << 25):
        for mutant in mutations(CONFIG.encode(), 1500, seed=5, pieces=pieces):
            try:
                read(mutant)
            except UserError:
                refused += 1
    assert 0 < refused < 1500
