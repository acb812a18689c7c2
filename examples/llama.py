"""A Llama language model from Ferrule's layers, with its weights from Hugging Face's files or a GGUF file."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from command_line import DataError, model_folder, reading
from safetensors.numpy import load_file

import ferrule as fr
from ferrule import layers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 64  # Tokens of a prompt that one run takes.
GGUF_NAMES = {
    "token_embd": "model.embed_tokens",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "output_norm": "model.norm",
    "output": "lm_head",
}


class Config:
    """The settings in a model's config.json. GGUF files order the features of a head as `interleaved` pairs."""

    def __init__(self, folder: Path, *, interleaved: bool = False) -> None:
        with reading(folder / "config.json") as path:
            self._take(json.loads(path.read_bytes()), interleaved)

    def _take(self, saved: dict, interleaved: bool) -> None:
        if saved.get("model_type") != "llama" or saved.get("hidden_act", "silu") != "silu":
            raise DataError(f"the model has the type {saved.get('model_type')!r}, and is not a Llama model with SiLU.")
        self.vocabulary, self.depth = saved["vocab_size"], saved["num_hidden_layers"]
        self.width, self.hidden = saved["hidden_size"], saved["intermediate_size"]
        self.heads = saved["num_attention_heads"]
        self.groups = saved.get("num_key_value_heads") or self.heads
        self.head_size = saved.get("head_dim") or self.width // self.heads
        self.attention_bias, self.mlp_bias = saved.get("attention_bias", False), saved.get("mlp_bias", False)
        self.epsilon, self.tied = saved.get("rms_norm_eps", 1e-6), saved.get("tie_word_embeddings", False)
        self.copies = ["lm_head.weight"] * self.tied  # Some files hold a tied matrix twice.
        self.stops = set(np.ravel(saved.get("eos_token_id")).tolist()) - {None}
        rope = saved.get("rope_parameters") or saved.get("rope_scaling") or {}
        base = rope.get("rope_theta") or saved.get("rope_theta", 10000)
        self.rotation = {"base": base, "interleaved": interleaved, "stretch": self._stretch(rope, base)}

    def check_gguf(self, metadata: dict) -> None:
        """Another model's weights could have the same shapes, and would talk nonsense."""
        for key, own in {
            "general.architecture": "llama",
            "llama.block_count": self.depth,
            "llama.embedding_length": self.width,
            "llama.attention.head_count": self.heads,
            "llama.rope.freq_base": np.float32(self.rotation["base"]),
        }.items():
            if metadata.get(key, own) != own:
                raise DataError(f"the GGUF file is of another model: {key} is {metadata[key]}, not {own}. Set --model.")

    def _stretch(self, rope: dict, base: float) -> np.ndarray | None:
        match rope.get("rope_type") or rope.get("type") or "default":
            case "default":
                return None
            case "linear":
                return np.full(self.head_size // 2, float(rope["factor"]))
            case "llama3":  # Pairs that turn often within the original context keep their speed.
                speeds = base ** -np.arange(0, 1, 2 / self.head_size)
                turns = rope["original_max_position_embeddings"] * speeds / (2 * np.pi)
                return 1 / np.interp(
                    turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
                )
            case kind:
                raise DataError(
                    f"the model scales its positions by {kind!r}. This example knows 'linear' and 'llama3'."
                )


class Cache(NamedTuple):
    """How many tokens' keys and values are kept, and in which type."""

    length: int
    dtype: str = "float32"


class Attention(fr.Layer):
    def __init__(self, config: Config, linear: Callable[..., fr.Layer], cache: Cache | None) -> None:
        super().__init__()
        self.config, self.cache = config, cache
        counts = config.heads, config.groups, config.groups
        self.q_proj, self.k_proj, self.v_proj = (
            linear(n * config.head_size, bias=config.attention_bias) for n in counts
        )
        self.o_proj = linear(config.width, bias=config.attention_bias)
        self.rotate = layers.RotaryEmbedding(**config.rotation)

    def forward(self, x: fr.Tensor, start: fr.Tensor | None) -> fr.Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            project(x).reshape(batch, length, -1, self.config.head_size).transpose(0, 2, 1, 3)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        positions = None if start is None else start + x.graph.arange(length)
        q, k = self.rotate(q, positions), self.rotate(k, positions)
        if start is not None:
            k, v = self.remember("keys", k, start), self.remember("values", v, start)
        heads = layers.Attention(causal=True)(q, k, v, offset=start)
        return self.o_proj(heads.transpose(0, 2, 1, 3).reshape(batch, length, -1))

    def remember(self, name: str, new: fr.Tensor, start: fr.Tensor) -> fr.Tensor:
        """The cache `name`, with `new` written into it."""
        cache = self.state(name, (*new.shape[:2], self.cache.length, new.shape[3]), self.cache.dtype)
        updated = cache.update_slice(new, start, axis=2)
        new.graph.assign(cache, updated)
        return updated


class FeedForward(fr.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        widths = config.hidden, config.hidden, config.width
        self.gate_proj, self.up_proj, self.down_proj = (layers.FullyConnected(n, bias=config.mlp_bias) for n in widths)

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        return self.down_proj(layers.Activation("silu")(self.gate_proj(x)) * self.up_proj(x))


class Block(fr.Layer):
    def __init__(self, config: Config, linear: Callable[..., fr.Layer], cache: Cache | None, name: str) -> None:
        super().__init__(name=name)
        self.input_layernorm = layers.RMSNormalization(epsilon=config.epsilon)
        self.self_attn = Attention(config, linear, cache)
        self.post_attention_layernorm = layers.RMSNormalization(epsilon=config.epsilon)
        self.mlp = FeedForward(config)

    def forward(self, x: fr.Tensor, start: fr.Tensor | None) -> fr.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), start)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(fr.Layer):
    """Takes tokens (batch, length) to the logits of the token after each, or after the one at `only`.

    With a `cache`, it keeps their keys and values, and `start` says where in it they go.
    `linear` makes the attention's projections.
    """

    def __init__(
        self, config: Config, cache: Cache | None = None, linear: Callable[..., fr.Layer] = layers.FullyConnected
    ) -> None:
        super().__init__()
        self.embed = layers.Embedding(config.vocabulary, config.width, name="model.embed_tokens")
        self.blocks = [Block(config, linear, cache, f"model.layers.{n}") for n in range(config.depth)]
        self.norm = layers.RMSNormalization(epsilon=config.epsilon, name="model.norm")
        self.lm_head = None if config.tied else layers.FullyConnected(config.vocabulary, bias=False)

    def forward(self, tokens: fr.Tensor, start: fr.Tensor | None = None, only: fr.Tensor | None = None) -> fr.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, start)
        x = self.norm(x if only is None else x[:, only])
        return self.lm_head(x) if self.lm_head else x @ self.embed.weight.T


