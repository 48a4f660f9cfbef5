"""Scores equal those of sentence-transformers' cross-encoders."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.kind import checkpoint_kind
from model_runtime.pooling.inputs import PoolingOptions
from model_runtime.pooling.reranker import Reranker
from tests.resources import RERANKER, real_text
from tests.tiny_models import randomize

DOCUMENTS = ["Paris is the capital of France.", "", "Naïve 日本語 [SEP] 🦙", real_text()[:4000]]


def assert_scores_match(path, query):
    expected = CrossEncoder(str(path), device="cpu").predict([(query, text) for text in DOCUMENTS])
    scores, _ = Reranker(path).embed(DOCUMENTS, PoolingOptions(query=query, truncate=True))
    np.testing.assert_allclose(scores[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("length", [30, 1500, 6000])  # long queries are cut too
def test_ms_marco_equals_sentence_transformers(length):
    assert checkpoint_kind(resolve(RERANKER)) == "reranker"
    assert_scores_match(resolve(RERANKER), real_text()[500 : 500 + length])


def write_classifier(folder, labels):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(num_labels=labels, **sizes)
    randomize(transformers.BertForSequenceClassification(config)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(resolve(RERANKER)).save_pretrained(folder)
    return folder


def test_the_activation_is_a_sigmoid_unless_the_library_saved_another(tmp_path):
    plain = write_classifier(tmp_path / "plain", labels=1)
    assert_scores_match(plain, "Capital?")
    saved = CrossEncoder(str(plain), device="cpu", activation_fn=torch.nn.Tanh(), max_length=40)
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    assert checkpoint_kind(tmp_path / "saved") == "reranker"
    assert_scores_match(tmp_path / "saved", "Capital?")


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    with pytest.raises(StartError, match="3 labels"):
        Reranker(write_classifier(tmp_path, labels=3))
