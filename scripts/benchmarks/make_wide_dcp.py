"""Write a distributed checkpoint with as many chunks as a Llama with Adam has on many ranks. The chunks are tiny.

`.metadata` is a pickle of torch's own classes. A 405 B Llama has 126 layers. Needs torch.
"""

import argparse
import gc
import io
import os
import pickle
from pathlib import Path

import torch
from make_large_checkpoint import llama_shapes
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.filesystem import _StorageInfo

ROWS, COLUMNS = 16, 4


def write(out: Path, ranks: int, layers: int) -> None:
    names = list(llama_shapes(COLUMNS, layers, 1))
    paths = {f"model.{name}": ("model", name) for name in names}
    for moment in ("exp_avg", "exp_avg_sq"):
        paths |= {f"optimizer.state.{name}.{moment}": ("optimizer", "state", name, moment) for name in names}
    properties, whole = described.TensorProperties(torch.float32), torch.Size((ranks * ROWS, COLUMNS))
    tensors, places = {key: described.TensorStorageMetadata(properties, whole, []) for key in paths}, {}
    out.mkdir(parents=True)
    for rank in range(ranks):
        saved, file = io.BytesIO(), f"__{rank}_0.distcp"
        torch.save(torch.full((ROWS, COLUMNS), float(rank)), saved)
        chunk = saved.getvalue()
        (out / file).write_bytes(chunk * len(paths))
        # The coordinator gathers each rank's records, so no two share a string or a size.
        for index, key in enumerate(pickle.loads(pickle.dumps(list(paths)))):
            corner = (rank * ROWS, 0)
            tensors[key].chunks.append(described.ChunkStorageMetadata(torch.Size(corner), torch.Size((ROWS, COLUMNS))))
            places[described.MetadataIndex(key, corner, rank)] = _StorageInfo(file, index * len(chunk), len(chunk))
    with open(out / ".metadata", "wb") as index_file:
        pickle.dump(described.Metadata(tensors, planner_data=paths, storage_data=places), index_file)
    print(f"{out}: {len(places):,} chunks, .metadata of {(out / '.metadata').stat().st_size:,} bytes", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=13)
    args = parser.parse_args()
    gc.disable()
    write(args.out, args.ranks, args.layers)
    os._exit(0)  # freeing millions of objects takes longer than making them
