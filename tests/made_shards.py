"""Tar shards in WebDataset's layout."""

import io
import tarfile
from pathlib import Path


def write_tar(path, members):
    """Each member is a name with its bytes or its text, or a `TarInfo`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info, data = tarfile.TarInfo(member[0]), member[1].encode() if isinstance(member[1], str) else member[1]
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def pack(folder, destination, per_shard):
    """Packs a folder's files, each shard's backwards, and returns the pattern of the shards' names."""
    files = sorted(Path(folder).iterdir())
    keys = sorted({file.name.partition(".")[0] for file in files})
    for number, first in enumerate(range(0, len(keys), per_shard)):
        own = [file for file in files[::-1] if file.name.partition(".")[0] in keys[first : first + per_shard]]
        write_tar(destination / f"part-{number:03d}.tar", [(file.name, file.read_bytes()) for file in own])
    return f"part-{{000..{number:03d}}}.tar"
