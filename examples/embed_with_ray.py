"""Embed the lines of a text file with MiniLM, over several Ray Data workers that each have one device.

    pip install ".[ray,zoo]" transformers
    python examples/embed_with_ray.py LINES.txt OUTPUT_FOLDER

It starts a cluster on this machine, with a worker for each GPU, and writes Parquet files.
"""

import argparse
import atexit
import itertools
import os
import pickle
import shutil
import tempfile
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps the cluster on the loopback address.

import numpy as np
import ray
from transformers import AutoTokenizer

import anygpu
from anygpu.models import zoo

TOKENIZER = "Xenova/all-MiniLM-L6-v2"


@ray.remote(num_cpus=0)
class Dealer:
    """Gives each new worker the next session. Ray's own GPU accounting knows nothing of Vulkan or OpenCL."""

    def __init__(self, pickled_sessions: list[bytes]) -> None:
        self.turns = itertools.cycle(pickled_sessions)

    def deal(self) -> bytes:
        return next(self.turns)


class Embedder:
    def __init__(self, dealer) -> None:
        # A session pickles as its model and options, and opens its device where it is unpickled.
        self.session = pickle.loads(ray.get(dealer.deal.remote()))
        self.tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        texts = list(batch["text"])
        encoded = self.tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="np")
        ids, mask = encoded["input_ids"], encoded["attention_mask"]
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self.session.run(None, feeds)
        sums = states.sum(1, where=mask[..., None] > 0)
        embeddings = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return {"text": batch["text"], "embedding": embeddings, "device": np.full(len(ids), self.session.device.id)}


def default_devices() -> list[str]:
    """Every GPU of the best device's API, since the other API lists the same GPUs again."""
    found = anygpu.devices()
    api = found[0].id.partition(":")[0] if found else ""
    return [each.id for each in found if each.is_gpu and each.id.startswith(api)] or ["auto"]


def start_local_cluster() -> None:
    """Even with usage reports off, Ray asks cloud metadata services where it is, unless its home folder says."""
    home = tempfile.mkdtemp(prefix="anygpu-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # Compiled kernels stay where they are.
    os.environ["HOME"] = home
    ray.init("local", include_dashboard=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Embed the lines of a text file with MiniLM and Ray Data.")
    parser.add_argument("lines", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", action="append", help="one for each worker; by default, every GPU")
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    if not arguments.lines.is_file():
        parser.error(f"there is no file {str(arguments.lines)!r}")
    devices = arguments.device or default_devices()

    model, _ = zoo.fetch("minilm")
    sessions = [pickle.dumps(anygpu.InferenceSession(model, device, fallback=False)) for device in devices]

    start_local_cluster()
    rows = [{"text": text} for text in arguments.lines.read_text("utf-8").splitlines() if text]
    lines = ray.data.from_items(rows, override_num_blocks=8 * len(devices))
    embedded = lines.map_batches(
        Embedder,
        fn_constructor_args=(Dealer.remote(sessions),),
        compute=ray.data.ActorPoolStrategy(size=len(devices)),
        batch_size=arguments.batch_size,
        num_cpus=0,  # The device does the work.
    )
    embedded.write_parquet(str(arguments.output.absolute()))
    print(f"Wrote {arguments.output}, using {', '.join(devices)}.")


if __name__ == "__main__":
    main()
