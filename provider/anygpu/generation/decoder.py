"""Recognising a decoder: what each of a graph's inputs is for, and which output carries it to the next step."""

from __future__ import annotations

import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.nodes import constant_of

from .interface import Decoder, Role, State, StateKind

GQA = "GroupQueryAttention"
PAST_KEY, PAST_VALUE, SEQLENS_K, TOTAL_LENGTH, COSINES = 3, 4, 5, 6, 7  # Positions among its inputs.
RESHAPING = frozenset(
    {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
COUNTING = frozenset({"Cast", "Gather", "ReduceMax", "ReduceSum", "Reshape", "Shape", "Squeeze", "Sub", "Unsqueeze"})
ROLES: dict[str, Role] = {
    "input_ids": "tokens",
    "ids": "tokens",
    "tokens": "tokens",
    "attention_mask": "mask",
    "mask": "mask",
    "position_ids": "positions",
    "cache_position": "positions",
    "use_cache_branch": "has_past",
    "num_logits_to_keep": "one",
    "logits_to_keep": "one",
}


def describe_decoder(graph: ir.Graph) -> Decoder:
    """Raises an error that says why, if the graph is no decoder."""
    inputs = {str(value.name): value for value in graph.inputs if value.const_value is None}
    tokens = next((value for name, value in inputs.items() if ROLES.get(name) == "tokens"), None)
    if tokens is None:
        raise _no_decoder("it has no input 'input_ids'")
    pasts = [value for name, value in inputs.items() if name not in ROLES]
    logits = logits_of(graph)
    presents = _presents(pasts, [value for value in graph.outputs if value is not logits])
    if untyped := [name for name, value in inputs.items() if value.dtype is None or value.shape is None]:
        raise _no_decoder(f"its input {untyped[0]!r} has no declared type or shape")
    vocabulary = table_rows(tokens) or _last_size(logits)
    if not vocabulary:
        raise _no_decoder("the size of its vocabulary is not declared")
    states = [_state(past, present) for past, present in zip(pasts, presents)]
    masks = [value for name, value in inputs.items() if ROLES.get(name) == "mask"]
    takes_padded_mask = all(state.kind != "growing" for state in states) and all(map(_only_counts, masks))
    axes = [] if takes_padded_mask else [(mask, -1) for mask in masks]
    axes += [(past, state.shape.index(None)) for past, state in zip(pasts, states) if state.kind == "growing"]
    return Decoder(
        inputs=[(name, ROLES[name], *_type_and_rank(value)) for name, value in inputs.items() if name in ROLES],
        logits=str(logits.name),
        states=states,
        vocabulary=vocabulary,
        longest=min(_length_limits(graph), default=None),
        growing_sizes=sorted({str(value.shape[axis]) for value, axis in axes if value.shape}),
        takes_padded_mask=takes_padded_mask,
    )


def logits_of(graph: ir.Graph) -> ir.Value:
    return next((value for value in graph.outputs if value.name == "logits"), graph.outputs[0])


def _no_decoder(reason: str) -> Error:
    return Error(f"the model is not a decoder with a cache: {reason}")


def _type_and_rank(value: ir.Value) -> tuple[str, int]:
    assert value.dtype is not None and value.shape is not None
    return value.dtype.numpy().name, len(value.shape)


def _presents(pasts: list[ir.Value], outputs: list[ir.Value]) -> list[ir.Value]:
    """The output that goes with each past: by name, or else by order."""
    if not pasts:
        raise _no_decoder("it has no inputs for past keys and values")
    by_name = {value.name: value for value in outputs}
    names = [str(past.name).replace("past_key_values", "past").replace("past", "present") for past in pasts]
    if all(name in by_name for name in names):
        return [by_name[name] for name in names]
    if len(outputs) == len(pasts) and all(past.dtype == each.dtype for past, each in zip(pasts, outputs)):
        return outputs
    unknown = next(past for past, name in zip(pasts, names) if name not in by_name)
    raise _no_decoder(f"no output gives the next value of its input {unknown.name!r}")


def _state(past: ir.Value, present: ir.Value) -> State:
    assert past.shape is not None
    shape = [size if isinstance(size, int) and size >= 0 else None for size in past.shape]
    kind: StateKind = "growing"
    window = 0
    if attention := attention_of(past):
        kind = "fixed"
        shape = [1, attention.attributes.get_int("kv_num_heads"), shape[2], shape[3] or cached_head_size(attention)]
        if attention.attributes.get_int("sliding_window_cache"):
            window = attention.attributes.get_int("local_window_size", 0)
    for axis, size in enumerate(past.shape):
        if shape[axis] is None and (axis == 0 or "batch" in str(size).lower()):
            shape[axis] = 1
    if shape.count(None) > 1:
        raise _no_decoder(f"its input {past.name!r} has more dynamic sizes than a batch and a length: {past.shape}")
    if None not in shape and (not attention or window):
        kind = "recurrent"
    return State(str(past.name), str(present.name), kind, _type_and_rank(past)[0], shape, window)


def attention_of(past: ir.Value) -> ir.Node | None:
    """The GroupQueryAttention node whose cache this is."""
    readers = [node for node, at in past.uses() if node.op_type == GQA and at in (PAST_KEY, PAST_VALUE)]
    is_cache = len(past.uses()) == 1 and past.shape is not None and len(past.shape) == 4
    return readers[0] if readers and is_cache else None


def cached_head_size(attention: ir.Node) -> int | None:
    """The last size of a GroupQueryAttention node's cache, which onnxruntime-genai's builder leaves symbolic."""
    query, key, *_ = attention.inputs
    heads = attention.attributes.get_int("num_heads", 0)
    if key is None or not key.name:
        heads += 2 * attention.attributes.get_int("kv_num_heads", 0)
    width = _last_size(query) if query else None
    if not width or heads < 1:
        return None
    per_element = 2 if attention.attributes.get_int("kv_cache_bit_width") == 4 else 1
    return width // heads // per_element


def _last_size(value: ir.Value) -> int | None:
    """As declared, or as the projection that the value comes from has it."""
    if value.shape and isinstance(size := value.shape[-1], int) and size > 0:
        return size
    node = value.producer()
    if node is None:
        return None
    if node.op_type in ("MatMulNBits", "MatMulBnb4"):
        return node.attributes.get_int("N")
    source = {"MatMul": 1, "Add": 0, "Cast": 0, "Identity": 0, "RotaryEmbedding": 0}.get(node.op_type)
    operand = None if source is None else node.inputs[source]
    return _last_size(operand) if operand else None


def table_rows(value: ir.Value) -> int | None:
    """The length of the shortest table that this value indexes, as token ids index embeddings."""
    lengths = []
    for node, position in value.uses():
        table = node.inputs[0]
        if node.op_type in ("Gather", "GatherElements", "GatherBlockQuantized") and position == 1 and table:
            shape = table.shape or getattr(constant_of(table), "shape", None)
            axis = node.attributes.get_int("axis", node.attributes.get_int("gather_axis", 0))
            lengths.append(shape[axis] if shape and -len(shape) <= axis < len(shape) else None)
        elif node.op_type in RESHAPING and position == 0:
            lengths.append(table_rows(node.outputs[0]))
    return min((each for each in lengths if isinstance(each, int)), default=None)


def _length_limits(graph: ir.Graph) -> list[int]:
    """The lengths of the tables of positions, and of the caches whose size is fixed."""
    limits = [table_rows(value) for value in graph.inputs if ROLES.get(str(value.name)) == "positions"]
    for node in graph:
        if node.op_type == GQA:
            places = {COSINES: 0} if node.attributes.get_int("sliding_window_cache") else {COSINES: 0, PAST_KEY: 2}
            for position, value in enumerate(node.inputs):
                if position in places and value and value.shape and len(value.shape) > places[position]:
                    limits.append(value.shape[places[position]])  # type: ignore[arg-type]
    return [limit for limit in limits if isinstance(limit, int) and limit > 0]


def _only_counts(value: ir.Value, is_size: bool = False) -> bool:
    """Whether a mask gives nothing but GroupQueryAttention's lengths, and its own size only the upper bound."""
    for node, position in value.uses():
        if node.op_type == GQA:
            if position != TOTAL_LENGTH and (is_size or position != SEQLENS_K):
                return False
        elif node.op_type not in COUNTING or not _only_counts(node.outputs[0], is_size or node.op_type == "Shape"):
            return False
    return True
