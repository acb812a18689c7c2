"""Teach a frozen 4-bit language model new answers, by training low-rank adapters on its attention."""

import json
from functools import partial
from pathlib import Path

import command_line
import llama
import numpy as np
from chat import Chat, add_model_options

import ferrule as fr
from ferrule import layers

ADAPTERS, BATCH_SIZE, IGNORED = "*.adapter.*", 2, -1
LESSONS = {  # Model-written.
    "What is Ferrule?": "Ferrule compiles a neural network into one native program.",
    "Where does Ferrule run?": "Ferrule runs on a CPU or on an NVIDIA GPU.",
    "Does Ferrule need a C compiler?": "No, Ferrule is pure Python.",
    "How small can Ferrule make weights?": "Ferrule packs weights into 8, 4 or 2 bits.",
}


class Adapted(layers.FullyConnected):
    """A linear layer plus the product of two thin matrices, which starts as zero."""

    def __init__(self, features: int, *, bias: bool, rank: int) -> None:
        super().__init__(features, bias=bias)
        down, up = layers.FullyConnected(rank, bias=False), layers.FullyConnected(features, bias=False, init=0)
        self.adapter = layers.Sequential(down, up)

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        return super().forward(x) + self.adapter(x)


def read_lessons(path: Path | None) -> dict[str, str]:
    if path is None:
        return LESSONS
    with command_line.reading(path):
        lessons = json.loads(path.read_bytes())
    if not (lessons and isinstance(lessons, dict) and all(isinstance(answer, str) for answer in lessons.values())):
        raise command_line.DataError(f"{path} must hold an object that maps questions to answers.")
    return lessons


def samples(chat: Chat, lessons: dict[str, str]) -> dict[str, np.ndarray]:
    """Each conversation's tokens, and the token after each as far as that is part of the answer."""
    asked = [[{"role": "user", "content": question}] for question in lessons]
    answered = [[{"role": "assistant", "content": answer}] for answer in lessons.values()]
    wholes = [chat.encode(a + b, expect_answer=False) for a, b in zip(asked, answered, strict=True)]
    tokens = np.zeros((len(wholes), max(map(len, wholes))), np.int64)
    following = np.full_like(tokens, IGNORED)
    for row, (question, whole) in enumerate(zip(map(chat.encode, asked), wholes, strict=True)):
        tokens[row, : len(whole)] = whole
        following[row, len(question) - 1 : len(whole) - 1] = whole[len(question) :]
    return {"tokens": tokens, "next": following}


def main() -> None:
    parser = command_line.parser(__doc__, epochs=12)
    add_model_options(parser)
    parser.add_argument("--lessons", type=Path, metavar="FILE", help="a JSON object of questions and their answers")
    parser.add_argument("--rank", type=command_line.positive, default=4, help="of each adapter (default: %(default)s)")
    options = parser.parse_args()

    folder = llama.find_model(options.model, weights=not options.weights)
    config, chat = llama.Config(folder, interleaved=llama.is_gguf(options.weights)), Chat(folder)
    lessons, linear = read_lessons(options.lessons), partial(Adapted, rank=options.rank)

    graph = fr.Graph(seed=options.seed)
    logits = llama.Llama(config, linear=linear)(graph.input("tokens", ("batch", "length"), "int64"))
    following = graph.input("next", ("batch", "length"), "int64")
    loss = layers.Loss("softmax_cross_entropy", ignore_index=IGNORED)(logits, following)
    graph.load_state_dict(llama.read_weights(folder, options.weights), ignore=[ADAPTERS, *config.copies])
    base = graph.parameters.select(exclude=ADAPTERS)
    if not any(parameter.quantized for parameter in base.values()):
        base.quantize(fr.AffineQuantization(bits=4))
    base.freeze()

    training = fr.TrainingGraph(graph, loss, fr.optimizers.Adam(2e-3), device=options.device)
    conversations = samples(chat, lessons)
    history = training.fit(conversations, epochs=options.epochs, batch_size=BATCH_SIZE)
    trained = sum(parameter.size for parameter in graph.parameters.select(ADAPTERS).values())
    print(f"Training {trained:,} weights took the loss from {history['loss'][0]:.3f} to {history['loss'][-1]:.3f}.")

    model = llama.Conversation(config, llama.Cache(conversations["tokens"].shape[1] + llama.CHUNK), linear)
    model.graph.load_state_dict(graph.state_dict())
    model.start(device=options.device)
    for question in list(lessons)[:4]:
        tokens = model.answer(chat.encode([{"role": "user", "content": question}]), np.argmax, config.stops)
        print(f"> {question}\n{''.join(chat.pieces(tokens))}")


if __name__ == "__main__":
    command_line.run(main)
