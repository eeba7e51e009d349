"""Recipes for models that are exported from PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .inputs import SENTENCES, SPEECH_RATE, Inputs, photo, speech
from .sources import from_hub


def _seeded_torch() -> Any:
    import torch

    torch.manual_seed(0)
    return torch


def _export(
    net: Any, path: Path, inputs: Inputs, outputs: Sequence[str], call: Callable[..., Any] | None = None, **options: Any
) -> Inputs:
    """Export call(net, *tensors), by default net(*tensors), as one file."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *tensors: Any) -> Any:
            return call(self.net, *tensors) if call else self.net(*tensors)

    names: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs)}
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(Wrapper().eval(), tensors, str(path), external_data=False, verbose=False, **names, **options)
    return inputs


def _calibrate(net: Any, images: np.ndarray) -> None:
    """Give a network with random weights real BatchNorm statistics.

    With the defaults, activations vanish or explode, and a comparison of the outputs would prove nothing.
    """
    import torch

    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.train()
    with torch.no_grad():
        net(torch.from_numpy(images))


def resnet50(path: Path) -> Inputs:
    """torchvision's architecture with timm's pretrained weights, whose tensors have the same names."""
    from safetensors.torch import load_file
    from torchvision import models

    net = models.resnet50()
    net.load_state_dict(load_file(from_hub("timm/resnet50.a1_in1k", "model.safetensors")))
    return _export(net, path, {"image": photo(224, 224)}, ["logits"])


def mobilenet_v3_small(path: Path) -> Inputs:
    from torchvision import models

    torch = _seeded_torch()
    net = models.mobilenet_v3_small().eval()
    _calibrate(net, photo(224, 224, batch=8))
    shapes = (({0: torch.export.Dim("batch")},),)
    return _export(net, path, {"image": photo(224, 224, batch=2)}, ["logits"], dynamic_shapes=shapes)


def raft_small(path: Path) -> Inputs:
    from torchvision.models import optical_flow

    _seeded_torch()
    first = photo(128, 160)
    inputs = {"first": first, "second": np.roll(first, (2, 3), (2, 3))}
    return _export(
        optical_flow.raft_small(), path, inputs, ["flow"], lambda net, a, b: net(a, b, num_flow_updates=3)[-1]
    )


def whisper_tiny_encoder(path: Path) -> Inputs:
    from transformers import WhisperFeatureExtractor, WhisperModel

    features = WhisperFeatureExtractor()(speech(), sampling_rate=SPEECH_RATE, return_tensors="np").input_features
    net = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return _export(
        net, path, {"input_features": features}, ["last_hidden_state"], lambda net, x: net(x).last_hidden_state
    )


def distilgpt2_kv(path: Path) -> Inputs:
    """Two new tokens after a real cache of seven. Both lengths are dynamic."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    def step(net: Any, ids: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
            cache.update(key, value, layer)
        logits = net(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    torch = _seeded_torch()
    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(SENTENCES[0], return_tensors="pt").input_ids[:, :9]
    with torch.no_grad():
        _, *past = step(net, ids[:, :7], torch.ones_like(ids[:, :7]))
    names = [f"{layer}.{kind}" for layer in range(net.config.n_layer) for kind in ("key", "value")]
    inputs = {"input_ids": ids[:, 7:].numpy().copy(), "attention_mask": np.ones((1, 9), np.int64)}
    inputs |= {f"past.{name}": tensor.contiguous().numpy() for name, tensor in zip(names, past)}
    shapes = ({1: "new"}, {1: "total"}, *[{2: "past"}] * len(past))
    outputs = ["logits", *(f"present.{name}" for name in names)]
    return _export(net, path, inputs, outputs, step, dynamic_shapes=(shapes,))


def rtdetr(path: Path) -> Inputs:
    """A small RT-DETR with random weights: deformable attention and query selection."""
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    def detect(net: Any, image: Any) -> tuple[Any, Any]:
        result = net(image)
        return result.logits, result.pred_boxes

    torch = _seeded_torch()
    backbone = RTDetrResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 64, 128], depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    config = RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        num_labels=8,
        encoder_in_channels=[32, 64, 128],
        encoder_hidden_dim=64,
        encoder_ffn_dim=128,
        d_model=64,
        decoder_in_channels=[64] * 3,
        decoder_ffn_dim=128,
        decoder_layers=2,
        num_queries=30,
    )
    net = RTDetrForObjectDetection(config).eval()
    for weight in net.parameters():  # The stock initialisation zeroes the offsets and the box heads.
        if weight.ndim == 2:
            torch.nn.init.xavier_uniform_(weight)
    _calibrate(net, photo(256, 256, batch=4))
    return _export(net, path, {"pixel_values": photo(256, 256)}, ["logits", "boxes"], detect)


RECIPES = (resnet50, mobilenet_v3_small, raft_small, rtdetr, whisper_tiny_encoder, distilgpt2_kv)
