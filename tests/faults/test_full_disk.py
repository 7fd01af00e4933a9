"""Each library that writes meets a real limit on the size of a file."""

import shutil
import subprocess
import sys

import pytest

from tests.storage.project import write_project

pytestmark = pytest.mark.slow

SCRIPT = """
import resource
from featurestore import FeatureStore, FeatureStoreError
from featurestore.build.job import start_job

store = FeatureStore(memory_limit="100MB", threads=1)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    with start_job(store._backend) as job:
        {work}
except FeatureStoreError as error:
    print(error)
"""
SPILL = "job.resources.cursor.execute('CREATE TEMP TABLE t AS SELECT hash(i) FROM range(50000000) t(i)')"
REGISTER = "store.register('features.yaml')"


@pytest.mark.parametrize(
    ("work", "rows", "reason"),
    [(SPILL, 1, "File too large"), (REGISTER, 50_000, "File too large"), (REGISTER, 1, "cannot use the registry")],
    ids=["duckdb", "arrow", "sqlite"],
)
def test_a_full_disk_is_one_of_our_errors_and_leaves_nothing(work, rows, reason, tmp_path):
    write_project(tmp_path)
    (tmp_path / "rows.csv").write_text(
        "id,at,x,city\n" + "".join(f"{n},2024-01-10,{n**3 % 99_991},a\n" for n in range(rows))
    )
    before = set(tmp_path.iterdir())
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(work=work)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert reason in done.stdout and str(tmp_path / ".featurestore") in done.stdout
    assert set(tmp_path.iterdir()) == before


FILL = """
import contextlib, pathlib, shutil
from featurestore import FeatureStore, FeatureStoreError

store = FeatureStore("disk/store")
store.register("features.yaml")
small, large = store.build("small").build, store.build("large").build
shutil.rmtree("disk/store/cache")
with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as filler:
    while True:
        filler.write(bytes(4096))
assert shutil.disk_usage("disk").free == 0
try:
    store.build("large", as_of="2024-01-15")
except FeatureStoreError as error:
    print(error)
store = FeatureStore("disk/store")
assert store.gc(delete=large).deleted_builds == [large]
assert [each.build for each in store.list("builds")] == [small]
assert shutil.disk_usage("disk").free > 0
pathlib.Path("disk/filler").unlink()
assert store.verify().ok
"""


def test_gc_deletes_a_build_with_no_bytes_free(tmp_path):
    """The disk is a small one in memory, mounted where only the test's own process sees it."""
    write_project(tmp_path)
    (tmp_path / "disk").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    done = subprocess.run([*mounted, sys.executable, "-c", FILL], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "No space left on device" in done.stdout
