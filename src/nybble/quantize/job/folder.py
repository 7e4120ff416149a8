"""The work folder beside the output: who may use it, for which job, and when it goes."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from nybble.errors import InputError, OptionError, ResourceError
from nybble.machine import format_bytes
from nybble.machine.files import flush, flush_names
from nybble.quantize.job.store import reading
from nybble.quantize.job.terms import FORMAT, Terms

_LOCK = "nybble.lock"
_LOCK_WAIT_S = 0.5


class WorkFolder:
    def __init__(self, output: Path) -> None:
        self.path = Path(f"{output}.partial")
        self.text = self.path / "text.npy"
        self.mix = self.path / "mix.json"  # It holds the types that --size chose.
        self.stages = self.path / "stages"
        self.receipt = self.path / "written"  # It holds the output's fingerprint.
        self.scratch = self.path / "scratch"  # Each run empties it.
        self._terms = self.path / "terms.json"
        self.is_done = False

    def check_apart(self, inputs: Iterable[Path]) -> None:
        for path in inputs:
            if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path)):
                raise OptionError(
                    f"The job would work in {self.path}, which holds its input. "
                    "Choose another output."
                )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Create and lock the folder. It is removed afterwards, unless it holds work to resume."""
        lock = self._lock()
        try:
            self.saved_terms()  # A folder of a newer format is refused before it is touched.
            try:
                if not self._has_work():
                    self._empty()
                self.empty_scratch()
                yield
            except OSError as error:
                raise self._cannot_write(error) from None
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)
                if self.is_done or not self._has_work():
                    self._remove(lock)
        finally:
            lock.release()

    def bind(self, terms: Terms, old: Terms) -> None:
        """Record `terms`. Raises InputError if they differ from `old`, those of the saved work."""
        if changes := [_earlier(name, old) for name in terms if old.get(name) != terms[name]]:
            raise InputError(
                f"{self.path} holds work from a run with {' and '.join(changes)}. Go back to that "
                "to resume, delete that folder to start again, or choose another output."
            )
        if self.saved_terms() != terms:
            self.save(self._terms, lambda path: path.write_text(json.dumps(terms)))

    def save(self, path: Path, write: Callable[[Path], object]) -> None:
        draft = self.scratch / path.name
        write(draft)
        flush(draft)
        draft.replace(path)
        flush_names(self.path)

    def empty_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)

    def check_space(self, n_bytes: int) -> None:
        """For a job that takes `n_bytes` at its peak, with what it has saved already."""
        needed = n_bytes - sum(file.stat().st_size for file in self.stages.rglob("*.np?"))
        if needed > (free := shutil.disk_usage(self.path).free):
            raise ResourceError(
                f"The job needs {format_bytes(needed)} in {self.path.absolute().parent}, but "
                f"{format_bytes(free)} is free. Free some space, or put the output on another disk."
            )

    def _lock(self) -> BaseFileLock:
        try:
            with suppress(FileExistsError):
                self.path.mkdir()
            names = os.listdir(self.path) if self.path.is_dir() else None
            if names is None or (names and _LOCK not in names and not self._has_work()):
                raise InputError(
                    f"{self.path} is in the way, and is not the work of nybble quantize. Move it, "
                    "or choose another output."
                )
            lock = FileLock(self.path / _LOCK)
            lock.acquire(timeout=_LOCK_WAIT_S)
        except Timeout:
            raise ResourceError(
                f"Another run is using {self.path}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            raise self._cannot_write(error) from None
        return lock

    def saved_terms(self) -> Terms | None:
        if not self._terms.exists():
            return None
        with reading(self._terms):
            terms = dict(json.loads(self._terms.read_bytes()))
        if terms.get("format", 1) > FORMAT:
            raise InputError(
                f"{self.path} has format {terms['format']}, and this nybble reads up to {FORMAT}. "
                "Upgrade nybble to resume it, or choose another output."
            )
        return terms

    def _remove(self, lock: BaseFileLock) -> None:
        with suppress(OSError):
            self._empty()
            if os.name == "nt":
                lock.release()  # Windows does not remove an open file.
            for file in self.path.glob(f"{_LOCK}*"):  # Format 1 had a journal beside its lock.
                file.unlink()
            self.path.rmdir()

    def _has_work(self) -> bool:
        saved = [self.text, self.mix, *self.stages.glob("state.*")]
        return self._terms.exists() and any(path.exists() for path in saved)

    def _empty(self) -> None:
        """Only of what a run puts there. The terms go first, so a kill leaves nothing trusted."""
        for file in (self._terms, self.text, self.mix, self.receipt):
            file.unlink(missing_ok=True)
        for folder in (self.stages, self.scratch):
            if folder.exists():
                shutil.rmtree(folder)

    def _cannot_write(self, error: Exception) -> ResourceError:
        return ResourceError(
            f"Cannot write in {self.path}: {getattr(error, 'strerror', None) or error}. Free some "
            "disk space or mend the folder, then run the same command to resume."
        )


def _earlier(name: str, terms: Terms) -> str:
    if not name.startswith("--"):
        return "another model or adapter" if name == "model" else f"another {name}"
    return f"no {name}" if terms.get(name) is None else f"{name} {terms[name]}"
