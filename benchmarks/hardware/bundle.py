"""Pack the report, nybble and its dependencies into one archive that needs no network.

It runs on the system and the version of Python that packed it, so use `python3.12` for that one.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_NAME = "nybble-report"
_MOST_BYTES = 50_000_000
_LAUNCHER = """#!/bin/sh
# Options go to the report. PYTHON names the interpreter.
here=$(cd "$(dirname "$0")" && pwd)
python=${{PYTHON:-$(command -v python{version} || command -v python3)}}
if ! "$python" -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "{version}")'; then
    echo "This bundle needs Python {version}. Set PYTHON to its path." >&2
    exit 1
fi
# These keep the machine's own packages out.
exec env PYTHONPATH="$here/packages" PYTHONSAFEPATH=1 "$python" -S -m benchmarks.hardware "$@"
"""


def pack(requirement: str, output: Path) -> None:
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        folder = Path(scratch, _NAME)
        packages = folder / "packages"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--target", packages, requirement], check=True)
        for part in "hardware", "shaped":
            source, caches = _ROOT / "benchmarks" / part, shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, packages / "benchmarks" / part, ignore=caches)
        shutil.rmtree(packages / "bin")  # Its scripts name this machine's interpreter.
        launcher = folder / "report"
        launcher.write_text(_LAUNCHER.format(version="{}.{}".format(*sys.version_info)))
        launcher.chmod(0o755)
        with tarfile.open(archive := Path(scratch, "archive"), "w:xz", preset=3) as tar:
            tar.add(folder, _NAME)
        if (n_bytes := archive.stat().st_size) >= _MOST_BYTES:
            raise SystemExit(f"The bundle has {n_bytes:,} bytes, but must be under 50 MB.")
        archive.replace(output)
    print(f"Wrote {n_bytes / 1e6:.1f} MB to {output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=f"{_NAME}.tar.xz")
    parser.add_argument("--wheel", type=Path, help="of nybble; by default this checkout is built")
    arguments = parser.parse_args()
    if not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output.parent} is no folder. Create it first.")
    try:
        pack(f"{(arguments.wheel or _ROOT).resolve()}[gpu]", arguments.output)
    except subprocess.CalledProcessError:
        raise SystemExit("pip could not install nybble, for the reason above.") from None


if __name__ == "__main__":
    main()
