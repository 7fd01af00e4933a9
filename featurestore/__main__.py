"""The `featurestore` program."""

import atexit
import gc


def run() -> None:
    # A command's libraries make a million objects that live until it ends. Searching them for cycles, as they load and
    # again at exit, would take a fifth of its time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    from featurestore.cli import main

    main(prog_name="featurestore")


if __name__ == "__main__":
    run()
