"""What an attacker says when it is asked to score a model."""

from dataclasses import replace

from fl_chain.tallies.form import Answer


def voting_against(honest: Answer) -> Answer:
    """Calls a better model worse, and a worse one better."""
    is_better, *others = honest.choices
    return replace(honest, choices=(1 - is_better, *others))
