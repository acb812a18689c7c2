"""The LSTM: against PyTorch's where that has the option, and else against the formula written step by step."""

import torch
from harness import Case, Named, given, normal
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ferrule as fr
from ferrule.layers import LSTM, Activation

BATCH, LENGTH = Named("batch", 3), Named("length", 5)


class Reference(nn.LSTM):
    """Takes (x), (x, lengths), (x, h, c) or (x, h, c, lengths), and gives what `pick` makes of (output, h, c)."""

    def __init__(self, *arguments, pick=lambda *results: results, batch_first=True, **settings):
        super().__init__(*arguments, batch_first=batch_first, **settings)
        self.pick = pick

    def forward(self, x, *others):
        state, steps = others[:2] if len(others) > 1 else None, x.shape[self.batch_first]
        if len(others) % 2:
            x = pack_padded_sequence(x, others[-1], self.batch_first, enforce_sorted=False)
        output, (h, c) = super().forward(x, state)
        if len(others) % 2:
            output, _ = pad_packed_sequence(output, self.batch_first, total_length=steps)
        return self.pick(output, h, c)


def with_peepholes(x, weight_ih_l0, weight_hh_l0, bias_ih_l0, bias_hh_l0, weight_peephole_l0):
    """Peepholes on the input, forget and output gates, and activations that PyTorch's LSTM lacks."""
    h = c = x.new_zeros(x.shape[0], weight_hh_l0.shape[1])
    outputs = []
    for step in x.unbind(1):
        i, f, g, o = (step @ weight_ih_l0.T + bias_ih_l0 + h @ weight_hh_l0.T + bias_hh_l0).chunk(4, 1)
        keep = (0.2 * (f + weight_peephole_l0[1] * c) + 0.5).clamp(0, 1)
        c = keep * c + (i + weight_peephole_l0[0] * c).sigmoid() * nn.functional.elu(g, 0.5)
        h = (o + weight_peephole_l0[2] * c).sigmoid() * nn.functional.softsign(c)
        outputs.append(h)
    return torch.stack(outputs, 1)


class InputGradient(nn.LSTM):
    def forward(self, x):
        return torch.autograd.grad((super().forward(x)[0] ** 2).sum(), x, create_graph=True)[0]


def stacked(**settings):
    return LSTM(9, layer_count=2, bidirectional=True, result_mode="output_and_states", **settings)


CASES = [
    Case("plain", LSTM(17), Reference(7, 17, pick=lambda output, h, c: output), [normal(BATCH, LENGTH, 7)]),
    Case("one-step", LSTM(8, bias=False), Reference(3, 8, bias=False, pick=lambda y, h, c: y), [normal(2, 1, 3)]),
    Case(
        "stacked-two-way-from-states",
        lambda x, h, c: stacked()(x, (h, c)),
        Reference(5, 9, 2, bidirectional=True),
        [normal(BATCH, 4, 5), normal(4, BATCH, 9), normal(4, BATCH, 9)],
    ),
    Case(
        "time-first-with-lengths",
        lambda x, h, c, lengths: stacked(batch_first=False)(x, (h, c), lengths),
        Reference(5, 9, 2, bidirectional=True, batch_first=False),
        [normal(LENGTH, 3, 5), normal(4, 3, 9), normal(4, 3, 9), given([2, 5, 1], "int32")],
    ),
    Case(
        "last-step-only",
        lambda x, lengths: LSTM(5, bidirectional=True, return_sequences=False)(x, lengths=lengths),
        Reference(3, 5, bidirectional=True, pick=lambda output, h, c: torch.cat(list(h), -1)[:, None]),
        [normal(2, 6, 3), given([3, 6], "int64")],
    ),
    Case(
        "peepholes-and-own-activations",
        LSTM(
            9,
            peepholes=(True, True, False, True),
            gate_activations=("sigmoid", "hard_sigmoid", Activation("elu", 0.5), "sigmoid"),
            output_activation="soft_sign",
        ),
        with_peepholes,
        [normal(BATCH, LENGTH, 4)],
    ),
    Case(
        "second-order",
        lambda x: fr.gradient(LSTM(5)(x) ** 2, x),
        InputGradient(3, 5, batch_first=True),
        [normal(2, 4, 3)],
    ),
    Case("wide", LSTM(132), Reference(3, 132, pick=lambda output, h, c: output), [normal(33, 3, 3)]),
]
