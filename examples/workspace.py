"""What the examples share: a folder to work in, data from installed packages, and the command line."""

import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path


def package_file(package: str, name: str) -> Path:
    """A data file inside an installed package, found without importing it."""
    if not (spec := find_spec(package)):
        sys.exit(f'This example reads its data from {package}. Install it with: pip install ".[examples]"')
    return Path(spec.submodule_search_locations[0], name)


def open_workspace(script: str) -> Path:
    """The folder named on the command line, or `demo/EXAMPLE`, with a fresh copy of the example's definitions."""
    example = Path(script).parent
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else f"demo/{example.name}").resolve()
    (folder / "data").mkdir(parents=True, exist_ok=True)
    shutil.copy(example / "features.yaml", folder)
    return folder


def edit(path: Path, old: str, new: str) -> None:
    """Change a definition, as a person would in an editor."""
    print(f"\n# In {path.name}, '{old}' becomes '{new}'.".replace("\n    ", ", "))
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def featurestore(folder: Path, *arguments: str) -> None:
    """Show a command, and run it on the store in `folder`."""
    print(f"\n$ featurestore {shlex.join(arguments)}", flush=True)
    command = [sys.executable, "-m", "featurestore", "--store", ".featurestore", *arguments]
    subprocess.run(command, cwd=folder, check=True)


def show_mlflow(tracking_uri: str) -> None:
    mlflow = shlex.quote(str(Path(sys.executable).with_name("mlflow")))
    print("\nEach build's parameters and lineage are in MLflow. To open it:")
    print(f"  {mlflow} ui --backend-store-uri {shlex.quote(tracking_uri)}")
