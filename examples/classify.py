"""Name what pictures show, with ResNet-50.

    pip install '.[torch]' transformers pillow
    python examples/classify.py cat.jpg

The script fails unless the three likeliest labels of each picture are PyTorch's.
"""

import argparse
import sys

import torch
from PIL import Image
from transformers import AutoModelForImageClassification, ConvNextImageProcessorPil

import terrace

MODEL = "microsoft/resnet-50"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", nargs="+", metavar="PICTURE")
    paths = parser.parse_args().pictures
    try:
        pictures = [Image.open(path).convert("RGB") for path in paths]
    except OSError as error:
        parser.error(str(error))

    prepare = ConvNextImageProcessorPil.from_pretrained(MODEL)
    pixels = prepare(pictures, return_tensors="pt").pixel_values
    model = AutoModelForImageClassification.from_pretrained(MODEL).requires_grad_(False)
    program = terrace.compile(torch.export.export(model, (pixels,)))

    chances, labels = torch.from_dlpack(program(pixels)).softmax(1).topk(3)
    for path, *best in zip(paths, chances.tolist(), labels.tolist(), strict=True):
        print(path)
        for chance, label in zip(*best, strict=True):
            print(f"{chance:8.1%}  {model.config.id2label[label]}")

    if not labels.equal(model(pixels).logits.topk(3).indices):
        sys.exit("PyTorch gives other labels.")
    print("The labels are PyTorch's.")


if __name__ == "__main__":
    main()
