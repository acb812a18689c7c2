"""Take a torch.nn.Module through ONNX, train it here, and copy the weights back into it."""

import command_line
import numpy as np
import torch
from torch import nn

import ferrule as fr

SYMBOLS, LENGTH, WIDTH = 12, 8, 32


class Repeats(nn.Module):
    """Tells whether the first symbol of a sequence comes again."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, activation="gelu", batch_first=True)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.block(self.symbols(tokens) + self.places)[:, 0])


def sequences(count: int, generator: np.random.Generator) -> dict[str, np.ndarray]:
    tokens = generator.integers(0, SYMBOLS, (count, LENGTH))
    return {"tokens": tokens, "labels": (tokens[:, 1:] == tokens[:, :1]).any(1)}


def main() -> None:
    options = command_line.parser(__doc__, epochs=3).parse_args()
    torch.manual_seed(options.seed)
    module, generator = Repeats().eval(), np.random.default_rng(options.seed)
    train, test = sequences(8000, generator), sequences(1000, generator)
    tokens = torch.from_numpy(test["tokens"])

    def accuracy() -> float:
        return np.mean(module(tokens).argmax(-1).numpy() == test["labels"])

    # The exporter's optimizer would transpose weights and merge equal ones, and with that lose their names.
    exported = torch.onnx.export(module, (tokens,), dynamic_shapes=({0: "batch"},), optimize=False, verbose=False)
    graph = fr.onnx.load(exported.model_proto, seed=options.seed)
    (logits,) = graph.outputs.values()
    loss = fr.layers.Loss("softmax_cross_entropy")(logits, graph.input("labels", logits.shape[:1], "int64"))
    training = fr.TrainingGraph(graph, loss, fr.optimizers.AdamW(3e-3), device=options.device)
    training.fit(train, epochs=options.epochs, batch_size=50)

    print(f"Accuracy in PyTorch before: {accuracy():.1%}")
    module.load_state_dict({name: torch.from_numpy(graph.parameters[name].numpy()) for name in module.state_dict()})
    print(f"Accuracy in PyTorch after: {accuracy():.1%}")


if __name__ == "__main__":
    command_line.run(main)
