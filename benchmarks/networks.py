"""Model families that neither torchvision nor transformers has, at their usual widths."""

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    """A diffusion model's residual block, which is told the time step."""

    def __init__(self, inputs, outputs, time_width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.time = nn.Linear(time_width, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(F.silu(time))[:, :, None, None])


class Attention(nn.Module):
    def __init__(self, width, source_width, heads=8):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(source_width, width, bias=False)
        self.value = nn.Linear(source_width, width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x, source=None):
        x = self.norm(x)
        source = x if source is None else source
        projected = self.query(x), self.key(source), self.value(source)
        heads = [each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected]
        return self.output(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class SpatialTransformer(nn.Module):
    """Attention among the pixels, attention to the prompt, and a GEGLU."""

    def __init__(self, width, prompt_width):
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.own = Attention(width, width)
        self.cross = Attention(width, prompt_width)
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.contract = nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image, prompt):
        x = self.enter(image).flatten(2).transpose(1, 2)
        x = x + self.own(x)
        x = x + self.cross(x, prompt)
        value, gate = self.expand(x).chunk(2, -1)
        x = x + self.contract(value * F.gelu(gate))
        return image + self.leave(x.transpose(1, 2).reshape(image.shape))


class UNet(nn.Module):
    """The two upper levels of Stable Diffusion 1.5's denoiser."""

    def __init__(self, narrow=320, wide=640, prompt_width=768):
        super().__init__()
        time_width = 4 * narrow
        widths = [(narrow, narrow), (narrow, wide), (wide, wide), (2 * wide, wide), (wide + narrow, narrow)]
        self.time = nn.Sequential(nn.Linear(narrow, time_width), nn.SiLU(), nn.Linear(time_width, time_width))
        self.enter = nn.Conv2d(4, narrow, 3, padding=1)
        self.residuals = nn.ModuleList(Residual(inputs, outputs, time_width) for inputs, outputs in widths)
        self.transformers = nn.ModuleList(SpatialTransformer(outputs, prompt_width) for _, outputs in widths)
        self.down = nn.Conv2d(narrow, narrow, 3, stride=2, padding=1)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(wide, wide, 3, padding=1))
        self.leave = nn.Sequential(nn.GroupNorm(32, narrow), nn.SiLU(), nn.Conv2d(narrow, 4, 3, padding=1))

    def forward(self, latent, time, prompt):
        time = self.time(time)

        def level(number, x):
            return self.transformers[number](self.residuals[number](x, time), prompt)

        high = level(0, self.enter(latent))
        low = level(1, self.down(high))
        x = level(3, torch.cat([level(2, low), low], 1))
        return self.leave(level(4, torch.cat([self.up(x), high], 1)))


class Dense(nn.Module):
    """Five convolutions, each of which reads all that came before it."""

    def __init__(self, width, growth):
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(width + n * growth, growth, 3, padding=1) for n in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x):
        features = [x]
        for conv in self.growing:
            features.append(F.leaky_relu(conv(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


class Upscaler(nn.Module):
    """ESRGAN's shape: dense blocks in threes, then two doublings."""

    def __init__(self, blocks=6, width=64, growth=32):
        super().__init__()

        def conv(inputs=width, outputs=width):
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.enter = conv(inputs=3)
        self.blocks = nn.ModuleList(nn.Sequential(*(Dense(width, growth) for _ in range(3))) for _ in range(blocks))
        self.trunk = conv()
        doublings = [each for _ in range(2) for each in (nn.Upsample(scale_factor=2), conv(), nn.LeakyReLU(0.2))]
        self.leave = nn.Sequential(*doublings, conv(), nn.LeakyReLU(0.2), conv(outputs=3))

    def forward(self, image):
        x = first = self.enter(image)
        for block in self.blocks:
            x = x + 0.2 * block(x)
        return self.leave(first + self.trunk(x))


def conv_unit(inputs, outputs, size=1, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """Half the channels go through bottlenecks, and every intermediate result is joined."""

    def __init__(self, inputs, outputs, depth=1, adds=False):
        super().__init__()
        half = outputs // 2
        self.adds = adds
        self.enter = conv_unit(inputs, outputs)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(conv_unit(half, half, 3), conv_unit(half, half, 3)) for _ in range(depth)
        )
        self.leave = conv_unit((2 + depth) * half, outputs)

    def forward(self, x):
        parts = list(self.enter(x).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            result = bottleneck(parts[-1])
            parts.append(parts[-1] + result if self.adds else result)
        return self.leave(torch.cat(parts, 1))


class PoolingPyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.enter = conv_unit(width, width // 2)
        self.leave = conv_unit(2 * width, width)

    def forward(self, x):
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """YOLOv8s's shape: a backbone, a neck that goes up and down again, and heads at three scales."""

    def __init__(self, width=32, classes=80, box_bins=64):
        super().__init__()
        small, middle, large = 4 * width, 8 * width, 16 * width

        def stage(inputs, depth):
            return nn.Sequential(conv_unit(inputs, 2 * inputs, 3, 2), CrossStage(2 * inputs, 2 * inputs, depth, True))

        def head(inputs, hidden, outputs):
            units = conv_unit(inputs, hidden, 3), conv_unit(hidden, hidden, 3)
            return nn.Sequential(*units, nn.Conv2d(hidden, outputs, 1))

        self.fine = nn.Sequential(conv_unit(3, width, 3, 2), stage(width, 1), stage(2 * width, 2))
        self.medium = stage(small, 2)
        self.coarse = nn.Sequential(stage(middle, 1), PoolingPyramid(large))
        self.rising = nn.ModuleList([CrossStage(large + middle, middle), CrossStage(middle + small, small)])
        self.shrinking = nn.ModuleList(conv_unit(each, each, 3, 2) for each in (small, middle))
        self.falling = nn.ModuleList([CrossStage(small + middle, middle), CrossStage(middle + large, large)])
        self.boxes = nn.ModuleList(head(each, box_bins, box_bins) for each in (small, middle, large))
        self.classes = nn.ModuleList(head(each, small, classes) for each in (small, middle, large))

    def forward(self, image):
        fine = self.fine(image)
        medium = self.medium(fine)
        coarse = self.coarse(medium)
        medium = self.rising[0](torch.cat([F.interpolate(coarse, scale_factor=2), medium], 1))
        fine = self.rising[1](torch.cat([F.interpolate(medium, scale_factor=2), fine], 1))
        medium = self.falling[0](torch.cat([self.shrinking[0](fine), medium], 1))
        coarse = self.falling[1](torch.cat([self.shrinking[1](medium), coarse], 1))
        heads = zip(self.boxes, self.classes, (fine, medium, coarse))
        return torch.cat([torch.cat([box(x), kind(x).sigmoid()], 1).flatten(2) for box, kind, x in heads], 2)
