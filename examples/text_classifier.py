"""Trains a classifier on a pretrained text encoder, with a Hugging Face dataset at each of six
sites, the library's collator, and a score of your own.

python examples/text_classifier.py [CSV_FILE] [MODEL] [ROUNDS]

It needs `pip install transformers peft datasets`. The file has the columns `text` and `label`;
without one, the task is to tell which of Python's own help pages a paragraph is from.
"""

import csv
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import fl_chain

SITES, LONGEST, TESTED = 6, 32, 128
ENCODER = "distilbert/distilbert-base-uncased"


def classify(rows: list[dict[str, str]], name: str = ENCODER, rounds: int = 5) -> fl_chain.Run:
    tokeniser = AutoTokenizer.from_pretrained(name)
    collate = DataCollatorWithPadding(tokeniser)
    data = Dataset.from_list(rows).select_columns(["text", "label"]).class_encode_column("label")
    data = data.map(
        lambda row: tokeniser(row["text"], truncation=True, max_length=LONGEST),
        remove_columns="text",
    )
    classes, parts = data.features["label"].num_classes, data.train_test_split(TESTED, seed=0)

    def make_model() -> Any:
        base = AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes)
        return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))

    def evaluate(model: nn.Module, test: Any) -> dict[str, float]:
        batches = DataLoader(test, 32, collate_fn=collate)
        device = next(model.parameters()).device
        said = torch.cat([model(**batch.to(device)).logits.argmax(1).cpu() for batch in batches])
        truth = torch.tensor(list(test["label"]))
        recalls = [float((said[truth == c] == c).float().mean()) for c in set(truth.tolist())]
        return {"accuracy": float((said == truth).float().mean()), "worst_recall": min(recalls)}

    return fl_chain.simulate(
        make_model,
        [parts["train"].shard(SITES, site) for site in range(SITES)],
        parts["test"],
        rounds=rounds,
        train={
            "optimiser": "adamw",
            "batch": 8,
            "steps": 6,
            "collate": collate,
            "evaluate": evaluate,
        },
    )


def help_pages() -> list[dict[str, str]]:
    """The paragraphs of three of Python's help pages, each with its page as the label."""
    return [
        {"text": part, "label": page}
        for page in ("compound", "specialnames", "string-methods")
        for part in topics[page].split("\n\n")
        if len(part.split()) > 8
    ]


if __name__ == "__main__":
    path, name, rounds = [*sys.argv[1:], None, None, None][:3]
    if path:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
    else:
        rows = help_pages()
    run = classify(rows, name or ENCODER, int(rounds or 5))
    print(f"accuracy {run.accuracy:.1%}, worst recall {run.metrics['worst_recall']:.1%}")
