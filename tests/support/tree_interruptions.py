"""Stops `publish_tree` at each of its file operations in turn. A script, since a small process forks quickly.

Usage: tree_interruptions.py FOLDER PLAN. Run `n` works on FOLDER/n/out, a copy of FOLDER/start/out.
Prints the number of the first run that ended by itself.
"""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.publish import transaction
from ckpt_cli.core.publish.write import WriteOptions, publish_tree
from ckpt_cli.core.stream.output import OutputFile

FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.chmod", "os.truncate")
STOPPED = 9


def run_until(count, to, plan):
    seen = itertools.count()

    def hook(event, _):
        if event in FILE_EVENTS and next(seen) == count:
            if plan["is_kill"]:
                os._exit(STOPPED)
            raise KeyboardInterrupt

    files = [OutputFile.of(name, text.encode()) for name, text in plan["files"].items()]
    if not plan["can_exchange"]:
        transaction.exchange = lambda *_: False
    sys.addaudithook(hook)
    try:
        publish_tree(files, Location(str(to)), [], WriteOptions(force=True, fsync=False))
    except KeyboardInterrupt:
        os._exit(STOPPED)
    os._exit(0)


def main(folder, plan):
    # What it imports on the way would otherwise be opened, and counted, in every run.
    publish_tree([OutputFile.of("latest", b"step1")], Location(str(folder / "first")), [], WriteOptions(fsync=False))
    for count in itertools.count():
        home = shutil.copytree(folder / "start", folder / str(count))
        if not (child := os.fork()):
            run_until(count, home / "out", plan)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != STOPPED:
            print(count)
            sys.exit(code)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
