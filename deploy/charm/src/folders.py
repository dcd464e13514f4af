"""Writes that the running gateway never sees half of, and that touch nothing that is already right."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

# The pack script puts the project's systemd files, alert rules and dashboard here.
CHARM = Path(__file__).parent.parent

# A user and a group.
Owner = tuple[int, int]
UNCHANGED: Owner = (-1, -1)


def read_file(path: Path) -> str:
    """Empty if it is missing. Line ends stay as they are."""
    return path.read_bytes().decode(errors="replace") if path.is_file() else ""


def read_folder(folder: Path) -> dict[str, str]:
    return {path.name: read_file(path) for path in folder.glob("[!.]*") if path.is_file()}


def holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def write_file(path: Path, content: bytes, owner: Owner = UNCHANGED, mode: int = 0o600) -> bool:
    """Returns whether it changed."""
    if holds(path, content):
        # A command that ran as root may have written it.
        if owner not in (UNCHANGED, (path.stat().st_uid, path.stat().st_gid)):
            os.chown(path, *owner)
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(content)
        file.flush()
        os.fchown(file.fileno(), *owner)
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
    os.replace(file.name, path)
    return True


def write_folder(folder: Path, files: Mapping[str, str], owner: Owner = UNCHANGED) -> bool:
    """Makes these its only files, and returns whether it changed."""
    folder.mkdir(mode=0o700, exist_ok=True)
    os.chown(folder, *owner)
    # Backwards, so that a signing key is there before keys.json names it.
    written = [write_file(folder / name, files[name].encode(), owner) for name in sorted(files, reverse=True)]
    stale = [path for path in folder.glob("[!.]*") if path.is_file() and path.name not in files]
    for path in stale:
        path.unlink()
    return any(written) or bool(stale)


def remove(*paths: Path) -> None:
    """Files, links and whole folders, if they exist."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
