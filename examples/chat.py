"""Chat with a Llama model, in float or quantized. Each line that you type is a message."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import command_line
import llama
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import ferrule as fr

CANDIDATES = 40  # The likeliest tokens, among which one is drawn.


class Chat:
    """A model's tokenizer, and its way of writing a conversation down."""

    def __init__(self, folder: Path) -> None:
        self.folder, own_file = folder, folder / "chat_template.jinja"
        with command_line.reading(folder / "tokenizer.json") as path:
            self.tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        with command_line.reading(folder / "tokenizer_config.json") as path:
            settings = json.loads(path.read_bytes())
        source = own_file.read_text(encoding="utf-8-sig") if own_file.exists() else settings.get("chat_template")
        if not isinstance(source, str):
            raise command_line.DataError(f"{folder} has no chat template. Choose a model that is made to chat.")
        marks = {
            name: x["content"] if isinstance(x, dict) else x for name, x in settings.items() if name.endswith("_token")
        }
        self.template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source, marks)

    def encode(self, messages: list[dict[str, str]], *, expect_answer: bool = True) -> list[int]:
        with command_line.reading(self.folder):
            text = self.template.render(messages=messages, add_generation_prompt=expect_answer)
        return self.tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids

    def pieces(self, tokens: Iterator[int]) -> Iterator[str]:
        """The text that each token adds, which is none in the middle of a character."""
        stream = DecodeStream(skip_special_tokens=True)
        return (stream.step(self.tokenizer, token) or "" for token in tokens)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder, or a name on Hugging Face's hub")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="a GGUF file of that model, or one from --save")


def questions(given: list[str]) -> Iterator[str]:
    yield from given
    while not given:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def main() -> None:
    parser = command_line.parser(__doc__)
    add_model_options(parser)
    parser.add_argument("message", nargs="*", help="answer these, instead of reading lines")
    parser.add_argument("--bits", type=int, choices=(2, 4, 8), help="quantize the weights to this width")
    parser.add_argument("--fast", action="store_true", help="round activations to int8 and the cache to float16")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the weights, still packed, for --weights")
    parser.add_argument("--context", type=command_line.positive, default=1024, help="tokens that the cache holds")
    parser.add_argument("--tokens", type=command_line.positive, default=256, help="the longest answer")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 always takes the likeliest token")
    options = parser.parse_args()
    if not 0 <= options.temperature < np.inf:
        parser.error(f"--temperature must be finite and at least 0, but is {options.temperature}.")
    if options.save and llama.is_gguf(options.weights):
        parser.error("--save is for safetensors weights. A GGUF file is packed already.")

    folder = llama.find_model(options.model, weights=not options.weights)
    config = llama.Config(folder, interleaved=llama.is_gguf(options.weights))
    model = llama.Conversation(config, llama.Cache(options.context, "float16" if options.fast else "float32"))
    model.graph.load_state_dict(llama.read_weights(folder, options.weights), ignore=config.copies)
    if options.bits:
        model.graph.parameters.quantize(fr.AffineQuantization(options.bits))
    if options.save:
        model.graph.save(options.save)
    model.start(device=options.device, precision="int8" if options.fast else None)
    chat, messages, generator = Chat(folder), [], np.random.default_rng(options.seed)

    def choose(logits: np.ndarray) -> int:
        best = np.argpartition(logits, -min(CANDIDATES, len(logits)))[-CANDIDATES:]
        return int(best[np.argmax(logits[best] + options.temperature * generator.gumbel(size=len(best)))])

    for question in filter(str.strip, questions(options.message)):
        messages.append({"role": "user", "content": question})
        answer, times = [], []
        for piece in chat.pieces(islice(model.answer(chat.encode(messages), choose, config.stops), options.tokens)):
            print(piece, end="", flush=True)
            answer.append(piece)
            times.append(time.perf_counter())
        messages.append({"role": "assistant", "content": "".join(answer)})
        print(flush=True)
        if len(times) > 1:
            print(f"[{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.0f} a second]", file=sys.stderr)


if __name__ == "__main__":
    command_line.run(main)
