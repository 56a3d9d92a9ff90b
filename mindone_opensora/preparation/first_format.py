"""Takes over the footage and the model's captions of a folder in format 1, which knew files by name, size and time."""

from collections.abc import Sequence
from pathlib import Path

from mindone_opensora.base.files import value_digest
from mindone_opensora.preparation.analysis import STORE, reply_file
from mindone_opensora.preparation.footage import Footage
from mindone_opensora.preparation.state import Source, State
from mindone_opensora.preparation.tables import table_path


def _scores_folder(footage: Footage, output: Path, border_level: int) -> Path:
    status = footage.path.stat()
    return output / STORE / value_digest([1, footage.name, status.st_size, status.st_mtime_ns, border_level])[:24]


def adopt_first_format(state: State, files: Sequence[Footage], output: Path, border_level: int) -> None:
    """Scores that were stored for a file prove that it is the same, even if the footage's folder has been renamed."""
    unknown = [source for source in state.sources.values() if source.content is None]
    if not unknown:
        return
    paths = {table_path(footage.path, output) for footage in files}
    moved: dict[str, Source] = {}  # by each ending of the path; the shortest path wins
    for source in sorted((each for each in unknown if each.path not in paths), key=lambda each: -len(each.path)):
        parts = source.path.split("/")
        moved.update({"/".join(parts[first:]): source for first in range(len(parts))})
    for footage in (footage for footage in files if footage.path.is_file()):
        folder = _scores_folder(footage, output, border_level)
        if footage.name in moved and folder.is_dir():
            moved[footage.name].content = footage.content
        for reply in folder.glob("*.txt"):
            target = reply_file(output / STORE, footage, reply.stem)
            target.parent.mkdir(exist_ok=True)
            reply.replace(target)
    state.save(output)  # before the old scores are removed
