"""Train a two-way LSTM on sequences of different lengths: which of two marks comes first, and which comes last?"""

import command_line
import numpy as np

import ferrule as fr
from ferrule import layers

SYMBOLS, SHORTEST, LONGEST = 10, 6, 30


def sequences(count: int, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """Symbols 0 and 1 are marks, and the others filler. Each sequence has three marks at random places.

    What lies past a sequence's end is full of marks, so a network that read it would go wrong.
    """
    lengths = generator.integers(SHORTEST, LONGEST + 1, count)
    marks = generator.integers(0, 2, (count, 3))
    tokens = generator.integers(0, 2, (count, LONGEST))
    for row, length, own in zip(tokens, lengths, marks, strict=True):
        row[:length] = generator.integers(2, SYMBOLS, length)
        row[np.sort(generator.choice(length, 3, replace=False))] = own
    return {"tokens": tokens, "lengths": lengths, "labels": 2 * marks[:, 0] + marks[:, -1]}


def main() -> None:
    options = command_line.parser(__doc__, epochs=3).parse_args()

    graph = fr.Graph(seed=options.seed)
    tokens = graph.input("tokens", ("batch", "time"), "int64")
    lengths = graph.input("lengths", ("batch",), "int64")
    labels = graph.input("labels", ("batch",), "int64")
    lstm = layers.LSTM(32, bidirectional=True, return_sequences=False)
    summary = lstm(layers.Embedding(SYMBOLS, 16)(tokens), lengths=lengths)
    logits = layers.FullyConnected(4)(summary.reshape(tokens.shape[0], -1))
    loss = layers.Loss("softmax_cross_entropy")(logits, labels)
    accuracy = (logits.argmax(-1) == labels).astype("float32").mean()

    generator = np.random.default_rng(options.seed)
    train, test = sequences(4000, generator), sequences(1000, generator)
    optimizer = fr.optimizers.Adam(1e-2, clipping=fr.optimizers.ByGlobalNorm(1))
    training = fr.TrainingGraph(graph, loss, optimizer, device=options.device, outputs={"accuracy": accuracy})
    history = training.fit(train, epochs=options.epochs, batch_size=50, validation=test)
    print(f"Accuracy on 1,000 unseen sequences: {history['val_accuracy'][-1]:.1%} (guessing gives 25%)")


if __name__ == "__main__":
    command_line.run(main)
