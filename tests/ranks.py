"""What each rank runs in `test_distributed.py`: `mpiexec -n N python ranks.py DEVICE FOLDER SCENARIO...`

A scenario asserts on every rank. Rank 0 leaves each one's failure, or null, in FOLDER/outcomes.json.
"""

import contextlib
import hashlib
import io
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from networks import classifier, samples

import ferrule as fr
from ferrule import layers
from ferrule.backends.cpu import host
from ferrule.graph.training import sums
from ferrule.optimizers import SGD, Adam, ByGlobalNorm, ByNorm

SCENARIOS = {}
world = device = folder = None


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def perceptron(seed=0, **loss):
    graph = fr.Graph(seed=seed)
    x, y = graph.input("x", ("batch", 4)), graph.input("y", ("batch",), dtype="int64")
    hidden = fr.tanh(layers.FullyConnected(70, name="first")(x))
    logits = graph.output("logits", layers.FullyConnected(3, name="last")(hidden))
    return graph, layers.Loss("softmax_cross_entropy", name="criterion", **loss)(logits, y)


def pair(network=perceptron, optimizer=None, **options):
    """A run over all ranks, whose graphs start out different; and one of a single process with rank 0's graph."""
    optimizer = optimizer or SGD(0.3, momentum=0.9)
    return joint(network, optimizer, **options), fr.TrainingGraph(*network(0), optimizer, device=device, **options)


def joint(network=perceptron, optimizer=None, **options):
    optimizer = optimizer or SGD(0.3, momentum=0.9)
    return fr.TrainingGraph(*network(world.rank), optimizer, device=device, communicator=world, **options)


def mine(batch, first=3):
    """Rank 0 has the `first` samples, and the others share the rest."""
    parts = {name: [x[:first], *np.array_split(x[first:], max(world.size - 1, 1))] for name, x in batch.items()}
    return {name: x[world.rank] for name, x in parts.items()} if world.size > 1 else batch


def everyones(item):
    from mpi4py import MPI

    world.barrier()
    return MPI.COMM_WORLD.allgather(item)


def digest(training):
    arrays = {name: np.asarray(x) for name, x in training.graph.state_dict().items()}
    return {name: hashlib.sha256(x.tobytes()).hexdigest() for name, x in arrays.items()}


def assert_bit_equal(training):
    assert everyones(digest(training)) == [digest(training)] * world.size


