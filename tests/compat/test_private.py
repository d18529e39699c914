"""The frameworks' private names are listed in one place, and a missing one stops the job."""

import re

import keras
import pytest
import tensorflow as tf

from hvdtape._compat import keras_compat, private
from tests.support import jobs

PACKAGE = jobs.ROOT / "hvdtape"
SOURCES = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
OUR_OWN = "._compressor ._exit ._commits ._save_for_change ._take_over ._undo_training"


@pytest.mark.parametrize("entry", sorted(private.ATTRIBUTES))
def test_every_listed_name_is_used(entry):
    name = entry.rpartition(".")[2]
    assert any(name in text for path, text in SOURCES.items() if path.name != "private.py")


def test_no_private_name_is_used_past_the_list():
    attribute = r"(?<!self)(?<!hvdtape)\._(?!_|replace\b|fields\b)[a-z]\w*"
    not_code = r'^ *(from|import) .*|"(hvdtape|tensorflow|keras)\..*"|"[A-Z]\w+\._\w+"'
    for path, text in SOURCES.items():
        if path.name != "driver.py":  # That one becomes part of Horovod.
            found = re.findall(attribute, re.sub(not_code, "", text, flags=re.M))
            assert set(found) <= set(OUR_OWN.split()), path
        if path.parent.name != "_compat":
            assert not re.search(r"tensorflow\.python|keras\.src", text), path


@pytest.mark.parametrize("entry", private.SET_IN)
def test_an_optional_attribute_may_be_absent_only_while_its_module_has_the_name(entry, monkeypatch):
    assert private.get(object(), entry) is None
    monkeypatch.setitem(private.SET_IN, entry, "json")
    with pytest.raises(RuntimeError, match=f"needs `{entry.rpartition('.')[2]}`.*tested.md"):
        private.get(object(), entry)


@pytest.mark.parametrize("kind", keras_compat.CALLBACK_STATE)
def test_a_callbacks_state_that_keras_has_renamed_is_not_left_out_of_backups(kind, monkeypatch):
    assert keras_compat.learnt_attributes(kind)
    monkeypatch.setitem(keras_compat.CALLBACK_STATE, kind, ("renamed",))
    with pytest.raises(RuntimeError, match="needs `renamed`"):
        keras_compat.learnt_attributes(kind)


def test_a_keras_that_keeps_masks_elsewhere_is_refused(monkeypatch):
    monkeypatch.setattr(keras.layers.Masking, "__call__", lambda self, inputs: inputs)
    keras_compat._require_masks_on_tensors.cache_clear()
    with pytest.raises(RuntimeError, match="needs `_keras_mask`"):
        keras_compat.mask_of(tf.ones([1]))


def test_a_missing_module_is_named():
    with pytest.raises(RuntimeError, match=r"needs `keras\.src\.gone\.name`"):
        private.load("keras.src.gone.name")
