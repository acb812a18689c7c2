"""The chat example's model: its speed beside llama.cpp from one Q4_0 file, its memory, and its perplexity."""

import ctypes
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import ferrule as fr
from benchmarks import report
from benchmarks.sides import DisagreementError
from benchmarks.timing import Contender, Machine, Pace, compare
from benchmarks.workers import Worker

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import chat
import llama

CONTEXT = 1024
TASKS = {"prompt of 512": (0, 512, 512), "128 tokens": (0, 128, 1), "128 tokens after 512": (512, 128, 1)}
"""The tokens that the cache holds at the start, those that are timed, and how many of them are given at a time."""
TOKENS = np.random.default_rng(0).integers(100, 20000, CONTEXT).tolist()
WINDOW, WINDOWS = 512, 8
SCHEMES = {
    "8 bits": fr.AffineQuantization(8),
    "4 bits": fr.AffineQuantization(4),
    "4 bits, symmetric": fr.AffineQuantization(4, symmetric=True),
    "4 bits, k-means table": fr.LUTQuantization(4),
    "4 bits, NF4 table": fr.LUTQuantization(4, table="nf4"),
    "2 bits": fr.AffineQuantization(2),
}


def write_gguf(folder: Path, path: Path) -> None:
    """The model in `folder` as a GGUF file of float16."""
    import gguf

    config, vocabulary = llama.Config(folder), json.loads((folder / "tokenizer.json").read_bytes())["model"]
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.depth)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(config.depth)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.hidden)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.groups)
    writer.add_rope_freq_base(config.rotation["base"])
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in vocabulary["merges"]])
    for name, x in llama.read_weights(folder, None).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # The two halves of each head become pairs.
            x = x.reshape(-1, 2, config.head_size // 2, config.width).swapaxes(1, 2).reshape(x.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), x.astype("float16" if x.ndim == 2 else "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_q4_0(folder: Path, path: Path) -> None:
    """The model in `folder` as llama.cpp quantizes it."""
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    write_gguf(folder, whole := path.with_suffix(".float16"))
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings)):
        raise DisagreementError("llama.cpp could not quantize the model.")


@contextmanager
def q4_0_file(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        with Worker(__name__) as worker:
            worker.make("write_q4_0", folder, path := Path(temporary, "q4_0.gguf"))
        yield path


class Reader(Contender):
    def read(self, start: int, tokens: list[int]) -> np.ndarray:
        """Put `tokens` into the cache from `start` on, and return the logits of the next."""
        raise NotImplementedError

    def choose(self, held: int, count: int, at_a_time: int) -> None:
        self.read(0, TOKENS[: max(held, 1)])
        self._runs = [(start, TOKENS[start : start + at_a_time]) for start in range(held, held + count, at_a_time)]

    def step(self) -> None:
        for run in self._runs:
            self.read(*run)

    def block(self, seconds: float) -> float:
        """One step, which is long enough."""
        self.read(*self._runs[0])
        start = time.perf_counter()
        self.step()
        return time.perf_counter() - start


class FerruleReader(Reader):
    def __init__(self, folder: Path, weights: Path, threads: int) -> None:
        self._model = llama.Conversation(llama.Config(folder, interleaved=True), llama.Cache(CONTEXT, "float16"))
        self._model.graph.load_state_dict(llama.read_weights(folder, weights))
        self._model.start(device="cpu", threads=threads, precision="int8")

    def read(self, start: int, tokens: list[int]) -> np.ndarray:
        del self._model.tokens[start:]
        return self._model.read(tokens)


class LlamaCppReader(Reader):
    """It goes round the Python wrapper's own bookkeeping."""

    def __init__(self, weights: Path, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention}
        self._api, self._model = llama_cpp, llama_cpp.Llama(str(weights), n_ctx=CONTEXT, verbose=False, **settings)

    def read(self, start: int, tokens: list[int]) -> np.ndarray:
        api, context, ids = self._api, self._model.ctx, (ctypes.c_int32 * len(tokens))(*tokens)
        api.llama_memory_seq_rm(api.llama_get_memory(context), 0, start, -1)
        if api.llama_decode(context, api.llama_batch_get_one(ids, len(tokens))):
            raise DisagreementError("llama.cpp could not read the tokens.")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (self._model.n_vocab(),))


