"""Dynamic loss scaling, which training in float16 uses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import bits_of
from rounding import MixedPrecision

import ferrule as fr
from ferrule import layers
from ferrule.graph.training import scaling

GENERATOR = np.random.default_rng(0)
X, Y = (GENERATOR.normal(size=shape).astype(np.float32) for shape in [(8, 6), (8, 5)])


def batch(weight=1.0):
    return {"x": X, "y": Y, "weight": np.float32(weight)}


def regression(device, optimizer=None, *, precision="float16", normalized=False):
    """A linear model, whose gradients the input "weight" makes large or small."""
    graph = fr.Graph(seed=0)
    y = layers.FullyConnected(5, name="fc")(graph.input("x", X.shape))
    y = layers.BatchNormalization(name="norm")(y) if normalized else y
    loss = ((y - graph.input("y", Y.shape)) ** 2).mean() * graph.input("weight", ())
    return fr.TrainingGraph(graph, loss, optimizer or fr.optimizers.Adam(0.01), device=device, precision=precision)


def weights_of(training):
    return bits_of(training.graph.state_dict())


def test_steps_and_scales_follow_pytorch(device, monkeypatch):
    monkeypatch.setattr(scaling, "PATIENCE", 3)
    training = regression(device, fr.optimizers.Adam(0.01, clipping=fr.optimizers.ByGlobalNorm(0.5)))
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in training.graph.state_dict().items()}
    optimizer, scaler = torch.optim.Adam(weights.values(), 0.01), torch.amp.GradScaler("cpu", growth_interval=3)
    scales = []
    for weight in [1, 1, 1, 1, 40, 40, 40, 40, 1, 1, 1e-6, 1]:
        loss = float(training.execute(batch(weight))["loss"])
        optimizer.zero_grad()
        with MixedPrecision("float16"):
            expected = F.mse_loss(F.linear(torch.tensor(X), *weights.values()), torch.tensor(Y)) * weight
        scaler.scale(expected).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        assert training.loss_scale == scaler.get_scale()
        scales.append(training.loss_scale)
    assert min(scales) < 2**16 < max(scales)
    for name, x in training.graph.state_dict().items():
        np.testing.assert_allclose(x, weights[name].detach(), atol=1e-4)


def test_scaling_keeps_gradients_that_float16_would_lose(device):
    training, expected = regression(device), regression(device, precision=None).gradients(batch(1e-7))["fc.weight"]
    np.testing.assert_allclose(training.gradients(batch(1e-7))["fc.weight"], expected, atol=2e-10)
    training.loss_scale = 1
    assert not np.asarray(training.gradients(batch(1e-7))["fc.weight"]).any()


@pytest.mark.parametrize("weight", [1e4, np.nan])
def test_a_step_that_overflows_changes_only_the_scale(weight, device):
    interrupted, plain = (regression(device, normalized=True) for _ in range(2))
    for training in (interrupted, plain):
        training.execute(batch())
    before = weights_of(interrupted)
    interrupted.execute(batch(weight))
    assert weights_of(interrupted) == before
    assert (interrupted.step_count, interrupted.loss_scale) == (1, 2**15)

    plain.loss_scale = 2**15
    for training in (interrupted, plain):  # Adam's slots show in the next step.
        training.execute(batch())
    assert weights_of(interrupted) == weights_of(plain) != before


def test_a_step_in_parts_is_scaled_and_skipped_as_a_whole_one_is(device):
    whole, parts = regression(device), regression(device)
    for weight in (1e-7, 1e4, 1):
        whole.execute(batch(weight))
        parts.accumulate(batch(weight))
        parts.execute_forward(batch(weight))
        parts.execute_gradient()
        parts.update()
    assert (parts.step_count, parts.loss_scale) == (whole.step_count, whole.loss_scale) == (2, 2**15)
    for name, expected in whole.graph.state_dict().items():
        np.testing.assert_allclose(parts.graph.state_dict()[name], expected, atol=1e-6)


def test_gradients_that_overflow_are_computed_at_a_lower_scale(device):
    training, exact = regression(device), regression(device, precision=None)
    found = training.gradients(batch(1e4))
    for name, expected in exact.gradients(batch(1e4)).items():
        np.testing.assert_allclose(found[name], expected, atol=2e-3 * np.abs(expected).max())
    assert not training.gradients(batch(np.inf))["fc.bias"].has_valid_numerics
    assert training.loss_scale == 2**16


def test_an_overflow_in_a_step_in_parts_spares_the_running_statistics(device):
    training = regression(device, normalized=True)
    before, overflowing = bits_of(training.graph.state_dict()), batch() | {"x": X * 1e6}
    training.accumulate(overflowing)
    training.execute_forward(overflowing)
    training.execute_gradient()
    training.update()
    assert bits_of(training.graph.state_dict()) == before
    training.accumulate(batch())
    assert training.graph.parameters["norm.running_mean"].numpy().all()


def test_check_numerics_takes_an_overflow_for_no_fault(device):
    training = regression(device)
    training.execute(batch(1e4), check_numerics=True)
    assert (training.step_count, training.loss_scale) == (0, 2**15)


def test_the_scale_stays_where_it_can_recover(device, monkeypatch):
    monkeypatch.setattr(scaling, "PATIENCE", 1)
    training = regression(device)
    for limit, weight in [(scaling.LOWEST_SCALE, np.nan), (scaling.HIGHEST_SCALE, 0)]:
        training.loss_scale = limit
        training.execute(batch(weight))
        assert training.loss_scale == limit


def test_a_step_that_fails_a_check_leaves_the_scale(device):
    graph = fr.Graph(seed=0)
    logits = layers.FullyConnected(5)(graph.input("x", X.shape))
    loss = layers.Loss("softmax_cross_entropy")(logits, graph.input("y", (8,), "int64"))
    training = fr.TrainingGraph(graph, loss, fr.optimizers.SGD(0.1), device=device, precision="float16")
    with pytest.raises(IndexError):
        training.execute({"x": X * np.inf, "y": np.full(8, 5)})
    assert training.loss_scale == 2**16


def test_a_checkpoint_holds_the_scale_and_its_count(device, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "PATIENCE", 3)
    training, restored = regression(device), regression(device)
    for weight in (1e4, 1, 1):
        training.execute(batch(weight))
    training.save(tmp_path / "run")
    restored.restore(tmp_path / "run")
    for run in (training, restored, fr.TrainingGraph.load(tmp_path / "run", device=device)):
        assert (run.precision, run.loss_scale) == ("float16", 2**15)
        run.execute(batch())
        assert run.loss_scale == 2**16
        assert weights_of(run) == weights_of(training)


@pytest.mark.parametrize(("saved", "wanted", "scale"), [("float32", "float16", 2**16), ("float16", "float32", 1)])
def test_a_run_continues_at_another_precision(saved, wanted, scale, tmp_path):
    training = regression("cpu", precision=saved)
    training.execute(batch())
    training.save(tmp_path / "run")
    loaded = fr.TrainingGraph.load(tmp_path / "run", device="cpu", precision=wanted)
    loaded.execute(batch())
    assert (loaded.step_count, loaded.loss_scale) == (2, scale)


def test_a_bad_scale_is_refused():
    training = regression("cpu")
    for scale in (0, -1, np.inf, "large"):
        with pytest.raises(fr.FerruleError, match="loss_scale must be"):
            training.loss_scale = scale
    assert training.loss_scale == 2**16
    with pytest.raises(fr.ArgumentError, match="but the precision is 'bfloat16'"):
        regression("cpu", precision="bfloat16").loss_scale = 2
