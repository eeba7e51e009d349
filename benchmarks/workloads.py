"""The speed yardsticks: each is a torch module and its inputs, exported to ONNX once."""

import tempfile
from pathlib import Path

import networks
import numpy as np
import torch
import torch.nn.functional as F
import torchvision.models as tv

FOLDER = Path(tempfile.gettempdir(), "anygpu-workloads")


class Call(torch.nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *inputs):
        return self.function(self.inner, *inputs) if self.inner else self.function(*inputs)


def warp(x, flow):
    height, width = x.shape[2:]
    dx, dy = torch.tanh(flow).split(1, 1)
    xs = torch.arange(width, device=x.device, dtype=x.dtype) * (2 / (width - 1)) - 1
    ys = torch.arange(height, device=x.device, dtype=x.dtype) * (2 / (height - 1)) - 1
    grid = torch.stack([xs[None, None, :] + 0.02 * dx[:, 0], ys[None, :, None] + 0.02 * dy[:, 0]], -1)
    return F.normalize(F.grid_sample(x, grid, align_corners=True), dim=1)


def bert(width, layers, batch, length):
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=width, num_hidden_layers=layers, num_attention_heads=12, intermediate_size=4 * width
    )
    encoder = BertModel(config, add_pooling_layer=False)
    model = Call(lambda net, ids, mask: net(input_ids=ids, attention_mask=mask).last_hidden_state, encoder)
    return model, (torch.randint(0, 30000, (batch, length)), torch.ones(batch, length, dtype=torch.long))


def vit(batch):
    model = tv.vit_b_16()
    torch.nn.init.normal_(model.heads.head.weight, std=0.02)  # torchvision starts it at zero.
    return model, images(batch)


def whisper_encoder():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048)
    config._attn_implementation = "sdpa"
    return Call(lambda net, x: net(x).last_hidden_state, WhisperEncoder(config)), (torch.randn(1, 80, 3000),)


def segformer(batch, size):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150))
    return Call(lambda net, x: net(x).logits, model), images(batch, size)


def deeplab(batch, size):
    model = tv.segmentation.deeplabv3_resnet50(weights_backbone=None)
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):  # Random residual branches of full strength amplify each pixel's rounding.
            torch.nn.init.constant_(weight, 0.2)
    return Call(lambda net, x: net(x)["out"], model), images(batch, size)


def unet(batch, size):
    return networks.UNet(), (torch.randn(batch, 4, size, size), torch.randn(batch, 320), torch.randn(batch, 77, 768))


def lstm(steps, batch, width):
    model = torch.nn.LSTM(width, width, num_layers=2, bidirectional=True)
    return Call(lambda net, x: net(x)[0], model), (torch.randn(steps, batch, width),)


def raft():
    model = Call(lambda net, a, b: net(a, b, num_flow_updates=12)[-1], tv.optical_flow.raft_small())
    return model, tuple(torch.rand(1, 3, 368, 496) * 2 - 1 for _ in range(2))


def images(batch, size=224):
    return (torch.randn(batch, 3, size, size),)


def block():
    return torch.randn(8, 64, 256, 256)


def square():
    return torch.randn(4096, 4096)


def grid():
    identity = F.affine_grid(torch.eye(2, 3).repeat(8, 1, 1), (8, 64, 256, 256), align_corners=True)
    return identity + 0.02 * torch.tanh(torch.randn(8, 256, 256, 2))


def steps(start):
    return torch.arange(0, 2**25, dtype=torch.float32, device=start.device)


