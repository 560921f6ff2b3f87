"""The distilgpt2 example, against the `transformers` package."""

import jax
import numpy as np
import pytest

import lossland as ll

pytestmark = pytest.mark.slow
TEXTS = ["Shortcuts widen the basin.", "Yes", "A deep plain net trains worse than a shallow one, oddly.", "It is so."]


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers")
    from examples import distilgpt2

    return distilgpt2


@pytest.fixture(scope="module")
def params(example):
    return example.weights()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("side", ["right", "left"])
def test_the_loss_is_that_of_transformers_at_any_batch_size(side, example, params, broadcasting):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL, padding_side=side, pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    # A text's first token is not predicted, also after padding.
    labels, positions = torch.where(mask.cumsum(1) * mask > 1, ids, -100), (mask.cumsum(1) - 1).clamp(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL)
    expected = model(**batch, labels=labels, position_ids=positions).loss.item()
    data = example.tokenised(TEXTS) if side == "right" else {name: one.numpy() for name, one in batch.items()}
    for batch_size in (None, 1, 3):
        found = ll.evaluate(example.loss, params, data, batch_size=batch_size)
        assert found["loss"] == pytest.approx(expected, abs=1e-4)


def test_every_filter_has_its_weights_norm(example, params, key, broadcasting):
    (direction,) = ll.random_directions(key, params, 1, loss=example.loss, data=example.tokenised(TEXTS))
    for name, weight in jax.device_get(params).items():
        if weight.ndim != 2:
            assert not direction[name].any()
            continue
        # GPT-2 keeps its matrices as (in, out), and a table has a row for each token or position.
        inputs = 1 if name.endswith(("wte.weight", "wpe.weight")) else 0
        norms = [np.linalg.norm(np.asarray(one, float), axis=inputs) for one in (direction[name], weight)]
        np.testing.assert_allclose(*norms, rtol=1e-4)
