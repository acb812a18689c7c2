"""The Llama examples: small models against `transformers`, and the real one if it can be downloaded."""

import io
import json
import sys
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from harness import assert_close

import ferrule as fr
from ferrule.runtime import executable

pytest.importorskip("gguf")
transformers = pytest.importorskip("transformers")

from benchmarks.language import chat, llama, write_gguf  # noqa: E402

TEMPLATE = "{% for m in messages %}{{ m.role[0] + m.content + '$' }}{% endfor %}{{ 'a' if add_generation_prompt }}"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def small_model(folder, **settings):
    """A model with seeded weights and a token for each byte, saved as Hugging Face saves one."""
    from tokenizers import ByteLevelBPETokenizer
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    vocabulary = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=256, **sizes, initializer_range=0.1, eos_token_id=vocabulary["$"], **settings
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder, max_shard_size="200KB")
    ByteLevelBPETokenizer(vocabulary, []).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return model


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def started(folder, context, device, weights=None):
    conversation = llama.Conversation(llama.Config(folder, interleaved=llama.is_gguf(weights)), llama.Cache(context))
    conversation.graph.load_state_dict(llama.read_weights(folder, weights))
    conversation.start(device=device)
    return conversation


@pytest.mark.parametrize("from_gguf", [False, True])
def test_logits_follow_transformers_and_a_token_compiles_nothing(from_gguf, device, tmp_path, monkeypatch):
    rope = LLAMA_3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}
    settings = {"num_key_value_heads": 2, "tie_word_embeddings": True}
    model = small_model(tmp_path, **settings if from_gguf else {"attention_bias": True, "rope_parameters": rope})
    if from_gguf:
        write_gguf(tmp_path, tmp_path / "model.gguf")
        model.load_state_dict({name: x.half() for name, x in model.state_dict().items()})
    tokens = np.random.default_rng(0).integers(0, 256, 140).tolist()
    expected, conversation = (
        logits_of(model, tokens),
        started(tmp_path, 140, device, tmp_path / "model.gguf" if from_gguf else None),
    )
    monkeypatch.setattr(executable, "compile_function", None)
    for start, stop in [(0, 70), (70, 71), (71, 130), (130, 140)]:
        assert_close(conversation.read(tokens[start:stop]), expected[stop - 1], 1e-4)
    with pytest.raises(llama.DataError, match="141 tokens do not fit in a cache of 140"):
        conversation.read([1])


def output_of(example, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [example.__name__, *map(str, arguments)])
    with redirect_stdout(io.StringIO()) as output:
        example.main()
    return output.getvalue()


def test_chat_gives_the_same_answers_from_its_packed_file(tmp_path, monkeypatch):
    small_model(tmp_path)
    common, packed = ["--model", tmp_path, "--tokens=12", "--fast", "--temperature=0"], tmp_path / "packed"
    first = output_of(chat, *common, "--bits=4", "--save", packed, "Hello", "Again", monkeypatch=monkeypatch)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\nAgain\n"))
    assert output_of(chat, *common, "--weights", packed, monkeypatch=monkeypatch) == first
    assert len(first) > 12 and fr.Graph.load(packed).parameters["lm_head.weight"].quantized.bits == 4


def test_mistakes_are_named(tmp_path, monkeypatch):
    small_model(tmp_path)
    write_gguf(tmp_path, tmp_path / "model.gguf")
    for mistake in ("--temperature=-1", "--temperature=nan", "--seed=-1"):
        with pytest.raises(SystemExit, match="2"):
            output_of(chat, "--model", tmp_path, mistake, monkeypatch=monkeypatch)
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"rope_parameters": {"rope_theta": 5}, "eos_token_id": 0})
    )
    assert llama.Config(tmp_path).stops == {0}
    with pytest.raises(llama.DataError, match=r"another model: llama\.rope\.freq_base is 10000\.0, not 5"):
        llama.read_weights(tmp_path, tmp_path / "model.gguf")
    for name, read in [
        ("config.json", llama.Config),
        ("tokenizer.json", chat.Chat),
        ("model.safetensors", lambda folder: llama.read_weights(folder, None)),
    ]:
        (tmp_path / name).write_text("{")
        with pytest.raises(llama.DataError, match=f"{name} cannot be used"):
            read(tmp_path)


def test_adapters_learn_their_lessons(tmp_path, monkeypatch):
    import adapters

    small_model(tmp_path)
    (tmp_path / "lessons.json").write_text(json.dumps({"One?": "Yes", "Two?": "No"}), encoding="utf-8-sig")
    arguments = "--model", tmp_path, "--lessons", tmp_path / "lessons.json", "--epochs=300", "--rank=8"
    assert output_of(adapters, *arguments, monkeypatch=monkeypatch).endswith("> One?\nYes\n> Two?\nNo\n")


@pytest.mark.slow
def test_the_real_model_matches_transformers(device):
    try:
        folder = llama.find_model(llama.DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    talk, messages = chat.Chat(folder), [{"role": "user", "content": "What is the capital of France?"}]
    tokens = talk.encode(messages)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokens == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = logits_of(transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)
    conversation = started(folder, 128, device)
    assert_close(conversation.read(tokens[:-1]), expected[-2], 1e-5)
    assert_close(conversation.read(tokens[-1:]), expected[-1], 1e-5)
    assert "Paris" in "".join(talk.pieces(conversation.answer(tokens, np.argmax, {tokenizer.eos_token_id})))