OPERATORS = {
    "tanh": lambda: (Call(torch.tanh), (block(),)),
    "abs": lambda: (Call(torch.abs), (block(),)),
    "exp": lambda: (Call(torch.exp), (block(),)),
    "sqrt": lambda: (Call(torch.sqrt), (block().abs(),)),
    "rsqrt": lambda: (Call(torch.rsqrt), (block().abs() + 0.1,)),
    "range": lambda: (Call(steps), (torch.zeros(1),)),
    "split": lambda: (Call(lambda x: tuple(part.contiguous() for part in x.split(16, 1))), (block(),)),
    "normalize": lambda: (Call(lambda x: F.normalize(x, dim=1)), (block(),)),
    "grid_sample": lambda: (Call(lambda x, g: F.grid_sample(x, g, align_corners=True)), (block(), grid())),
    "warp": lambda: (Call(warp), (torch.randn(1, 32, 540, 960), torch.randn(1, 2, 540, 960))),
    "small": lambda: (Call(lambda x: torch.tanh(x) * 2), (torch.randn(4, 16),)),
}
MODELS = {
    "unet_b1": lambda: unet(1, 64),
    "bert_base_b4": lambda: bert(768, 12, 4, 200),
    "minilm_b1": lambda: bert(384, 6, 1, 128),
    "minilm_b32": lambda: bert(384, 6, 32, 128),
    "upscaler": lambda: (networks.Upscaler(), images(1, 160)),
    "vit_b16_b8": lambda: vit(8),
    "whisper_encoder": whisper_encoder,
    "detector_b1": lambda: (networks.Detector(), images(1, 640)),
    "deeplab_b1": lambda: deeplab(1, 512),
    "resnet50_b1": lambda: (tv.resnet50(), images(1)),
    "resnet50_b32": lambda: (tv.resnet50(), images(32)),
    "swin_t_b8": lambda: (tv.swin_t(), images(8)),
    "segformer_b1": lambda: segformer(1, 512),
    "convnext_tiny_b4": lambda: (tv.convnext_tiny(), images(4)),
    "mobilenet_v2_b32": lambda: (tv.mobilenet_v2(), images(32)),
}
# Models and sizes to which the cost models were not fitted.
OTHER_MODELS = {
    "resnet18_b8": lambda: (tv.resnet18(), images(8, 288)),
    "efficientnet_b0_b16": lambda: (tv.efficientnet_b0(), images(16)),
    "raft_small": raft,
}
RECURRENT = {"lstm_b4": lambda: lstm(200, 4, 256)}
MATMUL = {
    "matmul_4096": lambda: (Call(torch.matmul), (square(), square())),
    "matmul_4096_half": lambda: (Call(torch.matmul), (square().half(), square().half())),
    "linear_4096_half": lambda: (torch.nn.Linear(4096, 4096, bias=False).half(), (square().half(),)),
}
GROUPS = {
    "operators": OPERATORS,
    "models": MODELS,
    "other_models": OTHER_MODELS,
    "recurrent": RECURRENT,
    "matmul": MATMUL,
}
WORKLOADS = {name: make for group in GROUPS.values() for name, make in group.items()}


def build(name):
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name]()
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    if norms:  # Untrained statistics make activations vanish or overflow.
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.eval()
            for norm in norms:
                norm.train()
            model(*images(4))
    return model.eval(), inputs


def export(name):
    """Write FOLDER/name.onnx, its inputs, and the module's weights."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        torch.set_num_threads(2)
        FOLDER.mkdir(exist_ok=True)
        model, inputs = build(name)
        feeds = {f"in{number}": tensor.numpy() for number, tensor in enumerate(inputs)}
        np.savez(path.with_suffix(".npz"), **feeds)
        torch.save(model.state_dict(), path.with_suffix(".pt"))
        options = {"input_names": list(feeds), "opset_version": 18, "external_data": False, "verbose": False}
        # The newer exporter unrolls a recurrent layer into its steps.
        torch.onnx.export(model, inputs, path, dynamo=name not in RECURRENT, **options)
    return path


def load(name):
    """The torch module with the exported weights, the ONNX file, and the inputs."""
    path = export(name)
    model = WORKLOADS[name]()[0].eval()
    model.load_state_dict(torch.load(path.with_suffix(".pt")))
    return model, path, dict(np.load(path.with_suffix(".npz")))
