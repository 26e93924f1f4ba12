"""Fine-tunes distilgpt2 with LoRA over six sites, by a plain FedAvg loop and by fl-chain.

Usage: fine_tuning.py [--rounds 3] [--steps 4] [--set KEY=VALUE] [RUN ...]

A RUN is `plain`, `private`, or the name of an attack for one site to make on a private run. Each
has a process of its own, and prints a JSON line. The ratios are to `plain`, if that came before.
"""

import argparse
import json
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from math import exp
from multiprocessing import get_context
from pydoc_data.topics import topics
from typing import Any

NAME, SITES, LONGEST, TESTED, BATCH, RATE = "distilbert/distilgpt2", 6, 48, 64, 4, 0.003


def make_model() -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora)


def load_text() -> tuple[Any, list[list[Any]], list[Any]]:
    """Returns the tokeniser, each site's paragraphs of Python's help pages, and a test set."""
    from transformers import AutoTokenizer

    parts = "\n\n".join(topics.values()).split("\n\n")
    paragraphs = [" ".join(part.split()) for part in parts if len(part.split()) > 8]
    tokeniser = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    tokens = tokeniser(paragraphs, truncation=True, max_length=LONGEST)["input_ids"]
    examples = [{"input_ids": ids, "labels": ids} for ids in tokens]
    return tokeniser, [examples[TESTED:][site::SITES] for site in range(SITES)], examples[:TESTED]


def plain(rounds: int, steps: int, seed: int) -> dict[str, Any]:
    """Trains and tests with no code of fl-chain: the mean of the sites' adapters, each round."""
    import torch
    from torch.utils.data import DataLoader
    from transformers import DataCollatorForSeq2Seq

    tokeniser, sites, test = load_text()
    torch.manual_seed(seed)
    model, collate = make_model(), DataCollatorForSeq2Seq(tokeniser)
    trained, curve = [p for p in model.parameters() if p.requires_grad], []
    flat, assign = torch.nn.utils.parameters_to_vector, torch.nn.utils.vector_to_parameters

    def batches(examples: Any, shuffle: bool) -> Any:
        return DataLoader(examples, BATCH, shuffle, collate_fn=collate)

    for _ in range(rounds):
        start, results = flat(trained).detach(), []
        for site in sites:
            assign(start.clone(), trained)
            optimiser = torch.optim.AdamW(trained, RATE)
            for _, batch in zip(range(steps), batches(site, True), strict=False):
                model.train()(**batch).loss.backward()
                optimiser.step()
                optimiser.zero_grad()
            results.append(flat(trained).detach())
        assign(torch.stack(results).mean(0), trained)
        total = count = 0.0
        with torch.no_grad():
            for batch in batches(test, False):
                count += (targets := int((batch["labels"][:, 1:] != -100).sum()))
                total += targets * model.eval()(**batch).loss.item()
        curve.append(exp(total / count))
    return {"perplexity": curve}


def private(rounds: int, steps: int, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains and tests through the whole protocol, and writes a run folder."""
    import fl_chain

    _, sites, test = load_text()
    train = {"optimiser": "adamw", "rate": RATE, "batch": BATCH, "steps": steps}
    given: dict[str, Any] = {"rounds": rounds, "seed": seed, "train": train, **settings}
    with tempfile.TemporaryDirectory() as folder:
        run = fl_chain.simulate(make_model, sites, test, out=folder, progress=False, **given)
    return {
        "perplexity": [record.perplexity for record in run.rounds],
        "attackers": run.attackers,
        "flagged": [record.flagged for record in run.rounds],
    }


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Plays one run. Its CPU time and peak memory include the imports. Only the time
    includes the chain's process."""
    size = options.rounds, options.steps, options.seed
    settings = dict(assignment.split("=", 1) for assignment in options.set)
    if name not in ("plain", "private"):
        settings |= {"attack.name": name, "attack.fraction": 1 / SITES}
    found = plain(*size) if name == "plain" else private(*size, settings)
    usage = list(map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
    cpu = sum(part.ru_utime + part.ru_stime for part in usage)
    return {"run": name, **found, "cpu_s": cpu, "peak_mb": usage[0].ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=["plain", "private", "sign-flip"])
    for option, default in {"--rounds": 3, "--steps": 4, "--seed": 0}.items():
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options, baseline = parser.parse_args(), None
    for name in options.runs:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            found = pool.submit(measure, name, options).result()
        last = {"perplexity": found["perplexity"][-1]} | {k: found[k] for k in ("cpu_s", "peak_mb")}
        if name == "plain":
            baseline = last
        elif baseline:
            found["ratios"] = {key: round(last[key] / baseline[key], 3) for key in last}
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
