"""Hugging Face's models, datasets and collators, and the examples that use them. Every model is
tiny and random, so nothing is downloaded."""

from math import exp

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import fl_chain
from examples import lora_language_model, text_classifier
from fl_chain.config.recipe import Recipe
from fl_chain.learning.learner import Learner
from fl_chain.learning.privacy.clipping import Clipper
from tests.learning.toys import one_step, train

WORDS = ["[PAD]", *"abcdefghijk"]
# Runs of letters in order, of 9 to 12 each.
RUNS = [[(start + i) % 11 + 1 for i in range(9 + start % 4)] for start in range(176)]
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def tokeniser():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def gpt2(**given):
    sizes = {"vocab_size": 12, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **given)
    return transformers.GPT2LMHeadModel(config)


def with_lora(base, **given):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True, **given))


def saved(model, folder):
    model.save_pretrained(folder)
    tokeniser().save_pretrained(folder)
    return str(folder)


def text_of(tokens):
    return " ".join(WORDS[token] for token in tokens)


@pytest.mark.parametrize("how", ["padded here", "collator", "checkpointed", "no task type"])
def test_lora_takes_the_step_of_a_plain_loop_and_reports_its_perplexity(how):
    collate = transformers.DataCollatorForLanguageModeling(tokeniser(), mlm=False)
    batch = collate([{"input_ids": run} for run in RUNS[:10]])
    base, given = gpt2(**NO_DROPOUT), {}
    data = datasets.Dataset.from_dict({"input_ids": RUNS[:10], "labels": RUNS[:10]})
    if how in ("collator", "no task type"):
        data, given = data.remove_columns("labels"), {"train.collate": collate}
    if how == "checkpointed":
        base.gradient_checkpointing_enable({"use_reentrant": True})
    start = with_lora(base, task_type=None if how == "no task type" else "CAUSAL_LM")
    run = one_step(start, data, lambda model: model(**batch).loss, **given)
    assert run.perplexity == pytest.approx(exp(run.model(**batch).loss.item()), rel=1e-5)


def test_tied_embeddings_are_committed_once_and_saved_whole(tmp_path):
    rows = [{"input_ids": run, "labels": run} for run in RUNS[:4]]
    run = train(gpt2, [rows] * 3, None, rounds=1, out=tmp_path / "run")
    trained, whole = (load_file(tmp_path / f"run/{n}.safetensors") for n in ("trained", "model"))
    assert whole.keys() - trained.keys() == {"lm_head.weight"}
    reloaded = transformers.GPT2LMHeadModel.from_pretrained(saved(run.model, tmp_path / "saved"))
    torch.testing.assert_close(reloaded.state_dict(), whole, atol=0, rtol=0)


def test_dropout_is_on_although_a_pretrained_model_comes_in_eval():
    learner = Learner(with_lora(gpt2().eval(), lora_dropout=0.5), Recipe())
    with learner.training() as module:
        assert all(m.training for m in module.modules() if isinstance(m, torch.nn.Dropout))


def test_a_t5_learns_and_is_scored_without_a_shift():
    sizes = {"vocab_size": 12, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0, dropout_rate=0)
    rows = [{"input_ids": run, "labels": run[: len(run) - 6]} for run in RUNS[:44]]
    start = transformers.T5ForConditionalGeneration(config)
    run = train(start, [rows] * 3, rows, rounds=3, train={"optimiser": "adam", "rate": 0.02})
    batch = transformers.DataCollatorForSeq2Seq(tokeniser())(rows)
    outputs, counted = run.model(**batch), batch["labels"] != -100
    right = (outputs.logits.argmax(-1) == batch["labels"])[counted]
    assert run.accuracy == pytest.approx(right.float().mean().item())
    assert run.perplexity == pytest.approx(exp(outputs.loss.item()), rel=1e-4)
    assert run.perplexity < 0.8 * exp(start(**batch).loss.item())


def test_dp_sgd_clips_each_sequences_own_loss():
    module = with_lora(gpt2(**NO_DROPOUT), task_type="CAUSAL_LM")
    learner, rows = Learner(module, Recipe()), [{"input_ids": r, "labels": r} for r in RUNS[:5]]
    examples, expected = learner.examples(rows, "its data"), 0
    for tokens in map(torch.tensor, RUNS[:5]):
        loss = module(tokens[None], labels=tokens[None]).loss
        found = torch.cat([g.flatten() for g in torch.autograd.grad(loss, learner.trainable)])
        expected += found * min(1, 1e-4 / found.norm())
    objective = learner.infer_objective(examples)
    totals = [torch.zeros_like(parameter) for parameter in learner.trainable]
    clipper = Clipper(learner, module, objective, examples.batch(torch.arange(1)))
    clipper.add_clipped(totals, examples, torch.arange(5), 1e-4)
    torch.testing.assert_close(
        torch.cat([t.flatten() for t in totals]), expected, atol=1e-9, rtol=1e-3
    )
    run = train(module, [rows] * 3, rows, rounds=1, privacy={"epsilon": 8})
    assert (run.rounds[0].absent, run.rounds[0].epsilon <= 8) == ([], True)


def test_a_function_may_give_a_hugging_face_dataset_for_each_site():
    parts = [datasets.Dataset.from_dict({"input_ids": RUNS[:size]}) for size in (3, 4, 5)]
    assert list(map(len, fl_chain.load_data(lambda: (parts, None)).clients)) == [3, 4, 5]


def test_the_language_model_example(tmp_path, capsys):
    folder = saved(gpt2(initializer_range=0.2), tmp_path)
    run = lora_language_model.fine_tune("\n\n".join(map(text_of, RUNS)), folder)
    assert run.perplexity < 0.9 * run.rounds[0].perplexity
    assert f"perplexity {run.perplexity:.2f}" in capsys.readouterr().out


def test_the_text_classifier_example(tmp_path):
    sizes = {"vocab_size": 12, "dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.2)
    folder = saved(transformers.DistilBertModel(config), tmp_path)
    rows = [{"text": f"{w} " * (2 + i % 5), "label": w} for i in range(160) for w in "ab"]
    run = text_classifier.classify(rows, folder, rounds=4)
    assert (run.accuracy, run.metrics) == (1, {"worst_recall": 1})
