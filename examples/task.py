"""The examples' task: classify scikit-learn's digits, or Zalando Research's Fashion-MNIST."""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", choices=["digits", "fashion-mnist"], default="digits")
    parser.add_argument("--data-dir", type=Path, help="a folder with Fashion-MNIST's .gz files")


def load(name: str = "digits", folder: Path | None = None) -> tuple[Split, Split]:
    """The training set and the test set, as flat images in [0, 1] and their labels."""
    if folder:
        splits = [_read_idx(folder, prefix) for prefix in ("train", "t10k")]
    elif name == "fashion-mnist":
        splits = keras.datasets.fashion_mnist.load_data()
    else:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        splits = [(images[part], labels[part]) for part in np.split(order, [1440])]
    train, test = (
        ((x.reshape(len(x), -1) / x.max()).astype("float32"), y.astype("int32")) for x, y in splits
    )
    return train, test


def _read_idx(folder: Path, prefix: str) -> Split:
    def read(name: str, header_bytes: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    labels = read("labels-idx1", 8)
    return read("images-idx3", 16).reshape(len(labels), -1), labels


def classifier(features: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((features,)),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, dtype="float32"),
        ]
    )
