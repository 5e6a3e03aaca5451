"""The batches that people have, against each sample run alone."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels.execution import packing
from lifelong_kernels.importance import likelihoods
from tests.support.architectures import SMALL, Net, gpt2_model, llama_model
from tests.support.importance_oracle import (
    assert_importance_close,
    each_estimator,
    reference_importance,
    single_samples,
)
from tests.support.training import mlp

TEXTS = [[3, 5, 7, 9, 2], [4, 6], [8, 1, 3, 3, 5, 2, 7], [9, 2, 4]]
EXAMPLES = [
    {"input_ids": text, "labels": [-100] * (len(text) // 2) + text[len(text) // 2 :]}
    for text in TEXTS
]
TINY = {**SMALL, "vocab_size": 10}


def next_tokens(model, example):
    labels = torch.tensor(example["labels"][1:])
    logits = model(torch.tensor([example["input_ids"]])).logits[0, :-1]
    return logits[labels != -100], labels[labels != -100]


def trl(examples, **options):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    return DataCollatorForLanguageModeling(0, **options)(examples)


def packed(examples):
    joined = {key: [token for each in examples for token in each[key]] for key in examples[0]}
    return {**joined, "seq_lengths": [len(each["input_ids"]) for each in examples]}


def padded(rows, value, side="right"):
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value, side)


def pad(examples, side="right"):
    ids = padded([each["input_ids"] for each in examples], 0, side)
    labels = padded([each["labels"] for each in examples], -100, side)
    return hf.BatchEncoding(
        {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
    )


def numbered_mask():
    batch = hf.DataCollatorWithFlattening(return_position_ids=False)(EXAMPLES)
    numbers = [n + 1 for n, text in enumerate(TEXTS) for _ in text]
    return {**batch, "attention_mask": torch.tensor([numbers])}


def flattened(**options):
    return hf.DataCollatorWithFlattening(**options)(EXAMPLES)


COLLATED = {
    "padded on the left": lambda: pad(EXAMPLES, "left"),
    "flattened": flattened,
    "by offsets": lambda: flattened(return_position_ids=False, return_flash_attn_kwargs=True),
    "by numbers": lambda: flattened(return_position_ids=False, return_seq_idx=True),
    "by a numbered mask": numbered_mask,
    "trl": lambda: trl(EXAMPLES, return_position_ids=True),
    "trl, padding-free": lambda: trl(EXAMPLES, padding_free=True, pad_to_multiple_of=8),
    "trl, packed": lambda: trl([packed(EXAMPLES[:3]), packed(EXAMPLES[3:])]),
}


@pytest.mark.parametrize("name", COLLATED)
@pytest.mark.parametrize("build", [llama_model, gpt2_model])
def test_texts_with_masked_prompts(name, build, general_path_params):
    model, batch = build().double(), COLLATED[name]()
    expected = reference_importance(lk.ewc, model, EXAMPLES, next_tokens)
    for forward in (lk.causal_lm, lambda model, batch: lk.causal_lm(model, batch)):
        assert_importance_close(lk.ewc(model, [batch], forward=forward), expected, 1e-5)


@each_estimator
def test_max_samples_counts_the_texts_of_a_pack(method):
    model = llama_model().double()
    actual = method(model, [flattened()], forward=lk.causal_lm, max_samples=3)
    assert_importance_close(
        actual, reference_importance(method, model, EXAMPLES[:3], next_tokens), 1e-5
    )


@each_estimator
def test_padded_texts_on_the_general_path(method):
    model = llama_model().double()
    model.model.norm.register_full_backward_hook(lambda *_: None)
    actual = method(model, [pad(EXAMPLES, "left")], forward=lk.causal_lm)
    assert_importance_close(
        actual, reference_importance(method, model, EXAMPLES, next_tokens), 1e-5
    )


def test_unpacked_texts_take_no_more_tokens_than_their_pack():
    positions = torch.cat([torch.arange(n) for n in (2, 2, 40, *[3] * 20)])[None]
    parts = packing.unpack({"input_ids": positions + 1, "position_ids": positions})
    assert sum(len(part["input_ids"]) for part in parts) == 23
    assert max(part["input_ids"].numel() for part in parts) <= positions.numel()


@pytest.mark.parametrize("forward", [None, lambda m, b: (m(**b).logits, b["labels"])])
def test_a_row_of_packed_texts_is_never_taken_for_one_sample(forward):
    with pytest.raises(ValueError, match=r"packs several texts.*causal_lm"):
        lk.ewc(llama_model(), [flattened()], forward=forward)


def unshifted_tokens(model, example):
    labels = torch.tensor(example["labels"])
    return model(torch.tensor([example["input_ids"]])).logits[0, labels != -100], labels[
        labels != -100
    ]


@each_estimator
@pytest.mark.parametrize("kind", [hf.BertForTokenClassification, hf.BertForMaskedLM])
def test_a_label_for_each_token(method, kind, general_path_params):
    model = kind(hf.BertConfig(**TINY, num_labels=10)).double()
    expected = reference_importance(method, model, EXAMPLES, unshifted_tokens)
    batch = pad(EXAMPLES, "left")
    batch["labels"][batch["attention_mask"] == 0] = 0  # which must not count either
    assert_importance_close(method(model, [batch]), expected, 1e-6)
    assert not general_path_params
    assert_importance_close(method(model, [flattened()]), expected, 1e-6)


def test_tokens_with_no_labels_count_unless_they_are_padding():
    model, batch = hf.BertForMaskedLM(hf.BertConfig(**TINY)).double(), pad(EXAMPLES)
    examples = [{"input_ids": text, "labels": text} for text in TEXTS]
    del batch["labels"]
    assert_importance_close(
        lk.mas(model, [batch]),
        reference_importance(lk.mas, model, examples, unshifted_tokens),
        1e-6,
    )


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, vocab_size=10, decoder_start_token_id=0)
    )


def m2m():
    """It has no public way to shift its labels."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    return hf.M2M100ForConditionalGeneration(
        hf.M2M100Config(**sizes, d_model=8, vocab_size=10, pad_token_id=0)
    )


