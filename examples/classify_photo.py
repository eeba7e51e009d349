"""Classify a photograph with a pretrained ResNet-50.

    pip install ".[export]"
    python examples/classify_photo.py PHOTO.jpg

The first run downloads the weights and exports them to ONNX, which takes PyTorch.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import anygpu
from anygpu.models import zoo

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # ImageNet's.


def pixels_of(path: Path) -> np.ndarray:
    with Image.open(path) as photo:
        square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a photograph with ResNet-50.")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    try:
        pixels = pixels_of(arguments.photo)
    except OSError as error:
        parser.error(str(error))

    model, _ = zoo.fetch("resnet50")
    session = anygpu.InferenceSession(model, arguments.device, fallback=False)
    (logits,) = session.run(None, {"image": pixels})

    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    odds = np.exp(logits[0] - logits.max())
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
