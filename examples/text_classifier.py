"""Fine-tune MiniLM's ONNX file to sort texts, save the result as ONNX, and check that file in ONNX Runtime.

The default data, messages.tsv, is 64 model-written messages to a shop.
"""

import csv
from pathlib import Path

import command_line
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import ferrule as fr

BATCH_SIZE, LONGEST = 16, 128
FILES = ["onnx/model.onnx", "tokenizer.json"]


def read_table(path: Path) -> tuple[list[str], list[str]]:
    """The columns that are headed `text` and `label`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            heading = file.readline()
            delimiter = max("\t,;", key=heading.count)
            names = [name.strip().lower() for name in next(csv.reader([heading], delimiter=delimiter), [])]
            rows = list(csv.DictReader(file, names, delimiter=delimiter, strict=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise command_line.DataError(f"{path} is not a CSV or TSV file in UTF-8 ({error}).") from error
    if not {"text", "label"} <= set(names):
        raise command_line.DataError(f"{path} needs the columns text and label, but its first line has {names}.")
    for number, row in enumerate(rows, 1):
        if None in row or not (row["text"] and row["label"]):
            raise command_line.DataError(f"row {number} of {path} lacks a text or a label, or has a cell too many.")
    if len(rows) < 4 or len({row["label"].strip() for row in rows}) < 2:
        raise command_line.DataError(f"{path} needs at least four rows and two labels.")
    return [row["text"] for row in rows], [row["label"].strip() for row in rows]


def tokenize(texts: list[str], path: Path) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    encoded = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(text, field) for text in encoded], np.int64) for name, field in fields.items()}


def main() -> None:
    parser = command_line.parser(__doc__, epochs=6)
    default = Path(__file__).with_name("messages.tsv")
    parser.add_argument("--data", type=Path, default=default, help="a CSV or TSV file with the columns text and label")
    parser.add_argument(
        "--model",
        default="Xenova/all-MiniLM-L6-v2",
        help=f"a folder or a Hugging Face repository with {' and '.join(FILES)} (default: %(default)s)",
    )
    parser.add_argument("--output", type=Path, default=Path("classifier.onnx"), help="(default: %(default)s)")
    options = parser.parse_args()
    texts, names = read_table(options.data)
    classes, labels = np.unique(names, return_inverse=True)
    folder = command_line.model_folder(options.model, FILES)

    graph = fr.onnx.load(folder / FILES[0], seed=options.seed)
    data = {name: x for name, x in tokenize(texts, folder / FILES[1]).items() if name in graph.inputs}
    tokens, mask = next(iter(graph.outputs.values())), graph.inputs["attention_mask"][..., None].astype("float32")
    logits = fr.layers.FullyConnected(len(classes), init=0, name="head")((tokens * mask).sum(1) / mask.sum(1))
    targets = graph.input("labels", tokens.shape[:1], "int64")
    loss = fr.layers.Loss("softmax_cross_entropy")(logits, targets)
    accuracy = (logits.argmax(-1) == targets).astype("float32").mean()

    held_out, seen = np.split(np.random.default_rng(options.seed).permutation(len(texts)), [len(texts) // 4])
    train, test = ({name: x[rows] for name, x in (data | {"labels": labels}).items()} for rows in (seen, held_out))
    # The new head has everything to learn, and the rest little.
    optimizer = fr.optimizers.AdamW(3e-5, groups=[fr.optimizers.Group("head.*", rate_scale=100)])
    training = fr.TrainingGraph(graph, loss, optimizer, device=options.device, outputs={"accuracy": accuracy})
    history = training.fit(train, epochs=options.epochs, batch_size=BATCH_SIZE, validation=test)
    print(f"Accuracy on {len(held_out)} unseen texts: {history['val_accuracy'][-1]:.1%}")

    classifier = graph.extract({"logits": logits})
    fr.onnx.save(classifier, options.output)
    sample = {name: test[name][:BATCH_SIZE] for name in classifier.inputs}
    ours = np.asarray(fr.InferenceGraph(classifier, device=options.device).execute(sample)["logits"])
    (theirs,) = onnxruntime.InferenceSession(options.output).run(None, sample)
    print(f"Saved {options.output}, whose logits stand for {', '.join(classes)}")
    print(f"Largest difference from ONNX Runtime: {np.abs(ours - theirs).max():.7f}")


if __name__ == "__main__":
    command_line.run(main)
