"""GGUF files, against the `gguf` package's own `dequantize`."""

import gzip

import ml_dtypes
import numpy as np
import pytest
from harness import assert_close

import ferrule as fr
from ferrule.quantization.gguf import BLOCKS

gguf = pytest.importorskip("gguf")
Kind = gguf.GGMLQuantizationType


def write(path, tensors, **options):
    """`tensors` maps each name to an array and its type of block, if it has one."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(3)
    writer.add_token_list(["a", "é"])
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, *shape):
    """Rows of 512 values with every bit at random, but for blocks whose scales would not be finite."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) * 512 // values
    blocks = np.random.default_rng(kind).integers(0, 256, (2 * count + 9, size), np.uint8)
    with np.errstate(all="ignore"):
        usable = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    return blocks[usable][:count].reshape(*shape, -1)


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_keep_their_values(name, device, tmp_path):
    kind = Kind[name]
    blocks = {"matrix": random_blocks(kind, 21), "stack": random_blocks(kind, 2, 3)}
    tensors, _ = fr.load_gguf(write(tmp_path / "m.gguf", {key: (x, kind) for key, x in blocks.items()}))
    for key, x in blocks.items():
        np.testing.assert_array_equal(tensors[key], gguf.dequantize(x, kind))
    graph, q, x = fr.Graph(), tensors["matrix"], np.random.default_rng(0).normal(size=(1, 512))
    graph.output("y", graph.input("x", x.shape) @ graph.parameter("w", q.shape, q).T)
    y = fr.InferenceGraph(graph, device=device).execute({"x": x})["y"]
    assert_close(y, x @ gguf.dequantize(blocks["matrix"], kind).T)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_tensors_and_metadata_in_either_byte_order(order, tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
    blocks = gguf.quantize(x, Kind.Q8_0)
    stored, halves = blocks.copy(), x.astype(ml_dtypes.bfloat16)
    if order is gguf.GGUFEndian.BIG:
        stored[:, :2] = blocks[:, 1::-1]
    plain = {"f32": x, "f16": x.astype(np.float16), "i32": np.arange(5, dtype=np.int32)}
    written = {name: (array.copy(), None) for name, array in plain.items()}
    written |= {"bf16": (halves.view(np.uint16).copy(), Kind.BF16), "q8": (stored, Kind.Q8_0)}
    tensors, metadata = fr.load_gguf(str(write(tmp_path / "M.GGUF", written, endianess=order)))
    for name, expected in (plain | {"bf16": halves, "q8": gguf.dequantize(blocks, Kind.Q8_0)}).items():
        np.testing.assert_array_equal(np.asarray(tensors[name]), expected, strict=True)
    assert (metadata["llama.block_count"], metadata["tokenizer.ggml.tokens"]) == (3, ["a", "é"])


def test_files_that_cannot_be_read(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": (random_blocks(Kind.Q4_0, 4), Kind.Q4_0)})
    whole = path.read_bytes()
    for contents in [gzip.compress(whole), *(whole[:length] for length in [*range(0, 260, 7), len(whole) - 1])]:
        path.write_bytes(contents)
        with pytest.raises(fr.FileFormatError, match=r"m\.gguf: the file is cut short or damaged"):
            fr.load_gguf(path)
    with pytest.raises(fr.FileFormatError, match=r"tensors 'w' have the block types 'Q2_K'\. Ferrule reads .*Q4_0"):
        fr.load_gguf(write(path, {"w": (random_blocks(Kind.Q2_K, 1), Kind.Q2_K)}))
    with pytest.raises(FileNotFoundError, match="absent"):
        fr.load_gguf(tmp_path / "absent")
