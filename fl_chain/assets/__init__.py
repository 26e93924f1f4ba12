"""Installs the npm packages that fl-chain needs into the user's cache, on first use. Each folder
here holds the lockfile of one such install."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from fl_chain.errors import SetupError


def npm_modules(name: str, description: str) -> Path:
    """Returns the installed `node_modules` of the lockfile in the folder `name`, and installs it
    first if the cache lacks it. `description` is what messages call it."""
    source = Path(__file__).parent / name
    version = hashlib.sha256((source / "package-lock.json").read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("FL_CHAIN_CACHE") or user_cache_path("fl-chain"))
    target = cache / f"{name}-{version}"
    if not target.exists():
        _install(source, target, description)
    return target


def _install(source: Path, target: Path, description: str) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise SetupError(f"fetching {description} needs npm: install Node.js 20 or later")
    print(f"Fetching {description} into {target} (once)…", file=sys.stderr)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place when whole, so neither a kill nor a second process leaves half an install.
    with tempfile.TemporaryDirectory(dir=target.parent) as staging:
        for file in source.glob("*.json"):
            shutil.copyfile(file, Path(staging, file.name))
        command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
        done = subprocess.run(command, cwd=staging, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = " ".join(done.stderr.split())[:300]
            raise SetupError(f"npm could not fetch {description}; check the network: {cause}")
        try:
            Path(staging, "node_modules").rename(target)
        except OSError:
            if not target.exists():
                raise
