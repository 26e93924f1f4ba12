"""Fine-tunes a language model with LoRA, on text that six sites keep to themselves.

python examples/lora_language_model.py [TEXT_FILE] [MODEL] [ROUNDS]

It needs `pip install transformers peft`. Each paragraph of the file is an example; without a file,
they are those of Python's own help pages.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fl_chain

SITES, LONGEST, TESTED = 6, 48, 64


def fine_tune(text: str, name: str = "distilbert/distilgpt2", rounds: int = 3) -> fl_chain.Run:
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 8]
    tokens = AutoTokenizer.from_pretrained(name)(paragraphs, truncation=True, max_length=LONGEST)
    # The model shifts the labels itself, and fl-chain pads each batch.
    examples = [{"input_ids": ids, "labels": ids} for ids in tokens["input_ids"]]
    test, train = examples[:TESTED], examples[TESTED:]

    def make_model() -> Any:
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)

    return fl_chain.simulate(
        make_model,
        [train[site::SITES] for site in range(SITES)],
        test,
        rounds=rounds,
        train={"optimiser": "adamw", "rate": 0.003, "batch": 4, "steps": 4},
    )


if __name__ == "__main__":
    path, name, rounds = [*sys.argv[1:], None, None, None][:3]
    text = Path(path).read_text("utf-8") if path else "\n\n".join(topics.values())
    run = fine_tune(text, name or "distilbert/distilgpt2", int(rounds or 3))
    print("perplexity by round:", *(f"{record.perplexity:.1f}" for record in run.rounds))