def find_model(name: str, *, weights: bool = True) -> Path:
    """The folder `name`, or else that model from Hugging Face's hub."""
    return model_folder(name, ["*.json", "*.jinja"] + ["model*.safetensors"] * weights)


def is_gguf(weights: Path | None) -> bool:
    if weights is None:
        return False
    with weights.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_weights(folder: Path, weights: Path | None) -> dict | Path:
    """What `Graph.load_state_dict` takes: the file `weights` if there is one, or else the folder's own."""
    if is_gguf(weights):
        tensors, metadata = fr.load_gguf(weights)
        Config(folder).check_gguf(metadata)
        tensors.pop("rope_freqs.weight", None)  # The config gives these too.
        return {".".join(GGUF_NAMES.get(part, part) for part in name.split(".")): x for name, x in tensors.items()}
    if weights:
        return weights
    tensors = {}
    for part in folder.glob("model*.safetensors"):
        with reading(part):
            tensors |= load_file(part)
    if not tensors:
        raise DataError(f"{folder} has no model.safetensors.")
    return tensors


class Conversation:
    """A model with a `cache` of the tokens that it has read or written."""

    def __init__(self, config: Config, cache: Cache, linear: Callable[..., fr.Layer] = layers.FullyConnected) -> None:
        self.graph, self.context, self.tokens = fr.Graph(), cache.length, []
        start, last = (self.graph.input(name, (), "int64") for name in ("start", "last"))
        logits = Llama(config, cache, linear)(self.graph.input("tokens", (1, "length"), "int64"), start, last)
        self.graph.output("logits", logits[0])

    def start(self, **settings: object) -> None:
        """Compile, once the graph has its weights. Every run has one of two lengths, so nothing compiles later."""
        self.inference = fr.InferenceGraph(self.graph, **settings)
        for length in (min(CHUNK, self.context), 1):
            self.inference.compile({"length": length})

    def read(self, tokens: list[int]) -> np.ndarray:
        """Add `tokens`, and return the logits of the next."""
        if len(self.tokens) + len(tokens) > self.context:
            raise DataError(
                f"{len(self.tokens) + len(tokens)} tokens do not fit in a cache of {self.context}. Raise --context."
            )
        while tokens:
            start = len(self.tokens)
            length = CHUNK if len(tokens) > 4 and start + CHUNK <= self.context else 1
            chunk, tokens = tokens[:length], tokens[length:]
            padded = np.array([chunk + [0] * (length - len(chunk))])  # Later tokens overwrite what the padding leaves.
            results = self.inference.execute(
                {"tokens": padded, "start": np.array(start), "last": np.array(len(chunk) - 1)}
            )
            self.tokens += chunk
        return np.asarray(results["logits"])

    def answer(self, prompt: list[int], choose: Callable[[np.ndarray], int], stops: set[int]) -> Iterator[int]:
        """The tokens that follow `prompt`. Its beginning is not read again, as far as the cache has it."""
        same = [a == b for a, b in zip(self.tokens, prompt[:-1], strict=False)]
        del self.tokens[[*same, False].index(False) :]
        logits = self.read(prompt[len(self.tokens) :])
        while (token := int(choose(logits))) not in stops:
            yield token
            if len(self.tokens) == self.context:
                return
            logits = self.read([token])
