"""Make the cases of a list such as cases.json: python run_cases.py cases.json CORPUS --device cpu|cuda

A case's "libs" are put first on its path. Each is a folder NAME-VERSION under --libs, made with
    DS_BUILD_OPS=0 pip install --no-deps --target LIBS/NAME-VERSION NAME==VERSION
A case with a "torch" entry is made only when this script runs on that major version of torch.
All ranks run on one host and talk over gloo on 127.0.0.1. On CUDA they share GPU 0.
"""

import argparse
import concurrent.futures
import fnmatch
import importlib.metadata
import json
import multiprocessing
import os
import pathlib
import queue
import runpy
import shutil
import sys
import threading
import time

HERE = pathlib.Path(__file__).resolve().parent
GENERATORS = {"hf": "hf", "lightning": "lightning", "old": "engine", "cuda": "engine", "dcp": "dcp"}
FORKS = multiprocessing.get_context("forkserver")  # so that torch is imported once, not once a rank
FORKS.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.elastic.agent.server.api"])
STARTING = threading.Lock()  # multiprocessing polls all its children whenever it starts one


def rank_main(script, folder, log, libs, env):
    os.chdir(folder)
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.path[:0] = [*libs, str(HERE)]
    sys.argv = [script.name]
    runpy.run_path(str(script), run_name="__main__")


def make(name, spec, args, port):
    folder, log = args.corpus.resolve() / name, args.logs.resolve() / f"{name}.log"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    log.write_text("")
    script = HERE / f"make_{GENERATORS[name.split('-')[0]]}_cases.py"
    libs = [str(args.libs.resolve() / lib) for lib in spec.get("libs", [])]
    env = {
        "CASE_SPEC": json.dumps(spec),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(spec["world_size"]),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    native_cpu = spec["device"] == "cpu" and not spec.get("cpu_stand_in")
    if native_cpu:
        env["DS_ACCELERATOR"] = "cpu"
    ranks = []
    for rank in range(spec["world_size"]):
        mine = dict(env, RANK=str(rank), LOCAL_RANK=str(rank if native_cpu else 0))
        ranks.append(FORKS.Process(target=rank_main, args=(script, folder, log, libs, mine)))
    with STARTING:
        for process in ranks:
            process.start()
    deadline = time.monotonic() + args.timeout
    while time.monotonic() < deadline:
        with STARTING:
            codes = [process.exitcode for process in ranks]
        if None not in codes or any(codes):
            break
        time.sleep(0.2)
    with STARTING:
        for process in ranks:
            process.kill()
            process.join()
    made = (folder / "case.json").exists()
    if not made:
        shutil.rmtree(folder)
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=pathlib.Path)
    parser.add_argument("corpus", type=pathlib.Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True, help="make the cases listed for it")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of case names")
    parser.add_argument("--libs", type=pathlib.Path, default=pathlib.Path("libs"))
    parser.add_argument("--logs", type=pathlib.Path, default=pathlib.Path("logs"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--port", type=int, default=29640, help="first of --jobs ports")
    parser.add_argument("--timeout", type=float, default=180, help="seconds a case")
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1")
    args.logs.mkdir(parents=True, exist_ok=True)
    ports = queue.Queue()
    for port in range(args.port, args.port + args.jobs):
        ports.put(port)

    def job(item):
        port, start = ports.get(), time.monotonic()
        made = make(*item, args, port)
        ports.put(port)
        print(f"{'made  ' if made else 'FAILED'} {item[0]} ({time.monotonic() - start:.0f} s)", flush=True)
        return made

    torch_version = importlib.metadata.version("torch")
    chosen = [
        (name, spec)
        for name, spec in json.loads(args.cases.read_text()).items()
        if spec["device"] == args.device
        and spec.get("torch", "2")[0] == torch_version[0]
        and any(fnmatch.fnmatch(name, p) for p in args.only)
    ]
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all(list(pool.map(job, chosen))) else 1


if __name__ == "__main__":
    sys.exit(main())
