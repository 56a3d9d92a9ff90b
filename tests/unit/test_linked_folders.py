"""A folder that a link also leads to is read once."""

from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.table import read_table


def test_a_link_to_a_neighbour_adds_no_clip_except_for_a_run_that_began_with_it(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2/a.mp4").touch()
    (tmp_path / "v2/a.txt").write_text("a lake")
    (tmp_path / "latest").symlink_to("v2")
    assert read_table(DataConfig(csv_path=str(tmp_path))).names == ["v2/a.mp4"]
    assert read_table(DataConfig(csv_path=str(tmp_path), data_rules=1)).names == ["latest/a.mp4", "v2/a.mp4"]
