"""ResNet-18 with the parameter names of timm and torchvision, and its weights from ImageNet.

The weights are Ross Wightman's `timm/resnet18.a1_in1k`, under the Apache 2.0 licence.
"""

import argparse
from pathlib import Path

import numpy as np
from command_line import DataError

import ferrule as fr
from ferrule.layers import Activation, BatchNormalization, Convolution, FullyConnected, Pooling, Sequential

REPOSITORY = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))


class Block(fr.Layer):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = Convolution(width, 3, stride=stride, padding=1, bias=False), BatchNormalization()
        self.conv2, self.bn2 = Convolution(width, 3, padding=1, bias=False), BatchNormalization()
        self.act1, self.act2 = Activation("relu"), Activation("relu")
        shortcut = [Convolution(width, 1, stride=stride, bias=False), BatchNormalization()] if stride > 1 else []
        self.downsample = Sequential(*shortcut)

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(fr.Layer):
    """Takes RGB or grey images with values from 0 to 1, and gives logits."""

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1 = Convolution(64, 7, stride=2, padding=3, bias=False), BatchNormalization()
        self.act1, self.maxpool = Activation("relu"), Pooling("max", 3, stride=2, padding=1)
        self.layer1 = Sequential(Block(64, 1), Block(64, 1))
        self.layer2 = Sequential(Block(128, 2), Block(128, 1))
        self.layer3 = Sequential(Block(256, 2), Block(256, 1))
        self.layer4 = Sequential(Block(512, 2), Block(512, 1))
        self.fc = FullyConnected(classes)

    def forward(self, images: fr.Tensor) -> fr.Tensor:
        x = self.maxpool(self.act1(self.bn1(self.conv1((images - MEAN) / DEVIATION))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def add_weights_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, metavar="FILE", help=f"a safetensors file (default: {REPOSITORY})")


def download_weights() -> Path:
    """The file of weights, which is downloaded once."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except OSError as error:
        raise DataError(f"{REPOSITORY} could not be downloaded ({error}). Pass its file as --weights.") from error
