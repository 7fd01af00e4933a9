"""Times one contender, after its imports. The work may return measurements of its own, which then stand."""

import importlib
import json
import resource
import sys
import time
from pathlib import Path


def peak_gb() -> float:
    """This process's highest resident memory. On Linux, `getrusage` would include its parent's before the exec."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


if __name__ == "__main__":
    module, name, data, work, arguments = sys.argv[1:]
    run = getattr(importlib.import_module(module), name)(Path(data), Path(work), **json.loads(arguments))
    start = time.perf_counter()
    result = run()
    measured = {"seconds": time.perf_counter() - start, "peak_gb": peak_gb()}
    Path(work, "measured.json").write_text(json.dumps(measured | (result if isinstance(result, dict) else {})))
