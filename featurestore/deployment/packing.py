"""A pipeline within a model's data folder. Each file there is one request to a server, so many become one archive."""

from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from featurestore.deployment.bundle import Bundle

_FOLDER, _ARCHIVE = "pipeline", "pipeline.zip"
_MOST_LOOSE_TABLES = 4


def pack(bundle: Bundle, data: Path) -> None:
    if len(bundle.index.parameters) <= _MOST_LOOSE_TABLES:
        bundle.save(data / _FOLDER)
        return
    data.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="featurestore-") as folder, ZipFile(data / _ARCHIVE, "w") as archive:
        bundle.save(Path(folder))
        for path in sorted(Path(folder).rglob("*.*")):
            archive.write(path, path.relative_to(folder))


def unpack(data: Path) -> Bundle:
    if not (data / _ARCHIVE).exists():
        return Bundle.load(data / _FOLDER)
    with TemporaryDirectory(prefix="featurestore-") as folder, ZipFile(data / _ARCHIVE) as archive:
        archive.extractall(folder)
        bundle = Bundle.load(Path(folder))
        # A table is kept once it has been read, and the files are about to go.
        bundle.plan.to_json(lambda table: table.rows)
    return bundle
