"""Every error that fl-chain raises on purpose. Each message names the cause."""


class FlChainError(Exception):
    """The base class; the command line prints these as one line."""


class InputError(FlChainError, ValueError):
    """A setting, a file or an argument cannot be used."""


class UnusableUpdate(InputError):
    """An update is zero, not finite or out of range, so its client sits the round out."""


class SetupError(FlChainError):
    """A program, a download or a port that fl-chain needs is not available."""


class Refusal(FlChainError):
    """A party would not, or could not, do what another asked; or its answer was invalid."""


class FinalRefusal(Refusal):
    """An edge will never take this upload from this sender, so to send it again is of no use."""


class ChainError(FlChainError):
    """The RPC node failed or refused a request."""


class OutOfEther(ChainError):
    """An account cannot pay for a transaction."""


class Reverted(ChainError):
    """The contract refused a call."""


class FalseClaim(FlChainError):
    """A claim to a watermark does not agree with the mark that is registered on the chain."""


class RoundFailed(FlChainError):
    """A round ended, or can go no further, without a new model."""