def text_tokens(folder: Path) -> list[int]:
    """The start of the language reference that Python's `help` shows."""
    text = " ".join(" ".join(topics.values()).split())[: 10 * WINDOW * WINDOWS]
    return chat.Chat(folder).tokenizer.encode(text).ids[: WINDOW * WINDOWS]


def print_speed(folder: Path, weights: Path, machine: Machine, pace: Pace) -> None:
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(__name__)) for _ in range(3)]
        ours = workers[0].make("FerruleReader", folder, weights, machine.threads)
        setups = {
            name: worker.make("LlamaCppReader", weights, machine.threads, name == "on")
            for name, worker in zip(("on", "off"), workers[1:], strict=True)
        }
        text = text_tokens(folder)[:101]
        for theirs in setups.values():
            for run in ((0, text[:100]), (100, text[100:])):
                actual, expected = ours.call("read", *run), theirs.call("read", *run)
                if not (error := np.linalg.norm(actual - expected) / np.linalg.norm(expected)) < 0.1:
                    raise DisagreementError(f"the logits differ from llama.cpp's by {error:.2g}.")
        report.heading("decode", "Ferrule, tokens/s", "llama.cpp, tokens/s", "Times faster", "Its flash attention")
        for name, task in TASKS.items():
            for reader in (ours, *setups.values()):
                reader.call("choose", *task)
            result = compare(ours, setups, pace)
            rates = (f"{task[1] / seconds:.0f}" for seconds in (result.ours, result.theirs))
            report.row(name, *rates, f"{result.ratio:.2f}", result.setup)


def run_chat(*arguments: str) -> None:
    sys.argv = ["chat.py", *arguments]
    chat.main()


def print_memory(folder: Path, weights: Path) -> None:
    """The peak of the chat example's process, which has to compile first or finds its programs in the cache."""
    report.heading("chat from Q4_0", "Peak memory, MiB")
    with tempfile.TemporaryDirectory() as cache:
        for name in ("empty cache", "warm cache"):
            with Worker(__name__, {"FERRULE_CACHE_DIR": cache}) as worker:
                worker.make("run_chat", f"--model={folder}", f"--weights={weights}", "--fast", "--tokens=20", "Hello!")
                report.row(name, f"{worker.peak_bytes() / 2**20:.0f}")


def print_decode(machine: Machine, pace: Pace) -> None:
    if find_spec("llama_cpp") is None:
        sys.exit("error: decode needs llama.cpp, built for this host: pip install llama-cpp-python")
    folder = llama.find_model(llama.DEFAULT_MODEL)
    with q4_0_file(folder) as weights:
        print_speed(folder, weights, machine, pace)
        print_memory(folder, weights)


def print_perplexity(machine: Machine, _: Pace) -> None:
    folder, graph = llama.find_model(llama.DEFAULT_MODEL), fr.Graph()
    tokens = graph.input("tokens", (1, WINDOW), "int64")
    logits = llama.Llama(llama.Config(folder))(tokens)
    graph.output("loss", fr.layers.Loss("softmax_cross_entropy")(logits[:, :-1], tokens[:, 1:]))
    weights, windows = llama.read_weights(folder, None), np.reshape(text_tokens(folder), (-1, 1, WINDOW))

    def perplexity(precision: str | None) -> str:
        inference = fr.InferenceGraph(graph, device=machine.device, threads=machine.threads, precision=precision)
        return f"{np.exp(np.mean([float(inference.execute({'tokens': x})['loss']) for x in windows])):.2f}"

    report.heading("Weights", "MiB", "Perplexity", "With int8 activations")
    for name, scheme in {"float32": None, **SCHEMES}.items():
        graph.load_state_dict(weights)
        if scheme:
            graph.parameters.quantize(scheme)
        nbytes = sum(x.quantized.nbytes if x.quantized else 4 * x.size for x in graph.parameters.values())
        rounds = isinstance(scheme, fr.AffineQuantization) and not machine.is_gpu
        report.row(name, f"{nbytes / 2**20:.0f}", perplexity(None), perplexity("int8") if rounds else "")