def assert_near(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_allclose(np.asarray(actual[name]), np.asarray(x), tolerance, tolerance, err_msg=name)


def assert_matches(ours, single, tolerance=2e-5):
    assert_bit_equal(ours)
    assert_near(ours.graph.state_dict(), single.graph.state_dict(), tolerance)


def step_both(ours, single, batches, tolerance=2e-5, first=3):
    for batch in batches:
        assert_near(ours.execute(mine(batch, first)), single.execute(batch), tolerance)
    assert_matches(ours, single, tolerance)


def batches(count=3, size=11):
    return [samples(size, seed) for seed in range(count)]


def on_last_rank(batch, **changes):
    return batch | changes if world.rank == world.size - 1 else batch


@scenario
def the_world():
    assert fr.distributed.init() is world and everyones(world.rank) == list(range(world.size))
    assert world.mean(world.rank) == (world.size - 1) / 2
    mean = world.mean(np.arange(6, dtype=np.float32).reshape(2, 3).T * (world.rank + 1))
    assert mean.dtype == np.float32 and mean.tolist() == (np.arange(6).reshape(2, 3).T * (world.size + 1) / 2).tolist()
    threads = fr.InferenceGraph(perceptron()[0], device="cpu")._site.threads
    assert threads >= 1 and sum(everyones(threads)) <= max(
        world.size, len(set().union(*everyones(host.allowed_cores())))
    )
    with pytest.raises(fr.DataTypeError, match="communicator must come from"):
        fr.TrainingGraph(*perceptron(), communicator=world.rank + 1)


@scenario
def uneven_batches():
    """The test compares the files with PyTorch."""
    training = joint()
    start = training.graph.state_dict()
    losses = [float(training.execute(mine(batch))["loss"]) for batch in batches()]
    assert everyones(losses) == [losses] * world.size
    assert_bit_equal(training)
    if world.rank == 0:
        np.savez(folder / "start.npz", **start)
        np.savez(folder / "end.npz", losses=losses, **training.graph.state_dict())
    if device == "gpu":
        assert (training._site.backend.exchange.nccl is not None) == (world.size < len(fr.devices()))


@scenario
def a_rank_without_samples():
    step_both(*pair(), batches(2), first=0)


@scenario
def denominators():
    def network(seed):
        graph, loss = perceptron(seed, ignore_index=0, class_weights=[1, 2, 5])
        logits, y, n = graph.outputs["logits"], graph.inputs["y"], graph.inputs["y"].shape[0]
        mask, weight = (y == 1).astype("float32"), graph.parameters["last.weight"]
        chosen = y[:, None] == graph.arange(3)
        terms = {
            "sum": 0.01 * (logits**2).sum(),
            "masked": (logits[:, 0] * mask).sum() / fr.maximum(mask.sum(), 1),
            "root": fr.sqrt((logits**2).mean()),
            "penalty": (weight**2).sum(),
            "divided first": (logits / n).sum(),
            "mean of means": logits.mean(0).mean(),
            "product": (logits.T @ logits / n).sum(),
            "dot": logits[:, 0] @ logits[:, 1] / n,
            "undivided dot": logits[:, 0] @ logits[:, 2],
            "stacked": fr.stack([logits.sum(), logits.mean(), weight.sum()]).mean(),
            "dice": (((logits**2 * chosen).sum(0) + 1) / ((logits**2).sum(0) + chosen.sum(0) + 1)).mean(),
            "balance": (chosen.mean(0) * logits.mean(0) * graph.parameters["last.bias"]).sum(),
            "covariance": ((logits.T @ logits / n - np.eye(3, dtype=np.float32)) ** 2).max(),
        }
        return graph, loss + 0.03 * sum(terms.values()), terms | {"hits": (logits.argmax(axis=1) == y).sum()}

    (graph, loss, terms), (twin, its_loss, its_terms) = network(world.rank), network(0)
    ours = fr.TrainingGraph(graph, loss, SGD(0.1), device=device, outputs=terms, communicator=world)
    single = fr.TrainingGraph(twin, its_loss, SGD(0.1), device=device, outputs=its_terms)
    all_ignored_on_rank_0 = samples(11) | {"y": np.array([0, 0, 0, 1, 2, 2, 1, 0, 1, 1, 2])}
    step_both(ours, single, [*batches(2), all_ignored_on_rank_0])
    step_both(ours, single, batches(1), first=0)


@scenario
def fixed_shapes_and_convolutions():
    def network(seed, count):
        graph = fr.Graph(seed=seed)
        hidden = layers.Convolution(5, 3, name="conv")(graph.input("x", (count, 2, 6, 6)))
        twins = graph.parameter("a", (5, 1, 1), "normal") + graph.parameter("b", (5, 1, 1), "normal")  # One gradient.
        graph.parameter("unused", (3,), "normal")
        return graph, (fr.tanh(hidden + twins) ** 2).mean()

    batch = {"x": np.random.default_rng(0).standard_normal((7, 2, 6, 6), np.float32)}
    ours = joint(lambda seed: network(seed, len(mine(batch)["x"])))
    step_both(ours, fr.TrainingGraph(*network(0, 7), SGD(0.3, momentum=0.9), device=device), [batch] * 2)


@scenario
def sums_along_an_axis_without_a_name():
    def network(count):
        graph = fr.Graph(seed=0)
        x, y = graph.input("x", (count, 4)), graph.input("y", (count,), "int64")
        return graph, layers.FullyConnected(12)(x), y

    def means(count, **settings):
        graph, logits, y = network(count)
        mask = (y > 0).astype("float32")
        terms = {
            "by the samples": (logits**2).sum() / count,
            "by the elements": (logits**2).sum() / logits.size,
            "by a count": (logits[:, 0] * mask).sum() / fr.maximum(mask.sum(), 1),
            "of sums": logits.sum(1).mean() + logits.mean(0).sum(),
            "penalty": sum((weight**2).sum() for weight in graph.parameters.values()),
        }
        outputs = terms | {"hits": (y > 0).sum()}
        return fr.TrainingGraph(graph, sum(terms.values()), SGD(0.01), device=device, outputs=outputs, **settings)

    batch = samples(5)
    step_both(means(len(mine(batch, 1)["x"]), communicator=world), means(5), [batch] * 2, first=1)
    for count in (1, 3):
        graph, logits, y = network(count)
        for loss in (
            layers.Loss("softmax_cross_entropy", reduction="sum")(logits, y),
            logits.mean(1).sum(),
            fr.sqrt((logits**2).sum() * (1 / count)),
            logits.T.sum(1).mean(),
            logits[:, 0] @ logits[:, 1],
        ):
            with pytest.raises(fr.ShapeError, match=r"result 'loss' has a sum over the samples .* as 'batch'"):
                fr.TrainingGraph(graph, loss, SGD(0.1), device=device, communicator=world)


@scenario
def clipping_and_buckets():
    with mock.patch.object(sums, "BUCKET_BYTES", 800):
        for clipping in (ByGlobalNorm(0.05), ByNorm(0.05)):
            step_both(*pair(optimizer=SGD(0.3, clipping=clipping)), batches(3, 41), first=1)


@scenario
def parts_of_a_step():
    ours, single = pair()
    first, second, third = batches()
    assert_near(ours.gradients(mine(first)), single.gradients(first))
    for call in (ours.gradients, ours.accumulate, ours.execute_forward):
        with pytest.raises(fr.OutOfRangeError, match="label 3"):
            call(on_last_rank(mine(first), y=np.full_like(mine(first)["y"], 3)))
    for training, own in ((ours, mine), (single, dict)):
        training.accumulate(own(first))
        training.execute_forward(own(second))
        training.execute_gradient()
    assert_near({"": ours.gradient_data("last.bias")}, {"": single.gradient_data("last.bias")})

    ours.save(folder / f"waiting{world.rank}.safetensors")
    resumed = fr.TrainingGraph.load(folder / "waiting0.safetensors", device=device, communicator=world)
    assert [path.name for path in folder.glob("waiting*")] == ["waiting0.safetensors"]
    for training, own in ((ours, mine), (resumed, mine), (single, dict)):
        training.accumulate(own(third))
        training.update()
    assert_matches(ours, single)
    assert_matches(resumed, ours, 0 if device == "cpu" else 1e-6)


@scenario
def recomputed_blocks_and_other_gradients():
    ours, single = pair(recompute=["first", "criterion"], options="compute_all_gradients")
    step_both(ours, single, batches(2))
    assert float(ours.gradient_tensor("loss")) == 1
    assert_near({"x": ours.gradient_tensor("x")}, mine({"x": np.asarray(single.gradient_tensor("x"))}))


@scenario
def user_gradients():
    def network(seed):
        return perceptron(seed)[0], None

    ours, single = pair(network)
    batch = samples(11) | {"logits": np.linspace(-1, 1, 33).reshape(11, 3)}
    for training, part in ((ours, mine(batch)), (single, batch)):
        training.execute_forward({"x": part["x"]})
        training.execute_gradient({"logits": part["logits"]})
        training.update()
    assert_matches(ours, single)


@scenario
def frozen_and_quantized_weights():
    def network(seed):
        graph, loss = perceptron(seed)
        graph.parameters.select("first.weight").quantize(fr.AffineQuantization(bits=8))
        graph.parameters.select("first.bias").freeze()
        return graph, loss

    step_both(*pair(network), batches(2))


@scenario
def embeddings():
    def network(seed):
        graph = fr.Graph(seed=seed)
        rows = layers.Embedding(40, 6, max_norm=1.5, name="table")(graph.input("x", ("batch", "length"), "int64"))
        return graph, fr.sin(rows).mean()

    ours, single = pair(network)
    tokens = np.random.default_rng(0).integers(0, 40, (world.size, 12))
    for _ in range(2):  # Rank 0 has fewer rows than the others, and longer ones.
        own = tokens[world.rank].reshape((2, 6) if world.rank == 0 else (4, 3))
        assert_near(ours.execute({"x": own}), single.execute({"x": tokens}))
    assert_matches(ours, single)
    with pytest.raises(fr.OutOfRangeError, match="index 40"):
        ours.execute(on_last_rank({"x": own}, x=np.full_like(own, 40)))
    assert_matches(ours, single)


@scenario
def batch_norm_and_dropout():
    training, batch = joint(classifier), samples(11)
    weight = training.graph.parameters["first.weight"].numpy()
    training.execute(mine(batch))
    assert_bit_equal(training)
    assert_near(
        {"": training.graph.parameters["norm.running_mean"].numpy()}, {"": 0.1 * (batch["x"] @ weight.T).mean(0)}
    )

    graph = fr.Graph(seed=0)
    graph.output("kept", layers.Dropout(0.5)(graph.input("x", (4096,))))
    dropping = fr.TrainingGraph(graph, device=device, communicator=world)
    first, *others = everyones(np.asarray(dropping.execute_forward({"x": np.ones(4096)})["kept"]))
    assert all(0.45 < (first == other).mean() < 0.55 for other in others)


@scenario
def states_and_linked_graphs():
    def chain(seed, **settings):
        front, back = fr.Graph(seed=seed), fr.Graph(seed=seed)
        front.output("h", layers.FullyConnected(5)(front.input("x", ("batch", 4))))
        h, count = back.input("h", ("batch", 5)), back.state("count", ())
        back.assign(count, count + (h[:, 0] * 0 + 1).sum())
        loss = (layers.FullyConnected(2)(h) ** 2).mean()
        first = fr.TrainingGraph(front, None, SGD(0.3), device=device, **settings)
        second = fr.TrainingGraph(
            back, loss, SGD(0.3), device=device, outputs={"count": fr.stack([count, count])}, **settings
        )
        first.link(second)
        return first, second

    batch = {"x": samples(11)["x"]}
    ours, single = chain(world.rank, communicator=world), chain(0)
    for (first, second), part in ((ours, mine(batch)), (single, batch)):
        for step in range(2):
            first.execute_forward(part)
            assert second.execute()["count"][0] == step * len(part["x"])
            first.execute_gradient()
            first.update()
    for both in zip(ours, single, strict=True):
        assert_matches(*both)


@scenario
def loss_scaling():
    ours, single = pair(precision="float16")
    step_both(ours, single, batches(2), 3e-3)
    before, scale, batch = digest(ours), ours.loss_scale, mine(samples(11))
    ours.execute(on_last_rank(batch, x=np.full_like(batch["x"], np.inf)))
    assert (digest(ours), ours.step_count, ours.loss_scale) == (before, single.step_count, scale / 2)
    ours.accumulate(on_last_rank(batch, x=np.full_like(batch["x"], np.inf)))
    ours.update()
    assert (digest(ours), ours.step_count, ours.loss_scale) == (before, single.step_count, scale / 4)


@scenario
def failures():
    training, batch, last = joint(classifier), mine(samples(11)), world.size - 1
    twin, blame = joint(classifier), "" if world.rank == last else f"rank {last}: "
    before = digest(training)
    with pytest.raises(fr.OutOfRangeError, match=rf"^{blame}criterion: label 7 \(from input 'y'\)"):
        training.execute(on_last_rank(batch, y=np.full_like(batch["y"], 7)))
    with pytest.raises(fr.ShapeError, match=f"^{blame}input 'x' must have shape"):
        training.execute(on_last_rank(batch, x=batch["x"][:, :2]))
    with pytest.raises(fr.OutOfRangeError, match=f"^{blame}criterion: label -1"):
        training.submit(on_last_rank(batch, y=np.full_like(batch["y"], -1))).result()
    with pytest.raises(fr.NumericsError, match=f"^{blame}input 'x': it holds a NaN"):
        training.execute(on_last_rank(batch, x=np.full_like(batch["x"], np.nan)), check_numerics=True)
    twin.execute(batch)
    twin.save(folder / "later.safetensors")
    with pytest.raises(fr.FileAccessError, match=f"^{blame}.*absent"):
        training.restore(folder / ("later.safetensors" if blame else "absent"))
    assert digest(training) == before and training.step_count == 0
    step = training.submit(batch)
    assert world.mean(1) == 1 and step.done()
    assert_matches(training, twin, 0 if device == "cpu" else 1e-6)


@scenario
def disagreements():
    training, batch = joint(), mine(samples(11))
    with pytest.raises(fr.DistributedError, match="rank 0 is in barrier, but rank 1 is in execute"):
        training.execute(batch) if world.rank else world.barrier()
    with pytest.raises(fr.DistributedError, match=r"the shape of x: rank 0 has \(1,\), but rank 1 has \(2,\)"):
        world.mean(np.zeros(world.rank + 1))
    training.learning_rate = 0.5 / (1 + world.rank)
    with pytest.raises(fr.DistributedError, match=r"the learning rate: rank 0 has 0\.5, but rank 1 has 0\.25"):
        training.execute(batch)
    with pytest.raises(fr.DistributedError, match="the ranks differ in the parameter"):
        joint(classifier if world.rank else perceptron)
    training.learning_rate = 0.5
    training.graph.parameters["last.bias"].trainable = world.rank == 0
    with pytest.raises(fr.DistributedError, match="the gradients of"):
        training.execute(batch)
    with pytest.raises(fr.DistributedError, match="the number of samples: rank 0 has 8, but rank 1 has 9"):
        training.fit(samples(8 + world.rank), epochs=1, batch_size=4)
    with pytest.raises(fr.DistributedError if world.rank == 0 else ZeroDivisionError, match="division"):
        training.fit(lambda epoch: [batch] * (1 // (world.rank == 0)), epochs=1)
    assert training.step_count == 0


@scenario
def fit_shards():
    """The last batch has one sample, so all ranks but one are idle in it."""

    def network(seed):
        return perceptron(seed, reduction="sum")

    class Evaluating(fr.Callback):
        def after_step(self, progress):
            seen.append(progress.training.evaluate(data, batch_size=12)["loss"])

    (ours, single), data, seen = pair(network, SGD(0.02)), samples(25), []
    settings = {"epochs": 2, "batch_size": 12, "validation": samples(13, 1), "callbacks": [Evaluating()]}
    with contextlib.redirect_stderr(io.StringIO()) as drawn:
        history = ours.fit(data, **settings)
    assert_near(history, single.fit(data, **settings, progress=False))
    assert everyones("epoch" in drawn.getvalue()) == [rank == 0 for rank in range(world.size)]
    assert_matches(ours, single)
    assert_near({"": seen[:6]}, {"": seen[6:]})


@scenario
def fit_takes_iterables_of_any_length():
    (ours, single), (whole, extra) = pair(), (samples(11), samples(3, 1))
    history = ours.fit([mine(whole), *[extra] * (world.rank == 0)], epochs=2, progress=False)
    assert_near(history, single.fit([whole, extra], epochs=2, progress=False))
    assert_matches(ours, single)


@scenario
def fit_stops_and_resumes():
    class Once(fr.Callback):
        def __init__(self, action):
            self.action = action

        def after_step(self, progress):
            if world.rank == world.size - 1 and progress.batch == 0:
                self.action(progress)

    def fit(**settings):
        training = joint(classifier, Adam(0.05))
        history = training.fit(
            samples(16 * world.size), epochs=3, batch_size=8 * world.size, progress=False, **settings
        )
        return training, history

    path = folder / "fit.safetensors"
    assert fit(checkpoint=path, callbacks=[Once(fr.Progress.stop)])[0].step_count == 1
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=path, callbacks=[Once(lambda progress: os.kill(os.getpid(), signal.SIGINT))])
    assert fr.TrainingGraph.load(path, device="cpu").step_count == 3
    (resumed, its_history), (straight, history) = fit(checkpoint=path), fit()
    assert_matches(resumed, straight, 0 if device == "cpu" else 1e-5)
    assert_near(its_history, history, 0 if device == "cpu" else 1e-5)


@scenario
def fit_stops_early_and_keeps_the_best():
    def fit(training, name, epochs, **settings):
        callbacks = [fr.EarlyStopping(patience=2), fr.SaveBest(folder / name)]
        wrong = samples(5, 1) | {"y": np.zeros(5, int)}
        return training.fit(
            samples(37), epochs=epochs, batch_size=8, validation=wrong, callbacks=callbacks, progress=False, **settings
        )

    ours, single = pair()
    fit(joint(), "best", 1, checkpoint=folder / "early")
    history = fit(ours, "best", 20, checkpoint=folder / "early")
    assert_near(history, fit(single, f"best{world.rank}", 20), 1e-4)
    assert len(history["loss"]) < 20
    ours.restore(folder / "best")
    single.restore(folder / f"best{world.rank}")
    assert_matches(ours, single)


@scenario
def profiles():
    ours, single = pair()
    assert ours.profile(mine(samples(11)))["ranks"] > 0
    ours.execute(mine(samples(11)), options="per_layer_profiling")
    single.execute(samples(11))
    assert_matches(ours, single)


@scenario
def large_layers():
    """Products that go to a GPU's libraries, a loop, and tied weights, in several buckets."""

    def network(seed):
        graph = fr.Graph(seed=seed)
        table, tokens = layers.Embedding(300, 128, init=np.eye(300, 128)), graph.input("x", ("batch", 24), "int64")
        hidden = layers.Convolution(128, 3, padding="same")(table(tokens).transpose(0, 2, 1)).transpose(0, 2, 1)
        hidden = hidden + layers.MultiheadAttention(2, causal=True)(layers.LayerNormalization()(hidden))
        scores = layers.LSTM(128)(hidden) @ table.weight.T
        return graph, layers.Loss("softmax_cross_entropy")(scores, tokens)

    data = [{"x": np.random.default_rng(seed).integers(0, 300, (40, 24))} for seed in range(3)]
    with mock.patch.object(sums, "BUCKET_BYTES", 2**18):
        step_both(*pair(network, SGD(0.3, clipping=ByGlobalNorm(0.1))), data, 1e-4, first=7)
        step_both(*pair(network, precision="bfloat16"), data, 2e-2, first=7)


if __name__ == "__main__":
    world, device, folder = fr.distributed.init(), sys.argv[1], Path(sys.argv[2])
    outcomes = {}
    for name in sys.argv[3:]:
        failure = None
        try:
            with world._during(name):  # So that a rank which fails an assertion does not leave the others behind.
                SCENARIOS[name]()
                world.barrier()
        except (Exception, pytest.fail.Exception):
            failure = f"rank {world.rank}: {traceback.format_exc()}"
        outcomes[name] = "\n".join(filter(None, everyones(failure))) or None
        if world.rank == 0:
            (folder / "outcomes.json").write_text(json.dumps(outcomes))