@each_estimator
@pytest.mark.parametrize("build", [t5, m2m])
def test_encoder_decoder(method, build):
    def translate(model, example):
        inputs = {key: torch.tensor([tokens]) for key, tokens in example.items()}
        return model(**inputs).logits[0], inputs["labels"][0]

    model = build().double()
    examples = [{"input_ids": a, "labels": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
    assert_importance_close(
        method(model, [pad(examples)]),
        reference_importance(method, model, examples, translate),
        1e-5,
    )


def segmenter(classes):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, classes, 1)
    ).double()


@each_estimator
@pytest.mark.parametrize("forward", [None, lambda m, b: (m(b[0]), b[1][:, None])])
def test_segmentation(method, forward, general_path_params):
    def pixels(model, sample):
        x, y = sample
        return model(x).movedim(1, -1)[y != -100], y[y != -100]

    model, data = segmenter(3), (torch.randn(4, 2, 5, 3).double(), torch.randint(3, (4, 5, 3)))
    data[1][0, :2] = -100
    assert_importance_close(
        method(model, [data], forward=forward),
        reference_importance(method, model, single_samples(data), pixels),
    )
    assert not general_path_params


@pytest.mark.parametrize("forward", [None, lambda m, b: (m(b[0]), *b[1:], None)[:2]])
def test_an_ambiguous_class_dimension_is_refused(forward):
    x, y = torch.randn(4, 2, 3, 3).double(), torch.randint(3, (4, 3, 3))
    for data in ((x, y), (x,)):
        with pytest.raises(ValueError, match=r"samples, positions, classes"):
            lk.ewc(segmenter(3), [data], forward=forward, labels="sampled")


