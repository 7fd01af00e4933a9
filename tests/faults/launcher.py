"""Runs commands in real processes, and makes a fault strike each at a chosen step.

It imports everything once and forks, since imports take longer than the commands. Each line of its input is a JSON
list of commands to run at once, and each line of its output is the list of their outcomes.
"""

import errno
import itertools
import json
import os
import resource
import signal
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

from sqlalchemy import Engine, event

from featurestore import FeatureStore
from featurestore.cli import main
from tests.storage.project import write_project

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.fsync", "fcntl.flock", "sqlite3.connect"}


class Saboteur:
    """A step is a call that changes a file, the registry or a bucket. The fault strikes just before step `at`."""

    def __init__(self, fault, at):
        self._fault, self._at, self._is_full = fault, at, False
        self.steps = itertools.count()

    def install(self):
        fsync = os.fsync
        os.fsync = lambda descriptor: (sys.audit("os.fsync"), fsync(descriptor))
        sys.addaudithook(self._audit)
        event.listen(Engine, "before_cursor_execute", self._statement)
        event.listen(Engine, "commit", lambda _: self._step())

    def _audit(self, name, args):
        creates = name == "os.mkdir" or (name == "open" and args[2] & os.O_CREAT)
        creates = creates and not isinstance(args[0], int) and not os.path.lexists(args[0])
        if creates or name in _CHANGES or (name == "http.client.send" and self._is_upload(args[1])):
            self._step()
        if creates and self._is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), args[0])

    def _is_upload(self, data):
        return isinstance(data, bytes) and data.startswith((b"PUT ", b"POST "))

    def _statement(self, _connection, _cursor, statement, *_):
        if not statement.lstrip().startswith(("SELECT", "WITH", "PRAGMA")):
            self._step()

    def _step(self):
        if next(self.steps) != self._at:
            return
        if self._fault == "full":  # the limit reaches what SQLite, Arrow and DuckDB write, which Python cannot see
            self._is_full = True
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        else:
            os.kill(os.getpid(), signal.SIGKILL if self._fault == "kill" else signal.SIGINT)


def run(args, folder, environment, fault=None, at=None):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (saboteur := Saboteur(fault, at)).install()
    try:
        main(args)
    except SystemExit as end:
        return end.code or 0, next(saboteur.steps)


def start(command):
    pipes = [os.pipe() for _ in ("out", "err", "steps")]
    if not (process := os.fork()):
        code = 99
        try:
            os.dup2(pipes[0][1], 1)
            os.dup2(pipes[1][1], 2)
            signal.alarm(150)  # a command that hangs fails its test
            code, steps = run(**command)
            os.write(pipes[2][1], str(steps).encode())
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code)
    for _, end in pipes:
        os.close(end)
    return process, [end for end, _ in pipes]


def wait(process, ends):
    def read(end):
        with os.fdopen(end) as file:
            return file.read()

    out, err, steps = map(read, ends)
    return {"code": os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), "out": out, "err": err, "steps": steps}


def warm_up():
    """Import what the commands import."""
    for module in ("boto3", "sqlalchemy.dialects.postgresql", "psycopg"):
        import_module(module)
    with tempfile.TemporaryDirectory() as folder:
        store = FeatureStore(Path(folder, "store"), tracking="off")
        store.register(write_project(Path(folder)))
        store.publish(store.build("large").build)
        store.gc()


if __name__ == "__main__":
    warm_up()
    for line in sys.stdin:
        started = [start(command) for command in json.loads(line)]
        print(json.dumps([wait(*each) for each in started]), flush=True)
