"""BERT from Ferrule's layers, with the parameters' names and the outputs of `transformers.BertModel`."""

from typing import Any

import ferrule as fr
from ferrule import layers
from ferrule.layers import Embedding, FullyConnected


class Output(fr.Layer):
    def __init__(self, config: dict[str, Any], name: str) -> None:
        super().__init__(name=name)
        self.dense = FullyConnected(config["hidden_size"])
        self.norm = layers.LayerNormalization(epsilon=config["layer_norm_eps"], name="LayerNorm")

    def forward(self, x: fr.Tensor, residual: fr.Tensor) -> fr.Tensor:
        return self.norm(self.dense(x) + residual)


class Block(fr.Layer):
    def __init__(self, config: dict[str, Any], name: str) -> None:
        super().__init__(name=name)
        self.heads, width = config["num_attention_heads"], config["hidden_size"]
        self.projections = [FullyConnected(width, name=f"attention.self.{x}") for x in ("query", "key", "value")]
        self.widen = FullyConnected(config["intermediate_size"], name="intermediate.dense")
        self.join, self.narrow = Output(config, "attention.output"), Output(config, "output")

    def forward(self, x: fr.Tensor) -> fr.Tensor:
        q, k, v = (layer(x).reshape(*x.shape[:2], self.heads, -1).transpose(0, 2, 1, 3) for layer in self.projections)
        x = self.join(layers.Attention()(q, k, v).transpose(0, 2, 1, 3).reshape(x.shape), x)
        return self.narrow(layers.Activation("gelu")(self.widen(x)), x)


def bert(config: dict[str, Any], tokens: fr.Tensor) -> tuple[fr.Tensor, fr.Tensor]:
    """The features of each token, and the pooled ones."""
    width, positions = config["hidden_size"], tokens.graph.arange(tokens.shape[1])
    x = (
        Embedding(config["vocab_size"], width, name="embeddings.word_embeddings")(tokens)
        + Embedding(2, width, name="embeddings.token_type_embeddings")(0 * positions)
        + Embedding(config["max_position_embeddings"], width, name="embeddings.position_embeddings")(positions)
    )
    x = layers.LayerNormalization(epsilon=config["layer_norm_eps"], name="embeddings.LayerNorm")(x)
    for number in range(config["num_hidden_layers"]):
        x = Block(config, f"encoder.layer.{number}")(x)
    return x, fr.tanh(FullyConnected(width, name="pooler.dense")(x[:, 0]))