def log_bernoulli(logits, targets):
    return -F.binary_cross_entropy_with_logits(logits, targets.double(), reduction="sum")


@pytest.fixture
def multi_hot():
    targets = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 0]])
    return torch.randn(4, 5).double(), targets


def test_multi_label_targets(multi_hot):
    model, (x, y) = mlp(), multi_hot
    expected = reference_importance(
        lk.ewc, model, single_samples(multi_hot), log_prob=log_bernoulli
    )
    assert_importance_close(
        lk.ewc(model, single_samples((x, y.float()))), expected
    )  # one of which is one-hot
    predicted = reference_importance(
        lk.ewc, model, single_samples((x, model(x) > 0)), log_prob=log_bernoulli
    )
    assert_importance_close(lk.ewc(model, [multi_hot], labels="predicted"), predicted)

    def weighted(labels):
        def log_prob(logits, _):
            log_p = log_bernoulli(logits, labels[None])
            return log_p * (log_p.detach() / 2).exp()

        return reference_importance(lk.ewc, model, single_samples(multi_hot), log_prob=log_prob)

    terms = [weighted(labels) for labels in torch.cartesian_prod(*[torch.arange(2)] * 3)]
    fisher = {name: sum(term[name] for term in terms) for name in expected}
    assert_importance_close(lk.ewc(model, [multi_hot], labels="expected"), fisher)
    sampled = lk.ewc(model, [x.repeat(4000, 1)], labels="sampled", likelihood="bernoulli")
    assert_importance_close(sampled, fisher, 0.03)


def test_a_single_logit_and_an_ignored_one(multi_hot):
    model, (x, y) = mlp(), multi_hot
    first = Net(lambda m, x: m.body(x)[:, :1], body=model)
    expected = reference_importance(
        lk.ewc, first, single_samples((x, y[:, :1])), log_prob=log_bernoulli
    )
    assert_importance_close(lk.ewc(first, [(x, y[:, 0])], likelihood="bernoulli"), expected)
    y[:, 1:] = -100
    every = Net(lambda m, x: m.body(x), body=model)
    assert_importance_close(lk.ewc(every, [(x, y)], likelihood="bernoulli"), expected)


def test_one_hot_and_soft_targets_need_a_likelihood(multi_hot):
    model, x = mlp(), multi_hot[0]
    for y in (torch.eye(4, 3).double(), torch.rand(4, 3).double().softmax(1)):
        with pytest.raises(ValueError, match="likelihood="):
            lk.ewc(model, [(x, y)], labels="expected")
        actual = lk.ewc(model, [(x, y)], likelihood="softmax")
        assert_importance_close(actual, reference_importance(lk.ewc, model, single_samples((x, y))))


def test_a_hugging_face_model_says_that_it_is_multi_label():
    config = hf.BertConfig(**TINY, num_labels=3, problem_type="multi_label_classification")
    model, data = (
        hf.BertForSequenceClassification(config).double(),
        (torch.randint(10, (3, 4)), torch.eye(3)),
    )
    expected = reference_importance(
        lk.ewc, model, single_samples(data), lambda m, s: (m(s[0]).logits, s[1]), log_bernoulli
    )
    assert_importance_close(
        lk.ewc(model, [{"input_ids": data[0], "labels": data[1]}]), expected, 1e-6
    )


@pytest.mark.parametrize("labels", ["true", "predicted", "sampled"])
def test_logits_in_several_chunks(labels, monkeypatch):
    model, results = llama_model().double(), []
    for chunk in (50, 1 << 20):
        monkeypatch.setattr(likelihoods, "_CHUNK", chunk)
        options = {"labels": labels, "generator": torch.Generator().manual_seed(0)}
        results.append(lk.ewc(model, [pad(EXAMPLES)], forward=lk.causal_lm, **options))
    assert_importance_close(*results)
