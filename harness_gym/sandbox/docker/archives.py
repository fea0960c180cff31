"""Files travel to an engine as tar archives, since it may not share our file system."""

import errno
import hashlib
import io
import os
import posixpath
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from docker.errors import NotFound

_MAX_COPY_BYTES = 2 << 30


@contextmanager
def archive(items: Mapping[str, Path | bytes | None], everyone_reads: bool = False) -> Iterator[IO[bytes]]:
    """By their path in it: files and folders, contents, or None for a new folder that anyone may write.

    All are root's, and links stay links.
    """

    def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mtime = int(member.mtime)
        if everyone_reads:
            member.mode |= 0o555 if member.mode & 0o100 else 0o444
        return member

    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for name, item in items.items():
                if isinstance(item, Path):
                    tar.add(item, name, filter=owned_by_root)
                else:
                    member = tarfile.TarInfo(name)
                    member.size, member.mode = len(item or b""), 0o755
                    if item is None:
                        member.type, member.mode = tarfile.DIRTYPE, 0o777
                    tar.addfile(member, io.BytesIO(item or b""))
        file.seek(0)
        yield file


def copy_between(api: Any, source: str, path: str, target: str, to: str) -> None:
    """From one container to another. Nothing is unpacked on this machine."""
    with tempfile.TemporaryFile() as received, tempfile.TemporaryFile() as renamed:
        try:
            for chunk in api.get_archive(source, path)[0]:
                received.write(chunk)
                if received.tell() > _MAX_COPY_BYTES:
                    raise OSError(errno.EFBIG, f"Larger than {_MAX_COPY_BYTES >> 30} GiB", path)
        except NotFound:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path) from None

        def moved(name: str) -> str:
            return posixpath.join(to, name.partition("/")[2]).strip("/")

        received.seek(0)
        with tarfile.open(fileobj=received) as old, tarfile.open(fileobj=renamed, mode="w") as new:
            for member in old:
                if member.issym() and _may_lead_out(member):
                    continue
                member.mode &= 0o777
                content = old.extractfile(member) if member.isreg() else None
                member.name, member.pax_headers = moved(member.name), {}
                member.linkname = moved(member.linkname) if member.islnk() else member.linkname
                if not member.isdev():
                    new.addfile(member, content)
        renamed.seek(0)
        api.put_archive(target, "/", renamed)


def _may_lead_out(link: tarfile.TarInfo) -> bool:
    """Out of what is copied, as to a verifier's expected output. After a name, ".." could go anywhere."""
    parts = link.linkname.split("/")
    ups = parts.count("..")
    return not parts[0] or parts[:ups] != [".."] * ups or ups >= link.name.count("/")


def digest(root: Path, names: Iterable[str], *more: object) -> str:
    """Of the names, modes and contents of files below `root`, and of `more`."""
    found = hashlib.sha256(ascii(more).encode())
    for name in sorted(names):
        path = root / name
        found.update(
            ascii((name, path.lstat().st_mode, path.is_symlink() and os.fspath(path.readlink()))).encode()
        )
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                found.update(hashlib.file_digest(file, "sha256").digest())
    return found.hexdigest()[:24]
