"""The tasks on which the candidate rules are compared with a grid search."""

import csv
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.tensors import convert_split
from flatstep.experiments.data import load_dataset
from flatstep.experiments.data.normalization import Normalization
from flatstep.experiments.models.networks import VisionTransformer, build_cnn, build_mlp

MAX_SPLIT_SIZE = 4000
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FROZEN_LAYER_COUNT, INTENT_COUNT, TOKEN_COUNT = 4, 20, 16

Split = tuple[Tensor, Tensor]


class Task(NamedTuple):
    """A model, its data and its training recipe."""

    data: str
    build_model: Callable[[tuple[int, ...], int], nn.Module]
    build_base: Callable[..., torch.optim.Optimizer]
    example_count: int
    epochs: int
    batch_size: int = 64
    label_noise: float = 0.0
    test_count: int = MAX_SPLIT_SIZE


def build_pretrained_resnet(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build the first three stages of an ImageNet ResNet-18, with a new linear head."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=input_shape[0])
    model.layer4, model.fc = nn.Identity(), nn.Linear(256, class_count)
    return model.to(memory_format=torch.channels_last)


class LoRAClassifier(nn.Module):
    """The last layers of `ENCODER` with LoRA, mean pooling and a linear head.

    The input is the output of the frozen layers, in which padding tokens are zero.
    """

    def __init__(self, input_shape: tuple[int, ...], class_count: int) -> None:
        import peft
        import transformers

        super().__init__()
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
        layers = transformers.AutoModel.from_pretrained(ENCODER).encoder.layer[FROZEN_LAYER_COUNT:]
        self.layers = peft.inject_adapter_in_model(config, nn.Sequential(*layers))
        self.head = nn.Linear(input_shape[-1], class_count)

    def forward(self, hidden: Tensor) -> Tensor:
        mask = hidden.any(-1)
        for layer in self.layers:
            hidden = layer(hidden, mask[:, None, None])
        return self.head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


@cache
def load_images(source: str) -> list[Split]:
    """Return random subsets of the normalized training and test splits of `source`."""
    data, generator = load_dataset(source, None), torch.Generator().manual_seed(0)
    normalization = Normalization.from_split(data.train)
    return [
        convert_split(
            split.select_examples(
                torch.randperm(len(split), generator=generator)[:MAX_SPLIT_SIZE].numpy()
            ),
            normalization,
        )
        for split in (data.train, data.test)
    ]


@cache
@torch.no_grad()
def load_banking77(directory: str, first_intent: int = 0) -> list[Split]:
    """Return the output of the frozen layers for `INTENT_COUNT` intents of Banking77."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoder = transformers.AutoModel.from_pretrained(ENCODER).eval()
    del encoder.encoder.layer[FROZEN_LAYER_COUNT:]
    splits, intents, generator = [], [], torch.Generator().manual_seed(0)
    for name in ("train.csv", "test.csv"):
        with Path(directory, name).open(encoding="utf-8", newline="") as file:
            _, *rows = csv.reader(file)
        all_intents = list(dict.fromkeys(intent for _, intent in rows))
        intents = intents or all_intents[first_intent : first_intent + INTENT_COUNT]
        rows = [(text, intents.index(intent)) for text, intent in rows if intent in intents]
        indices = torch.randperm(len(rows), generator=generator)[:800]
        texts, labels = zip(*(rows[index] for index in indices), strict=True)
        tokens = tokenizer(
            list(texts), padding=True, truncation=True, max_length=TOKEN_COUNT, return_tensors="pt"
        )
        hidden = encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        splits.append((hidden, torch.tensor(labels)))
    return splits


def load_splits(data: str, sources: dict[str, str]) -> list[Split]:
    """Return the training and test splits of `data`. `sources` has the path of each data set."""
    if data.startswith("banking77"):
        return load_banking77(sources["banking77"], 0 if data == "banking77" else INTENT_COUNT)
    return load_images(sources[data])


SGD = partial(torch.optim.SGD, lr=0.1)
MOMENTUM = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=2e-3, fused=True)
SMALL_MLP = partial(build_mlp, width=128)

DESIGN_TASKS = {
    "noisy-digits-mlp": Task("digits", SMALL_MLP, MOMENTUM, 1400, 40, label_noise=0.4),
    "fashion-mlp": Task("fashion", SMALL_MLP, SGD, 4000, 10),
    "noisy-cifar10-cnn": Task("cifar10", build_cnn, ADAMW, 2000, 6, label_noise=0.2),
    "fashion-transformer": Task("fashion", partial(VisionTransformer, width=32), ADAMW, 2000, 6),
}
# Variants that separate the effect of the epoch count from that of label noise.
DESIGN_TASKS |= {
    "digits-mlp": DESIGN_TASKS["noisy-digits-mlp"]._replace(label_noise=0.0),
    "noisy-digits-mlp-short": DESIGN_TASKS["noisy-digits-mlp"]._replace(epochs=15),
    "fashion-mlp-long": DESIGN_TASKS["fashion-mlp"]._replace(example_count=1000, epochs=40),
    "noisy-cifar10-cnn-long": DESIGN_TASKS["noisy-cifar10-cnn"]._replace(
        example_count=640, epochs=20
    ),
}
# Held out from the design of select_by_distortion, and used to design select_by_epochs.
FIRST_HELD_OUT_TASKS = {
    "noisy-digits-cnn": Task("digits", build_cnn, ADAMW, 1400, 20, label_noise=0.3),
    "noisy-fashion-mlp": Task("fashion", SMALL_MLP, ADAMW, 2000, 20, label_noise=0.2),
    "noisy-fashion-cnn": Task("fashion", build_cnn, MOMENTUM, 2000, 10, label_noise=0.4),
    "cifar10-cnn": Task("cifar10", build_cnn, SGD, 2000, 6),
    "fashion-resnet18": Task("fashion", build_pretrained_resnet, ADAMW, 640, 3, 32, 0.0, 2000),
    "banking77-lora": Task("banking77", LoRAClassifier, partial(ADAMW, lr=5e-3), 400, 3, 16),
}
# Held out from the design of select_by_epochs.
SECOND_HELD_OUT_TASKS = {
    "cifar10-mlp": Task("cifar10", SMALL_MLP, partial(MOMENTUM, lr=0.01), 2000, 4),
    "fashion-cnn": Task("fashion", build_cnn, ADAMW, 640, 14),
    "noisy-fashion-mlp-sgd": Task("fashion", SMALL_MLP, SGD, 1000, 30, label_noise=0.4),
    "noisy-digits-transformer": Task(
        "digits", partial(VisionTransformer, width=32), partial(ADAMW, lr=5e-3), 640, 16, 64, 0.2
    ),
    "cifar10-resnet18": Task("cifar10", build_pretrained_resnet, ADAMW, 256, 4, 32, 0.0, 1000),
    "noisy-banking77-lora": Task(
        "banking77-second", LoRAClassifier, partial(ADAMW, lr=5e-3), 160, 5, 16, 0.2
    ),
}
TASKS = DESIGN_TASKS | FIRST_HELD_OUT_TASKS | SECOND_HELD_OUT_TASKS
