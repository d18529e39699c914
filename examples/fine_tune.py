"""Fine-tunes a pretrained BERT with LoRA: horovodrun -np 2 python examples/fine_tune.py FOLDER

It learns from which package of Python's own library a docstring comes. The model is MiniLM, by
Sentence Transformers, from Hugging Face. FOLDER takes the backup and the export.
"""

import argparse
import ast
import json
import math
import sysconfig
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import safetensors.numpy
import tokenizers
from keras import layers, ops

import hvdtape as hvd

PACKAGES = ("asyncio", "email", "logging", "unittest")
LENGTH, BATCH, ACCUMULATION = 24, 16, 2  # The batch is that of all ranks together.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or a folder")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()


def fetch(name):
    own = Path(arguments.model, name)
    return str(own) if own.exists() else huggingface_hub.hf_hub_download(arguments.model, name)


def docstrings(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                yield text


def classifier(config, weights):
    """The pretrained weights are frozen. LoRA adapts each attention's queries and values."""
    width, heads = config["hidden_size"], config["num_attention_heads"]

    def loaded(layer, x, *values):
        y = layer(x)
        layer.set_weights(values)
        layer.trainable = False
        return y

    def dense(x, name, lora_rank=None, **options):
        kernel, bias = weights[f"{name}.weight"].T, weights[f"{name}.bias"]
        y = loaded(layer := layers.Dense(len(bias), **options), x, kernel, bias)
        if lora_rank:
            layer.trainable = True
            layer.enable_lora(lora_rank)
        return y

    def norm(x, name):
        layer = layers.LayerNormalization(epsilon=config["layer_norm_eps"])
        return loaded(layer, x, *(weights[f"{name}.LayerNorm.{n}"] for n in ("weight", "bias")))

    tokens = keras.Input((LENGTH,), dtype="int32")
    is_text = ops.cast(tokens > 0, "float32")
    word, place, kind = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = loaded(layers.Embedding(*word.shape), tokens, word)
    x = norm(x + (place[:LENGTH] + kind[0]), "embeddings")
    for number in range(config["num_hidden_layers"]):
        name = f"encoder.layer.{number}"
        query, key, value = (
            layers.Reshape((LENGTH, heads, -1))(dense(x, f"{name}.attention.self.{part}", rank))
            for part, rank in (("query", 8), ("key", None), ("value", 8))
        )
        scores = ops.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(width / heads)
        shares = ops.softmax(scores - 1e4 * (1 - is_text[:, None, None]))
        mixed = layers.Reshape((LENGTH, width))(ops.einsum("bhqk,bkhd->bqhd", shares, value))
        x = norm(x + dense(mixed, f"{name}.attention.output.dense"), f"{name}.attention.output")
        hidden = dense(x, f"{name}.intermediate.dense", activation="gelu")
        x = norm(x + dense(hidden, f"{name}.output.dense"), f"{name}.output")
    mean = ops.einsum("bt,btd->bd", is_text, x) / ops.sum(is_text, 1, keepdims=True)
    return keras.Model(tokens, layers.Dense(len(PACKAGES))(mean))


hvd.init()
keras.utils.set_random_seed(0)
tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json"))
tokenizer.truncation, tokenizer.padding = tokenizers.Truncation(max_length=LENGTH), None
encode = tokenizer.compile().encode
labels = {text: label for label, package in enumerate(PACKAGES) for text in docstrings(package)}
order = np.random.default_rng(0).permutation(len(labels))
x = keras.utils.pad_sequences([encode(text).ids for text in labels], LENGTH, padding="post")[order]
y = np.array(list(labels.values()))[order]
updates = len(x) * 4 // 5 // (BATCH * ACCUMULATION)
split = updates * BATCH * ACCUMULATION

config = json.loads(Path(fetch("config.json")).read_text())
model = classifier(config, safetensors.numpy.load_file(fetch("model.safetensors")))
# A schedule counts updates, not batches.
rate = keras.optimizers.schedules.CosineDecay(
    0.0, updates * arguments.epochs - 5, warmup_target=3e-3, warmup_steps=5
)
model.compile(
    keras.optimizers.AdamW(rate, global_clipnorm=1.0),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
hvd.distribute(model, backward_passes_per_step=ACCUMULATION, average_aggregated_gradients=True)
model.fit(
    *hvd.shard((x[:split], y[:split])),
    batch_size=BATCH // hvd.size(),
    epochs=arguments.epochs,
    callbacks=[keras.callbacks.BackupAndRestore(str(arguments.folder / "backup"))],
    verbose=2,
)
_, accuracy = model.evaluate(*hvd.shard((x[split:], y[split:])), verbose=0)
if hvd.rank() == 0:
    print(f"test accuracy: {100 * accuracy:.1f}%")
    model.export(str(arguments.folder / "export"))
    np.savez(arguments.folder / "test.npz", tokens=x[split:], labels=y[split:])
