"""Device memory for one run of a model, against the bound: its weights plus 1.5 times the largest live set.

The live set is that of the tensors which are stored after fusion, with the run's inputs and outputs.
What is counted against it is the peak of all that is allocated at the device interface.
"""

import argparse
import weakref

import numpy as np

import anygpu
from anygpu.execute.plan import Plan
from anygpu_graph.importing.loading import load
from anygpu_graph.importing.weights import weight_bytes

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
    executable, numbers = plan.executable, plan.last_run[1].numbers
    changes = np.zeros(len(executable.dispatches) + 1, np.int64)
    for number, slot in enumerate(executable.slots):
        is_input = number < len(executable.inputs)
        is_output = not is_input and number < executable.first_scratch
        changes[0 if is_input else slot.first] += numbers[slot.bytes]
        changes[-1 if is_output else slot.last + 1] -= numbers[slot.bytes]
    return int(changes.cumsum().max())


def measure(model, feeds, device, precision, dry):
    session, plans = anygpu.InferenceSession(model, device, precision), {}
    engine = session._engine
    totals = count_allocations(engine.device)
    engine.observe = lambda part, frame: isinstance(part, Plan) and plans.setdefault(part, largest_live_set(part))
    if dry:
        engine.device.compile, engine.device.record = lambda *_: (None, b""), lambda commands: None
    session.run(None, feeds)
    stored = sum(weight.nbytes for weight in {weight for plan in plans for weight in plan.executable.weights})
    in_model = weight_bytes(load(model))
    print(f"the model's weights take {in_model / 1e6:.2f} MB, and on the device {stored / 1e6:.2f} MB")
    weights = min(stored, in_model)  # Padding and second layouts count against the bound.
    return weights, max(plans.values(), default=0), max(totals)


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
