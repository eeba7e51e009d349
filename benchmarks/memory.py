"""Device memory for one run of a model, against the bound: its weights plus 1.5 times the largest live set.

The live set is that of the tensors which are stored after fusion, with the run's inputs and outputs.
What is counted against it is the peak of all that is allocated at the device interface.
"""

import argparse
import weakref

import numpy as np

import anygpu
from anygpu.execute.plan import Plan
from anygpu_graph.symbolic.sizes import value_of

HEADROOM = 1.5


def count_allocations(device):
    """Return a list that gets the total after each allocation."""
    sizes, totals, allocate = weakref.WeakKeyDictionary(), [0], device.allocate

    def counting(size):
        sizes[buffer := allocate(size)] = size
        totals.append(sum(sizes.values()))
        return buffer

    device.allocate = counting
    return totals


def largest_live_set(plan):
    """An input is alive until its last reader, and an output from its first writer on."""
    changes = np.zeros(len(plan.trace.dispatches) + 1, np.int64)
    for storage, (first, last) in plan.lifetimes().items():
        if not storage.weight:
            changes[0 if storage in plan.inputs else first] += value_of(storage.bytes)
            changes[-1 if storage in plan.trace.outputs else last + 1] -= value_of(storage.bytes)
    return int(changes.cumsum().max())


def measure(model, feeds, device, precision, dry):
    session, plans = anygpu.InferenceSession(model, device, precision), set()
    engine = session._engine
    totals = count_allocations(engine.device)
    engine.observe = lambda part, frame: isinstance(part, Plan) and plans.add(part)
    if dry:
        engine.device.compile, engine.device.record = lambda *_: (None, b""), lambda commands: None
    session.run(None, feeds)
    stored = sum({s.weight: int(s.bytes) for plan in plans for s in plan.weights}.values())
    print(f"the model's weights take {session._weight_bytes / 1e6:.2f} MB, and on the device {stored / 1e6:.2f} MB")
    weights = min(stored, session._weight_bytes)  # Padding and second layouts count against the bound.
    return weights, max(map(largest_live_set, plans), default=0), max(totals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs", help="an .npz file")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--dry", action="store_true", help="run no kernel: only for models whose sizes follow no data")
    given = parser.parse_args()
    weights, live, peak = measure(given.model, dict(np.load(given.inputs)), given.device, given.precision, given.dry)
    ratio = (peak - weights) / max(live, 1)
    print(f"allocated {peak / 1e6:.2f} MB: the weights plus {ratio:.2f} times the live set of {live / 1e6:.2f} MB")
    raise SystemExit("that is above the bound" if ratio > HEADROOM else 0)


if __name__ == "__main__":
    main()
